"""One token's way across the ranks: plan, dispatch, experts, combine."""

import torch
from torch import Tensor

from ep_moe import kernels
from ep_moe.activation import SwiGLU
from ep_moe.experts import operators
from ep_moe.experts.checks import check_routing, prepare
from ep_moe.experts.operators import Call
from ep_moe.experts.weights import Activation, GateUp, Inputs, Matrices, PostExpert, needed_gradients
from ep_moe.kernels import Backend
from ep_moe.kernels.types import accumulator_dtype
from ep_moe.layer import fused, unfused
from ep_moe.layer.trip import Trip
from ep_moe.transport import registry
from ep_moe.transport.base import Transport, in_chunks
from ep_moe.transport.pending import Pending


def expert_parallel(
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
) -> Tensor:
    """`fused_experts` across ranks, with its options: this rank's tokens, global `ids`, and this rank's experts.

    A collective, forward and backward: every rank calls it, even with no tokens. Bad input on one rank is an error on
    all. An expert's gradient is the sum over all ranks' tokens, unscaled, on each of its replicas.
    """
    return start_expert_parallel(
        x,
        w13,
        w2,
        ids,
        weights,
        transport,
        activation=activation,
        interleaved=interleaved,
        b13=b13,
        b2=b2,
        post_expert=post_expert,
        backend=backend,
    ).wait()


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
    if not isinstance(transport, Transport):
        raise TypeError(f"transport must be a Transport, such as AllToAll(num_experts, group), not {transport!r}")
    with transport.shared_errors(x.device if isinstance(x, Tensor) else torch.device("cpu")):
        x, experts = prepare(x, w13, w2, b13, b2, activation, interleaved, post_expert)
        check_routing(x, ids, weights)
    call = Call(x, ids, weights, experts, backend, needed_gradients(x, weights, experts))
    if not torch.compiler.is_compiling():
        return _start(call, transport)
    if not experts.is_fusable:
        return torch.compiler.disable(_start)(call, transport)
    out = _operator(call, transport.key)
    return Pending(lambda: out)


def _start(call: Call, transport: Transport) -> Pending[Tensor]:
    return (fused if call.experts.is_fusable else unfused).start(Trip.plan(call, transport), call)


def _forward(call: Call, key: str) -> list[Tensor]:
    out, kept = fused.forward(Trip.plan(call, registry.find(key)), call.x, call.experts, any(call.needs))
    for rows, pre, plan in kept:
        operators.blank_unused(plan.grouping, pre, None if call.experts.is_packed else rows, plan.weights)
    return [out.wait(), *fused.flatten(kept)]


def _empty_kept(call: Call, key: str) -> list[Tensor]:
    x, transport, kept = call.x, registry.find(key), []
    for ids in in_chunks(call.ids, transport.chunks):
        plan = transport.empty_plan(ids, ids.new_empty(ids.shape, dtype=accumulator_dtype(x.dtype)))
        pre = x.new_empty(plan.grouping.slots.shape[0], 2 * call.experts.w2.shape[2])
        rows = x.new_empty(0 if call.experts.is_packed else plan.weights.shape[0], x.shape[1])
        kept.append(fused.Kept(rows, pre, plan))
    return fused.flatten(kept)


def _backward(call: Call, kept: list[Tensor], grad: Tensor, key: str) -> Inputs:
    ops, transport = kernels.select(call.backend, grad.device, grad.dtype), registry.find(key)
    return fused.backward(ops, transport, call.experts, fused.unflatten(kept, transport), grad, call.needs)


_operator = operators.define("expert_parallel", _forward, _empty_kept, _backward, "str transport")
