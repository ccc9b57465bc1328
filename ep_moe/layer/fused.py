"""The fused experts across ranks. Each pass is a round trip for each chunk: dispatch, products, combine."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ep_moe.experts import compute
from ep_moe.experts.operators import Call
from ep_moe.experts.weights import Experts, Form, Inputs
from ep_moe.kernels.types import Grouping
from ep_moe.layer.trip import Trip, joined
from ep_moe.transport.base import Plan, Transport
from ep_moe.transport.pending import Pending


class Kept(NamedTuple):
    """What the backward needs of one chunk."""

    rows: Tensor  # for the weights' gradient, so none if those are packed
    pre: Tensor
    plan: Plan


def flatten(kept: Sequence[Kept]) -> list[Tensor]:
    return [t for rows, pre, plan in kept for t in (rows, pre, *plan.grouping.tensors, plan.weights, *plan.extras)]


def unflatten(tensors: Sequence[Tensor], transport: Transport) -> list[Kept]:
    size = len(tensors) // transport.chunks
    return [
        Kept(rows, pre, Plan(Grouping(slots, positions, offsets, transport.headroom), weights, tuple(extras)))
        for first in range(0, len(tensors), size)
        for rows, pre, slots, positions, offsets, weights, *extras in [tensors[first : first + size]]
    ]


def forward(trip: Trip, x: Tensor, experts: Experts, keep: bool) -> tuple[Pending[Tensor], list[Kept]]:
    """The output, with its last combine in flight."""
    results: list[Pending[Tensor]] = []
    kept = []
    keep_rows = keep and not experts.is_packed
    for plan, rows in trip.tokens(x, keep_rows, unpack=not compute.takes_fp8(experts)):
        terms, pre = compute.forward(trip.ops, rows, experts, plan.grouping, plan.weights, keep)
        if results:
            results[-1].wait()  # which frees that chunk's memory
        results.append(trip.combine(plan, terms))
        if keep:
            kept.append(Kept(rows if keep_rows else x.new_empty(0, x.shape[1]), pre, plan))
        del terms
    return Pending(lambda: joined(results)), kept


def backward(
    ops: ModuleType, transport: Transport, experts: Experts, kept: Sequence[Kept], grad: Tensor, needs: Inputs
) -> Inputs:
    """The gradients that `needs` asks for. That of the routing weights is in the accumulator's dtype."""
    trip = Trip(ops, transport, [chunk.plan for chunk in kept])
    of_x: list[Pending[Tensor]] = []
    of_weights: list[Pending[Tensor]] = []
    of_experts: tuple[Any, ...] = ()
    for (plan, arrived), (rows, pre, _) in zip(trip.arrivals(grad, keep=False), kept, strict=True):
        combine = functools.partial(trip.combine, plan)
        found = compute.backward(ops, rows, experts, plan.grouping, plan.weights, pre, arrived, needs, combine)
        if of_x:
            of_x[-1].wait()
        if needs.x:
            of_x.append(found.x)
        if needs.weights:
            of_weights.append(trip.send_back(plan, found.weights))
        for total, term in zip(of_experts, found.of_experts, strict=False):
            if term is not None:
                total += term
        of_experts = of_experts or found.of_experts
    for gradient in of_experts if transport.slots.has_replicas else ():
        if gradient is not None:
            transport.sum_replicas(gradient)
    return Inputs(joined(of_x) if of_x else None, joined(of_weights) if of_weights else None, *of_experts)


def start(trip: Trip, call: Call) -> Pending[Tensor]:
    """`forward` under autograd. The graph's node is made at the wait, so that other work can come in between."""
    with torch.no_grad():
        out, kept = forward(trip, call.x, call.experts, any(call.needs))
    if not any(call.needs):
        return out
    inputs, form = call.experts.split(call.x, call.weights)
    return Pending(lambda: _Recorded.apply(trip, form, out, kept, *inputs))


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: Trip, form: Form, out: Pending[Tensor], kept: list[Kept], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*Inputs(*inputs)._replace(x=None, weights=None), *flatten(kept))  # those as they arrived
        ctx.ops, ctx.transport, ctx.form = trip.ops, trip.transport, form
        return out.wait()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, tensors), needs = Inputs.leading(ctx.saved_tensors), Inputs(*ctx.needs_input_grad[4:])
        experts, kept = Experts.join(inputs, ctx.form), unflatten(tensors, ctx.transport)
        return None, None, None, None, *backward(ctx.ops, ctx.transport, experts, kept, grad, needs)
