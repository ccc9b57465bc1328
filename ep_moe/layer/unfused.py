"""Experts with the caller's own code in them, across ranks: each transfer is a step of its own for autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ep_moe.experts.operators import Call
from ep_moe.experts.unfused import run_unfused
from ep_moe.experts.weights import Experts, Inputs
from ep_moe.layer.trip import Trip, joined
from ep_moe.transport.base import Transport
from ep_moe.transport.pending import Pending


def start(trip: Trip, call: Call) -> Pending[Tensor]:
    x, _, weights, experts, *_ = call
    if trip.transport.slots.has_replicas:
        inputs, form = experts.split(None, None)
        experts = Experts.join(Inputs(*_Replicated.apply(trip.transport, *inputs)), form, experts.post_expert)
    arrived, chunks = _Dispatch.apply(trip, x, weights), len(trip.plans)
    results = [
        run_unfused(trip.ops, rows, experts, plan.grouping, its_weights)
        for plan, rows, its_weights in zip(trip.plans, arrived[:chunks], arrived[chunks:], strict=True)
    ]
    with torch.no_grad():
        transfers = [trip.send_back(plan, rows) for plan, rows in zip(trip.plans, results, strict=True)]
    return Pending(lambda: _Combine.apply(trip, transfers, *results))


class _Replicated(torch.autograd.Function):
    """The experts' tensors as they are, with gradients that are summed over their replicas."""

    @staticmethod
    def forward(ctx: Any, transport: Transport, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.transport, aliases = transport, [None if tensor is None else tensor.detach() for tensor in tensors]
        frozen = (alias for alias, needed in zip(aliases, ctx.needs_input_grad[1:], strict=True) if not needed)
        ctx.mark_non_differentiable(*(alias for alias in frozen if alias is not None))
        ctx.set_materialize_grads(False)
        return tuple(aliases)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        for grad in grads:
            if grad is not None:
                ctx.transport.sum_replicas(grad)
        return None, *grads


class _Dispatch(torch.autograd.Function):
    """Returns each chunk's rows, and then each chunk's routing weights."""

    @staticmethod
    def forward(ctx: Any, trip: Trip, x: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        ctx.trip = trip
        rows = [arrived for _, arrived in trip.tokens(x, keep=True)]
        arrived_weights = [plan.weights.clone() for plan in trip.plans]
        _, needs_x, needs_weights = ctx.needs_input_grad
        ctx.mark_non_differentiable(*(() if needs_x else rows), *(() if needs_weights else arrived_weights))
        return *rows, *arrived_weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        trip, chunks = ctx.trip, len(ctx.trip.plans)
        return None, *(
            joined([trip.send_back(plan, grad) for plan, grad in zip(trip.plans, part, strict=True)])
            if needed
            else None
            for needed, part in zip(ctx.needs_input_grad[1:], (grads[:chunks], grads[chunks:]), strict=True)
        )


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: Trip, transfers: list[Pending[Tensor]], *results: Tensor) -> Tensor:
        ctx.trip = trip
        return joined(transfers)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(arrived for _, arrived in ctx.trip.arrivals(grad, keep=True))
