"""The whole layer: a router, routed experts and perhaps a shared one."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ep_moe.config import MoEConfig, require_kind, require_unrounded_wire
from ep_moe.dtensors import is_dtensor
from ep_moe.initialization import initialize
from ep_moe.kernels import Backend, require_backend
from ep_moe.layer.inputs import flat_inputs, without_padding
from ep_moe.layer.shard import ExpertShard, local_weight
from ep_moe.layer.shared import SharedExpert
from ep_moe.layout.choice import PlacementChoice
from ep_moe.routing.result import Routing
from ep_moe.routing.router import Router
from ep_moe.transport.base import Transport
from ep_moe.transport.choice import TransportChoice, make_transport, require_choice


def _draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def _store_expert(weight: Any, number: int, whole: Tensor) -> None:
    """As this rank's `number`-th expert. FSDP2 has cut them evenly over the first dimension of its mesh."""
    if not is_dtensor(weight):
        weight[number] = whole
        return
    local, mesh, dim = weight.to_local(), weight.device_mesh, weight.placements[0].dim
    if dim:
        local[number] = whole.chunk(mesh.size(0), dim - 1)[mesh.get_local_rank(0)]
    elif number // len(local) == mesh.get_local_rank(0):
        local[number % len(local)] = whole


class RoutedExperts(ExpertShard):
    """`w13`, `w2`, `b13` and `b2`, as `fused_experts` takes them."""

    def __init__(
        self,
        config: MoEConfig,
        transport: Transport | None,
        backend: Backend,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.config, self.transport, self.backend, self.invariant = config, transport, backend, config.invariant
        count = config.num_experts if transport is None else len(transport.local_experts)

        def per_expert(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(count, *shape, device=device, dtype=dtype))

        hidden, inter = config.hidden_size, config.intermediate_size
        self.w13, self.w2 = per_expert(2 * inter, hidden), per_expert(hidden, inter)
        self.b13 = per_expert(2 * inter) if config.expert_bias else None
        self.b2 = per_expert(hidden) if config.expert_bias else None

    def reset_parameters(self, seed: int | None = None) -> None:
        """Each expert has a random stream of its own, so it is the same on whichever rank holds it."""
        if self.w2.is_meta:
            return
        seed, generator = _draw_seed() if seed is None else seed, torch.Generator(self.w2.device)
        experts = range(len(self.w2)) if self.transport is None else self.transport.local_experts
        for number, expert in enumerate(experts):
            generator.manual_seed(seed + 1 + expert)
            for weight in (self.w13, self.w2):
                initialize(
                    [whole := torch.empty(weight.shape[1:], dtype=weight.dtype, device=weight.device)], (), generator
                )
                _store_expert(weight.detach(), number, whole)
        initialize((), (self.b13, self.b2), None)
        self.trust_weights()

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, meanwhile: Callable[[], Tensor] | None = None) -> Tensor:
        w13, w2, b13, b2 = [local_weight(self, name) for name in ("w13", "w2", "b13", "b2")]
        return self.run(
            x, ids, weights, w13, w2, meanwhile, activation=self.config.activation, interleaved=self.config.interleaved,
            b13=b13, b2=b2, precision=self.config.precision,
        )  # fmt: skip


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
        require_choice(transport := transport or config.transport)
        sizes = config.num_experts, config.experts_per_row
        built = None if group is None else make_transport(transport, *sizes, group, placement)
        require_unrounded_wire(config.invariant, built is not None and built.fp8)
        self.router = Router(config, backend, device, dtype)
        self.experts = RoutedExperts(config, built, backend, device, dtype)
        self.shared = None if config.shared_expert is None else SharedExpert(config, backend, device, dtype)
        self.reset_parameters()

    @property
    def transport(self) -> Transport | None:
        try:
            return self.experts.transport
        except AttributeError:
            raise TypeError("PEFT or the like has replaced the layer's experts; use ep_moe.LoraWeight") from None

    @property
    def local_experts(self) -> list[int]:
        return list(range(self.config.num_experts)) if self.transport is None else self.transport.local_experts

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
        transport, split = self.transport, None
        router: Callable[..., Routing] = self.router
        shared: Callable[[Tensor], Tensor] | None = self.shared
        with nullcontext() if transport is None else transport.shared_errors(self.router.load.device):
            if is_dtensor(x):
                from ep_moe.layer.tensor_parallel import TokenSplit  # slow to import

                split = TokenSplit(x, transport)
                x, mask, ids = map(split.local, (x, mask, ids))
                router, shared = split.replicated(self.router), self.shared and split.replicated(self.shared)
                self.experts.ranks_per_loss = split.mesh.size()
            tokens, mask, ids = flat_inputs(self.config, x, mask, ids)
            routing = router(tokens) if mask is None and ids is None else router(tokens, mask, ids)
        meanwhile = None if shared is None else lambda: without_padding(shared(tokens), mask)
        # As `matmul` reshapes: a write in place to a true view would lose FSDP2's hook on it.
        out = torch.ops.aten._unsafe_view(self.experts(tokens, routing.ids, routing.weights, meanwhile), x.shape)
        if split is not None:
            out = split.whole(out)
            routing = routing._replace(logits=split.averaged(routing.logits))
        return (out, routing) if return_routing else out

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
        if not self.experts.w2.is_meta:
            self.experts.reset_parameters(seed := _draw_seed())
            self.router.reset_parameters(generator := torch.Generator(self.experts.w2.device).manual_seed(seed))
            if self.shared is not None:
                self.shared.reset_parameters(generator)

    def extra_repr(self) -> str:
        config = self.config
        sizes = f"hidden_size={config.hidden_size}, intermediate_size={config.intermediate_size}, top_k={config.top_k}"
        return f"{sizes}, {len(self.local_experts)} of {config.num_experts} experts"
