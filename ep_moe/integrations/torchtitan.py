"""torchtitan's routed experts on our dispatch, kernels and combine. Parameters, FSDP and checkpoints stay its own."""

from dataclasses import dataclass, fields
from typing import Any

import torch_remat as remat
from torch import Tensor
from torchtitan.config.transform.base import ModelConfigTransform
from torchtitan.distributed.spmd_types import spmd_sparse_mesh
from torchtitan.models.common import activation
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher, LocalTokenDispatcher

from ep_moe.activation import SwiGLU
from ep_moe.config import TransportConfig
from ep_moe.layer.shard import local_weight
from ep_moe.pipeline.functions import expert_parallel, fused_experts
from ep_moe.transport.base import Transport
from ep_moe.transport.choice import make_transport

__all__ = ["EpMoeTransform"]


@dataclass(kw_only=True)
class EpMoeTransform(ModelConfigTransform):
    """For `apply_transforms`: every `RoutedExperts` of the model runs on ours, over `transport`."""

    transport: TransportConfig = TransportConfig()

    def transform(self, model: Any) -> Any:
        for name, stock, parent, place in list(model.traverse(RoutedExperts.Config)):
            if type(stock) is not RoutedExperts.Config:
                raise NotImplementedError(f"ep_moe cannot run {name}, which is a {type(stock).__qualname__}")
            values = {field.name: getattr(stock, field.name) for field in fields(stock)}
            ours = _RoutedExperts.Config(**values, transport=self.transport)
            if parent is None:
                return ours
            parent.__setitem__(place, ours) if isinstance(parent, list) else setattr(parent, place, ours)
        return model


class _RoutedExperts(RoutedExperts):
    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        transport: TransportConfig = TransportConfig()

    def __init__(self, config: Config) -> None:
        """The checks are here, since a later transform may replace the parts that ours never calls."""
        super().__init__(config)
        known = dict(
            w13=(GroupedLinear,),
            w2=(GroupedLinear,),
            activation_fn=(activation.SwiGLU, activation.ClampedSwiGLU),
            token_dispatcher=(LocalTokenDispatcher, AllToAllTokenDispatcher),
        )
        for name, kinds in known.items():
            if (kind := type(getattr(self, name))) not in kinds:
                raise NotImplementedError(f"ep_moe cannot run experts whose {name} is a {kind.__name__}")
        act = self.activation_fn
        self._swiglu = SwiGLU() if type(act) is activation.SwiGLU else SwiGLU(act.alpha, act.limit, up_offset=1.0)
        self._settings = config.transport
        self._transport: Transport | None = None

    def forward(
        self, x_TD: Tensor, topk_scores_TK: Tensor, topk_expert_ids_TK: Tensor, num_local_tokens_per_expert_E: Tensor,
        *, padding_mask_T: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """torchtitan's sharding rules go by these names."""
        name, (w13, w2) = "ep_moe", (local_weight(linear, "weight") for linear in (self.w13, self.w2))
        region = remat.region(self._run, self.remat_region_name(name), recompute=self.remat_should_recompute(name))
        remat.recompute_needs_tensor(out := region(x_TD, w13, w2, topk_expert_ids_TK, topk_scores_TK, padding_mask_T))
        return out

    def _run(
        self, x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor, is_padding: Tensor | None
    ) -> Tensor:
        ids = ids if is_padding is None else ids.masked_fill(is_padding[:, None], -1)
        arguments = x.bfloat16(), w13.flatten(1, 2).bfloat16(), w2.bfloat16(), ids, weights  # as the stock module casts
        after = self.output_postprocess
        post_expert = None if after is None else lambda rows, _: after(rows.type_as(x))
        if (mesh := spmd_sparse_mesh()) is None:
            return fused_experts(*arguments, activation=self._swiglu, post_expert=post_expert).type_as(x)
        if self._transport is None:  # the mesh is known only while the model runs
            self._transport = make_transport(self._settings, self.w13.group_size, ids.shape[1], mesh.get_group("ep"))
        return expert_parallel(*arguments, self._transport, activation=self._swiglu, post_expert=post_expert).type_as(x)
