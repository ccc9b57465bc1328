"""Routing, transport and experts, put together."""

from contextlib import nullcontext
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ep_moe import kernels
from ep_moe.activation import SwiGLU
from ep_moe.config import MoEConfig
from ep_moe.experts.compute import needs_backward, run_experts
from ep_moe.experts.fused import fused_experts
from ep_moe.experts.shared import SharedExpert
from ep_moe.experts.weights import GateUp, check_routing, prepare
from ep_moe.kernels import Backend
from ep_moe.routing.result import Routing
from ep_moe.routing.router import Router
from ep_moe.transport.all_to_all import AllToAll
from ep_moe.transport.base import Transport


def expert_parallel(
    x: Tensor,
    w13: GateUp,
    w2: Tensor,
    ids: Tensor,
    weights: Tensor,
    transport: Transport,
    *,
    activation: SwiGLU = SwiGLU(),
    interleaved: bool = False,
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """`fused_experts` across ranks: this rank's tokens, global `ids`, and this rank's experts.

    A collective, forward and backward: every rank calls it, even with no tokens. Bad input on one rank raises
    ValueError on all. An expert's gradient is the sum over all ranks' tokens, unscaled.
    """
    with transport.shared_errors(getattr(x, "device", torch.device("cpu"))):
        x, experts = prepare(x, w13, w2, b13, b2, activation, interleaved)
        check_routing(x, ids, weights)
        transport.check(x.device, len(w2))
        ops = kernels.select(backend, x.device, x.dtype)
    delivery = transport.dispatch(ops, x, ids, weights, needs_backward(x, experts, weights))
    results = run_experts(ops, delivery.rows, experts, delivery.grouping, delivery.weights)
    return transport.combine(results, delivery.plan)


class MoE(nn.Module):
    """A Mixture-of-Experts layer, `[..., H]` to `[..., H]`. With a `group`, its experts are spread over the ranks.

    `w13`, `w2`, `b13` and `b2` hold the experts in `local_experts`. `router` and `shared` are whole on every rank,
    and their gradients come from this rank's tokens alone.
    """

    def __init__(
        self,
        config: MoEConfig,
        group: ProcessGroup | None = None,
        *,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.config, self.backend = config, backend
        self.transport = None if group is None else AllToAll(config.num_experts, group)
        self.local_experts = range(config.num_experts) if self.transport is None else self.transport.local_experts
        self.router = Router(config, backend, device, dtype)

        def per_expert(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(len(self.local_experts), *shape, device=device, dtype=dtype))

        hidden, inter, shared = config.hidden_size, config.intermediate_size, config.shared_expert
        self.w13, self.w2 = per_expert(2 * inter, hidden), per_expert(hidden, inter)
        self.b13 = per_expert(2 * inter) if config.expert_bias else None
        self.b2 = per_expert(hidden) if config.expert_bias else None
        self.shared = None if shared is None else SharedExpert(hidden, shared, config.activation, device, dtype)
        self.reset_parameters()

    @overload
    def forward(self, x: Tensor, *, return_routing: Literal[False] = False) -> Tensor: ...
    @overload
    def forward(self, x: Tensor, *, return_routing: Literal[True]) -> tuple[Tensor, Routing]: ...
    def forward(self, x: Tensor, *, return_routing: bool = False) -> Tensor | tuple[Tensor, Routing]:
        """With `return_routing`, also return the call's `Routing`, which has the auxiliary losses."""
        config, transport = self.config, self.transport
        with nullcontext() if transport is None else transport.shared_errors(self.w2.device):
            if x.shape[-1:] != (config.hidden_size,):
                raise ValueError(f"x must be [..., {config.hidden_size}], not {tuple(x.shape)}")
            tokens = x.reshape(-1, config.hidden_size)
            routing = self.router(tokens)
        arguments = (tokens, self.w13, self.w2, routing.ids, routing.weights)
        options: dict[str, Any] = dict(
            activation=config.activation, interleaved=config.interleaved, b13=self.b13, b2=self.b2, backend=self.backend
        )
        out = (
            fused_experts(*arguments, **options)
            if transport is None
            else expert_parallel(*arguments, transport, **options)
        )
        if self.shared is not None:
            out = out + self.shared(tokens)
        return (out.view(x.shape), routing) if return_routing else out.view(x.shape)

    def update_selection_bias(self, rate: float = 1e-3, group: ProcessGroup | None = None) -> None:
        """Loss-free balancing: move each expert's bias by `rate` against its training load since the last call.

        Call it once a step, after the backward. The load is summed over `group`, by default the layer's own;
        with data parallelism as well, pass all the ranks that share this router.
        """
        if group is None and self.transport is not None:
            group = self.transport.group
        self.router.update_selection_bias(rate, group)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw matrices as `nn.Linear` does and zero the rest. One seed gives one model at any number of ranks."""
        if self.w2.is_meta:
            return
        seed, generator = int(torch.randint(2**62, (), device="cpu")), torch.Generator(self.w2.device)
        dense = [self.router.weight, *(() if self.shared is None else self.shared.parameters())]
        for stream, matrices in [
            (-1, dense),
            *zip(self.local_experts, zip(self.w13, self.w2, strict=True), strict=True),
        ]:
            generator.manual_seed(seed + 1 + stream)
            for matrix in matrices:
                bound = matrix.shape[1] ** -0.5
                matrix.uniform_(-bound, bound, generator=generator)
        for tensor in (self.b13, self.b2, self.router.bias, *self.router.buffers()):
            if tensor is not None:
                tensor.zero_()

    def extra_repr(self) -> str:
        config, local = self.config, self.local_experts
        sizes = f"hidden_size={config.hidden_size}, intermediate_size={config.intermediate_size}, top_k={config.top_k}"
        return f"{sizes}, experts {local.start}:{local.stop} of {config.num_experts}"
