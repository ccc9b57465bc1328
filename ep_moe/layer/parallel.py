"""One token's way across the ranks: plan, dispatch, experts, combine."""

from typing import Any

import torch
from torch import Tensor

from ep_moe import kernels
from ep_moe.activation import SwiGLU
from ep_moe.experts import operators
from ep_moe.experts.compute import needed_gradients
from ep_moe.experts.operators import Call
from ep_moe.experts.weights import Activation, Experts, GateUp, Matrices, PostExpert, check_routing, prepare
from ep_moe.kernels import Backend
from ep_moe.kernels.types import accumulator_dtype
from ep_moe.layer import fused, unfused
from ep_moe.layer.trip import Trip
from ep_moe.transport.base import Transport, in_chunks
from ep_moe.transport.pending import Pending
from ep_moe.transport.registry import find as find_transport


def expert_parallel(
    x: Tensor,
    w13: GateUp,
    w2: Matrices,
    ids: Tensor,
    weights: Tensor,
    transport: Transport,
    **options: Any,
) -> Tensor:
    """`fused_experts` across ranks, with its options: this rank's tokens, global `ids`, and this rank's experts.

    A collective, forward and backward: every rank calls it, even with no tokens. Bad input on one rank is an error on
    all. An expert's gradient is the sum over all ranks' tokens, unscaled, on each of its replicas.
    """
    return start_expert_parallel(x, w13, w2, ids, weights, transport, **options).wait()


def start_expert_parallel(
    x: Tensor,
    w13: GateUp,
    w2: Matrices,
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
        return fused.start(trip, x, experts, weights, any(needs))
    return unfused.start(trip, x, experts, weights)


def _agree(call: Call, transport: Transport) -> Trip:
    x = call.x
    with transport.shared_errors(x.device):
        transport.check(call.ids, len(call.experts.w2))
        ops = kernels.select(call.backend, x.device, x.dtype)
    replicated = zip(call.experts.tensors, call.needs[2:], strict=True) if transport.slots.has_replicas else ()
    trained = sum(tensor.shape[1:].numel() for tensor, needed in replicated if tensor is not None and needed)
    return Trip.agree(ops, transport, x, call.ids, call.weights, call.needs, trained)


def _forward(call: Call) -> list[Tensor]:
    out, kept = fused.forward(_agree(call, find_transport(call.transport)), call.x, call.experts, any(call.needs))
    for rows, pre, plan in kept:
        operators.blank_unused(plan.grouping, pre, None if call.experts.is_packed else rows)
    return [out.wait(), *fused.flatten(kept)]


def _empty_kept(call: Call) -> list[Tensor]:
    x, transport, kept = call.x, find_transport(call.transport), []
    for ids in in_chunks(call.ids, transport.chunks):
        plan = transport.empty_plan(ids, ids.new_empty(ids.shape, dtype=accumulator_dtype(x.dtype)))
        pre = x.new_empty(plan.grouping.slots.shape[0], 2 * call.experts.w2.shape[2])
        rows = x.new_empty(0 if call.experts.is_packed else plan.weights.shape[0], x.shape[1])
        kept.append(fused.Kept(rows, pre, plan))
    return fused.flatten(kept)


def _backward(call: Call, kept: list[Tensor], grad: Tensor) -> list[Tensor | None]:
    ops, transport = kernels.select(call.backend, grad.device, grad.dtype), find_transport(call.transport)
    return fused.backward(ops, transport, call.experts, fused.unflatten(kept, transport), grad, call.needs)


_operator = operators.define("expert_parallel", _forward, _empty_kept, _backward)
