"""The whole layer: a router, routed experts and perhaps a shared one."""

from collections.abc import Callable
from typing import Literal, overload

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ep_moe.config import MoEConfig, require_kind
from ep_moe.dtensors import is_dtensor
from ep_moe.formats import PackedWeight
from ep_moe.kernels import Backend, require_backend
from ep_moe.layer.routed import RoutedExperts, draw_seed
from ep_moe.layer.shared import SharedExpert
from ep_moe.layout.choice import PlacementChoice
from ep_moe.pipeline.runner import share_error
from ep_moe.routing.result import Routing
from ep_moe.routing.router import Router
from ep_moe.transport.base import Transport
from ep_moe.transport.choice import TransportChoice, make_transport, require_choice


class MoE(nn.Module):
    """A Mixture-of-Experts layer, `[..., H]` to `[..., H]`. With a `group`, its experts are spread over the ranks.

    `experts` holds those in `local_experts`. `router` and `shared` are whole on every rank, and their gradients
    come from this rank's tokens alone. `transport` overrides the config's: another `TransportConfig`, a `Transport`,
    or a function of `(num_experts, group)` that builds one. `placement` is a `Placement`, a file of one, or a
    function of `(num_experts, world_size)`, such as `Placement.contiguous`.
    """

    def __init__(
        self,
        config: MoEConfig,
        group: ProcessGroup | None = None,
        *,
        transport: TransportChoice | None = None,
        placement: PlacementChoice | None = None,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_kind("config", config, MoEConfig)
        require_backend(backend)
        self.config = config
        if group is None and isinstance(transport, Transport):
            group = transport.group
        if group is None and placement is not None:
            raise ValueError("a placement needs a group")
        transport = transport or config.transport
        require_choice(transport)
        built = None
        if group is not None:
            built = make_transport(transport, config.num_experts, config.experts_per_row, group, placement)
        self.router = Router(config, backend, device, dtype)
        self.experts = RoutedExperts(config, built, backend, device, dtype)
        self.shared = None if config.shared_expert is None else SharedExpert(config, backend, device, dtype)
        self.reset_parameters()

    @property
    def transport(self) -> Transport | None:
        try:
            return self.experts.transport
        except AttributeError:
            raise TypeError("something has replaced the layer's experts; for an adapter, call its add_lora") from None

    @property
    def local_experts(self) -> list[int]:
        return self.experts.layout.local_experts

    @overload
    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        ids: Tensor | None = None,
        *,
        return_routing: Literal[False] = False,
    ) -> Tensor: ...
    @overload
    def forward(
        self, x: Tensor, mask: Tensor | None = None, ids: Tensor | None = None, *, return_routing: Literal[True]
    ) -> tuple[Tensor, Routing]: ...
    def forward(
        self, x: Tensor, mask: Tensor | None = None, ids: Tensor | None = None, *, return_routing: bool = False
    ) -> Tensor | tuple[Tensor, Routing]:
        """Run the layer on `x [..., H]`.

        Args:
            x: The tokens. The ranks of a DTensor's mesh each take a part of them.
            mask: `[...]`, False or 0 on padding, which travels nowhere, counts in nothing, and gives zeros.
            ids: `[..., K]`, recorded choices to take in place of the router's. It still gives their weights.
            return_routing: Also return the call's `Routing`, which has the auxiliary losses.
        """
        transport = self.transport
        router: Callable[..., Routing] = self.router
        shared: Callable[[Tensor], Tensor] | None = self.shared
        split = None
        try:
            if type(x) is not Tensor and is_dtensor(x):
                from ep_moe.layer.tensor_parallel import TokenSplit  # DTensors are slow to import.

                split = TokenSplit(x, self.experts.layout)
                x, mask, ids = map(split.local, (x, mask, ids))
                router = split.replicated(self.router)
                shared = self.shared and split.replicated(self.shared)
                self.experts.ranks_per_loss = split.mesh.size()
            tokens, mask, ids = _flat_inputs(self.config, x, mask, ids)
            routing = router(tokens) if mask is None and ids is None else router(tokens, mask, ids)
        except Exception as error:
            share_error(transport, error, self.router.load)
            raise
        meanwhile = None if shared is None else lambda: _without_padding(shared(tokens), mask)
        out = self.experts(tokens, routing.ids, routing.weights, meanwhile)
        # This reshapes as `matmul` does. A write in place to a true view would lose the hooks on the output.
        out = torch.ops.aten._unsafe_view(out, x.shape)
        if split is not None:
            out = split.whole(out)
            routing = routing._replace(logits=split.averaged(routing.logits))
        return (out, routing) if return_routing else out

    def quantize(self, kind: type[PackedWeight]) -> None:
        """Pack the routed experts' matrices as `Fp8Weight` or `Mxfp4Weight`, in place. They are frozen from then on."""
        self.experts.quantize(kind)

    def add_lora(self, rank: int, alpha: float | None = None) -> None:
        """Freeze the routed experts, and give each of their matrices a trained LoRA adapter that starts as zero.

        Its product is scaled by `alpha / rank`, which is 1 by default. Call it on every rank, before the optimizer is
        built and before the layer is wrapped or sharded.
        """
        self.experts.add_lora(rank, alpha)

    def update_selection_bias(self, rate: float = 1e-3, group: ProcessGroup | None = None) -> None:
        """Loss-free balancing: move each expert's bias by `rate` against its training load since the last call.

        Call it once a step, after the backward. The load is summed over `group`. By default, those are the layer's own
        ranks, and their data-parallel copies under our DDP, `shard_experts` or DeepSpeed.
        """
        own = () if self.transport is None else (self.transport.group,)
        groups = (*own, *self.experts.data_parallel.groups) if group is None else (group,)
        self.router.update_selection_bias(rate, *groups)

    def reset_parameters(self) -> None:
        """Draw matrices as `nn.Linear` does and zero the rest. One seed gives one model at any number of ranks."""
        if self.router.weight.is_meta:
            return
        seed = draw_seed()
        self.experts.reset_parameters(seed)
        generator = torch.Generator(self.router.weight.device).manual_seed(seed)
        self.router.reset_parameters(generator)
        if self.shared is not None:
            self.shared.reset_parameters(generator)

    def extra_repr(self) -> str:
        config = self.config
        sizes = f"hidden_size={config.hidden_size}, intermediate_size={config.intermediate_size}, top_k={config.top_k}"
        return f"{sizes}, {len(self.local_experts)} of {config.num_experts} experts"


def _flat_inputs(
    config: MoEConfig, x: Tensor, mask: Tensor | None, ids: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`x [T, H]` with zeros on padding, a boolean `mask [T]`, and int64 `ids [T, K]`."""
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a Tensor, not {type(x).__name__}")
    if x.shape[-1:] != (config.hidden_size,):
        raise ValueError(f"x must be [..., {config.hidden_size}], not {tuple(x.shape)}")
    if mask is not None:
        _require_matching(x, "mask", mask, x.shape[:-1])
        mask = mask.bool().flatten().contiguous()
    if ids is not None:
        _require_matching(x, "ids", ids, (*x.shape[:-1], config.top_k))
        if ids.dtype == torch.bool:
            raise TypeError("ids must be integers, not torch.bool")
        ids = ids.long().reshape(-1, config.top_k).contiguous()
    return _without_padding(x.reshape(-1, config.hidden_size), mask), mask, ids


def _without_padding(rows: Tensor, mask: Tensor | None) -> Tensor:
    """This selects and does not multiply, so that no NaN gets through, forward or backward."""
    return rows if mask is None else rows.where(mask[:, None], 0)


def _require_matching(x: Tensor, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    require_kind(name, tensor, Tensor)
    if tensor.shape != shape:
        raise ValueError(f"{name} must be {tuple(shape)} for x {tuple(x.shape)}, not {tuple(tensor.shape)}")
    if tensor.is_floating_point():  # An additive attention mask is 0 on the tokens, so it would mean the opposite.
        raise TypeError(f"{name} must not be floating point, but is {tensor.dtype}")
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device}, but x is on {x.device}")
