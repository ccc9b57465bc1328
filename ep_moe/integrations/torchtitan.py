"""torchtitan's routed experts on our dispatch, kernels and combine. Parameters, FSDP and checkpoints stay its own."""

from dataclasses import dataclass, field, fields
from typing import Any

import torch
import torch_remat as remat
from torch import Tensor
from torchtitan.config.transform.base import ModelConfigTransform
from torchtitan.distributed.spmd_types import spmd_sparse_mesh
from torchtitan.models.common import activation
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher, LocalTokenDispatcher

from ep_moe.activation import SwiGLU
from ep_moe.config import Precision, TransportConfig
from ep_moe.integrations.host_options import HostOptions, build_runner, checked_options
from ep_moe.integrations.private.torchtitan import TORCHTITAN
from ep_moe.integrations.subclassing import overrides
from ep_moe.kernels import Backend
from ep_moe.layer.shard import local_weight
from ep_moe.pipeline.runner import ExpertRunner

TORCHTITAN.require()

__all__ = ["EpMoeTransform"]
_REGION = "ep_moe"
_SUPPORTED_PARTS = {
    "w13": (GroupedLinear,),
    "w2": (GroupedLinear,),
    "activation_fn": (activation.SwiGLU, activation.ClampedSwiGLU),
    "token_dispatcher": (LocalTokenDispatcher, AllToAllTokenDispatcher),
}


@dataclass(kw_only=True)
class EpMoeTransform(ModelConfigTransform):
    """For `apply_transforms`: every `RoutedExperts` of the model runs on ours, over `transport`.

    `precision`, `invariant` and `backend` are as in `fused_experts`. An error leaves the model's config unchanged.
    """

    transport: TransportConfig = TransportConfig()
    precision: Precision = "full"
    invariant: bool = False
    backend: Backend = "auto"

    def __post_init__(self) -> None:
        checked_options(self._chosen(), self.transport)

    def transform(self, model: Any) -> Any:
        found = list(model.traverse(RoutedExperts.Config))
        options = checked_options(self._chosen(), self.transport)
        for name, stock, _, _ in found:
            if type(stock) is not RoutedExperts.Config:
                raise NotImplementedError(f"ep_moe cannot run {name}, which is a {type(stock).__qualname__}")
            if stock.output_postprocess is not None:
                # The module is not built yet, and the check needs only some function in its place.
                options._replace(post_expert=torch.mul).check()

        for _, stock, parent, place in found:
            values = {each.name: getattr(stock, each.name) for each in fields(stock)}
            ours = _RoutedExperts.Config(**values, transport=self.transport, options=self._chosen())
            if parent is None:
                return ours
            if isinstance(parent, list):
                parent[place] = ours
            else:
                setattr(parent, place, ours)
        return model

    def _chosen(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in HostOptions.__annotations__}


class _RoutedExperts(RoutedExperts):
    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        transport: TransportConfig = TransportConfig()
        options: dict[str, Any] = field(default_factory=dict)

    def __init__(self, config: Config) -> None:
        """The parts are checked here, since a later transform may replace those that ours never calls."""
        super().__init__(config)
        for name, kinds in _SUPPORTED_PARTS.items():
            kind = type(getattr(self, name))
            if kind not in kinds:
                raise NotImplementedError(f"ep_moe cannot run experts whose {name} is a {kind.__name__}")
        stock = self.activation_fn
        swiglu = SwiGLU() if type(stock) is activation.SwiGLU else SwiGLU(stock.alpha, stock.limit, up_offset=1.0)
        options = checked_options(config.options, config.transport)._replace(activation=swiglu)
        options._replace(post_expert=self.output_postprocess).check()
        self.transport_config = config.transport
        self.runner = ExpertRunner(options)

    @overrides
    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Tensor:
        """torchtitan's sharding rules go by these arguments' names."""
        w13 = local_weight(self.w13, "weight")
        w2 = local_weight(self.w2, "weight")
        recompute = self.remat_should_recompute(_REGION)
        region = remat.region(self._run, self.remat_region_name(_REGION), recompute=recompute)
        out = region(x_TD, w13, w2, topk_expert_ids_TK, topk_scores_TK, padding_mask_T)
        remat.recompute_needs_tensor(out)
        return out

    def _run(
        self, x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor, is_padding: Tensor | None
    ) -> Tensor:
        if is_padding is not None:
            ids = ids.masked_fill(is_padding[:, None], -1)
        runner = self._runner_on_mesh(top_k=ids.shape[1])
        postprocess = self.output_postprocess
        if postprocess is not None:
            runner = runner.with_options(post_expert=lambda rows, _: postprocess(rows.type_as(x)))
        # The stock module computes in bf16 too.
        return runner(x.bfloat16(), ids, weights, w13.flatten(1, 2).bfloat16(), w2.bfloat16()).type_as(x)

    def _runner_on_mesh(self, top_k: int) -> ExpertRunner:
        """The experts' mesh is known only while the model runs, so the first such call builds the transport."""
        options = self.runner.options
        mesh = spmd_sparse_mesh()
        if mesh is None:
            return self.runner if self.runner.transport is None else ExpertRunner(options)
        if self.runner.transport is None:
            group = mesh.get_group("ep")
            self.runner = build_runner("torchtitan", options, self.transport_config, self.w13.group_size, top_k, group)
        return self.runner
