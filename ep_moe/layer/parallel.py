"""One token's way across the ranks: plan, dispatch, experts, combine."""

from typing import Any

import torch
from torch import Tensor

from ep_moe import kernels
from ep_moe.activation import SwiGLU
from ep_moe.experts import operators
from ep_moe.experts.compute import needed_gradients
from ep_moe.experts.operators import Call
from ep_moe.experts.weights import Activation, Experts, GateUp, PostExpert, check_routing, prepare
from ep_moe.kernels import Backend
from ep_moe.kernels.types import accumulator_dtype
from ep_moe.layer import passes, unfused
from ep_moe.transport.base import Transport, find_transport
from ep_moe.transport.pending import Pending


def expert_parallel(
    x: Tensor,
    w13: GateUp,
    w2: Tensor,
    ids: Tensor,
    weights: Tensor,
    transport: Transport,
    **options: Any,
) -> Tensor:
    """`fused_experts` across ranks, with its options: this rank's tokens, global `ids`, and this rank's experts.

    A collective, forward and backward: every rank calls it, even with no tokens. Bad input on one rank is an error on
    all. An expert's gradient is the sum over all ranks' tokens, unscaled.
    """
    return start_expert_parallel(x, w13, w2, ids, weights, transport, **options).wait()


def start_expert_parallel(
    x: Tensor,
    w13: GateUp,
    w2: Tensor,
    ids: Tensor,
    weights: Tensor,
    transport: Transport,
    *,
    activation: Activation = SwiGLU(),
    interleaved: bool = False,
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    post_expert: PostExpert | None = None,
    backend: Backend = "auto",
) -> Pending[Tensor]:
    """`expert_parallel`, returning while the results travel back. Work issued before `.wait()` overlaps that."""
    with transport.shared_errors(x.device if isinstance(x, Tensor) else torch.device("cpu")):
        x, experts = prepare(x, w13, w2, b13, b2, activation, interleaved, post_expert)
        check_routing(x, ids, weights)
    if not torch.compiler.is_compiling():
        return _start(x, ids, weights, experts, backend, transport)
    if not experts.is_fusable:
        return torch.compiler.disable(_start)(x, ids, weights, experts, backend, transport)
    out = _operator(*operators.arguments(x, ids, weights, experts, backend, transport.key))[0]
    return Pending(lambda: out)


def _start(
    x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, backend: Backend, transport: Transport
) -> Pending[Tensor]:
    needs = needed_gradients(x, experts, weights)
    trip = _agree(Call(x, ids, weights, experts, backend, "", needs), transport)
    if experts.is_fusable:
        return passes.start(trip, x, experts, weights, any(needs))
    return unfused.start(trip, x, experts, weights)


def _agree(call: Call, transport: Transport) -> passes.Trip:
    x = call.x
    with transport.shared_errors(x.device):
        transport.check(call.ids, len(call.experts.w2))
        ops = kernels.select(call.backend, x.device, x.dtype)
    return passes.Trip.agree(ops, transport, x, call.ids, call.weights, call.needs)


def _forward(call: Call) -> list[Tensor]:
    trip = _agree(call, find_transport(call.transport))
    out, kept = passes.forward(trip, call.x, call.experts, any(call.needs))
    return [out.wait(), *kept]


def _empty_kept(call: Call) -> list[Tensor]:
    x, transport, kept = call.x, find_transport(call.transport), []
    weights = call.weights.to(accumulator_dtype(x.dtype))
    for ids in passes.in_chunks(call.ids, transport):
        plan = transport.empty_plan(ids, weights.new_empty(ids.shape))
        rows = x.new_empty(plan.weights.shape[0], x.shape[1])
        kept += [rows, x.new_empty(plan.grouping.slots.shape[0], 2 * call.experts.w2.shape[2]), *plan.tensors]
    return kept


def _backward(call: Call, kept: list[Tensor], grad: Tensor) -> list[Tensor | None]:
    ops = kernels.select(call.backend, grad.device, grad.dtype)
    return passes.backward(ops, find_transport(call.transport), call.experts, kept, grad, call.needs)


_operator = operators.define("expert_parallel", _forward, _empty_kept, _backward)
