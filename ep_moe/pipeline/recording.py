"""The same forward while autograd records it, for experts with the caller's own code in them.

That code may have parameters and hooks that only autograd knows. Each transfer is then a node whose backward is the
opposite transfer.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from ep_moe.autograd import Gradients, first_order
from ep_moe.distributed.pending import Pending, Ready
from ep_moe.experts.compute import ExpertCompute, Results
from ep_moe.experts.weights import ExpertWeights
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import Rows, TilePlan, UnreducedRows, accumulator_dtype
from ep_moe.pipeline.borrowing.recording import with_borrowed
from ep_moe.pipeline.chunk import Chunk, in_chunks
from ep_moe.pipeline.form import Call, Form
from ep_moe.transport.borrowing.courier import Courier
from ep_moe.transport.exchange import Exchange, OneWave

Adjoint = Callable[[Tensor], Pending[Tensor]]
WeightStep = Callable[[ExpertWeights], ExpertWeights]


def recorded(chunks: Sequence[Chunk], call: Call) -> tuple[Sequence[Chunk], Call]:
    """The same chunks and call, with every collective of their backward attached as an autograd node."""
    if not call.transport.moves_rows:
        return chunks, call
    if call.transport.layout.has_replicas:
        tensors = _Replicated.apply(chunks[0], *call.experts.tensors())
        call = call._replace(experts=ExpertWeights.from_tensors(tensors, call.form.blocks))
    steps = (_summing_in_fp32(call.experts),) if len(chunks) > 1 else ()
    call = call._replace(form=call.form._replace(compute=_Prepared(call.form.compute, steps)))
    return list(map(_RecordedChunk, chunks, in_chunks(call.weights, len(chunks)))), call


class _RecordedChunk(Chunk):
    """It runs as one wave. The transport always keeps its rows, since autograd may save them."""

    def __init__(self, plain: Chunk, weights: Tensor) -> None:
        arrived_weights = _Transfer.apply(Pending(plain.plan.weights.clone), plain.combine_reduced, weights)
        super().__init__(plain.ops, plain.transport, plain.plan._replace(weights=arrived_weights), loans=plain.loans)
        self.plain = plain
        # Each transfer is a node of its own, so other calls may come between two of them.
        plain.overlaps = False
        self.overlaps = False

    def dispatch(self, rows: Tensor, keep: bool) -> Exchange:
        with torch.no_grad():
            exchange = self.plain.dispatch(rows, keep=True)
        return self._recorded(exchange, rows)

    def dispatch_through_fp8(self, x: Tensor, keep: bool) -> Exchange:
        with torch.no_grad():
            exchange = self.plain.dispatch_through_fp8(x, keep)
        return self._recorded(exchange, x)

    def combine_reduced(self, rows: Tensor) -> Pending[Tensor]:
        with torch.no_grad():
            transfer = self.plain.combine_reduced(rows)
        adjoint = functools.partial(_dispatch_gradient, self.plain)
        return Pending(lambda: _Transfer.apply(transfer, adjoint, rows))

    def lend(self, courier: Courier | None, form: Form, experts: ExpertWeights) -> ExpertCompute:
        part = cast(_Prepared, form.compute)
        borrow = functools.partial(with_borrowed, courier, self.transport.slots.local_count)
        return _Prepared(part.compute, (*part.steps, borrow))

    def _recorded(self, exchange: Exchange, source: Tensor) -> Exchange:
        (transfer,) = exchange.arrivals
        arrival = Pending(lambda: _Transfer.apply(transfer, self.plain.combine_reduced, source))
        return OneWave(self.plan.grouping, self.plan.weights, arrival, _refuse_unreduced)


def _refuse_unreduced(outputs: UnreducedRows) -> NoReturn:
    raise AssertionError("a part that autograd differentiates must make its own sums")


def _dispatch_gradient(chunk: Chunk, grad: Tensor) -> Pending[Tensor]:
    chunk.transport.handshake.order.note_backward(chunk.call_number)
    return chunk.dispatch(grad, keep=True).arrivals[0]


class _Prepared(ExpertCompute):
    """In each chunk, the weights pass through these differentiable `steps` before `compute` gets them."""

    def __init__(self, compute: ExpertCompute, steps: Sequence[WeightStep]) -> None:
        self.compute = compute
        self.steps = steps

    def forward(
        self,
        ops: Kernels,
        experts: ExpertWeights,
        tiles: TilePlan,
        rows: Rows,
        weights: Tensor,
        save: bool,
        earlier: Results,
    ) -> Results:
        for step in self.steps:
            experts = step(experts)
        return self.compute.forward(ops, experts, tiles, rows, weights, save, earlier)


def _summing_in_fp32(experts: ExpertWeights) -> WeightStep:
    """Autograd adds up a tensor's gradients in its dtype, so the chunks send theirs to an fp32 stand-in of no size."""
    sums = [_fp32_stand_in(tensor) for tensor in experts.tensors()]

    def link_to_sums(experts: ExpertWeights) -> ExpertWeights:
        tensors = [
            tensor if tensor is None or total is None else _linked(tensor.detach(), total)
            for tensor, total in zip(experts.tensors(), sums, strict=True)
        ]
        return ExpertWeights.from_tensors(tensors, experts.blocks)

    return link_to_sums


def _fp32_stand_in(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or not tensor.requires_grad:
        return None
    zero = tensor.new_zeros((), dtype=accumulator_dtype(tensor.dtype))
    return _linked(zero.expand(tensor.shape), tensor)


def _linked(values: Tensor, source: Tensor) -> Tensor:
    """`values`, with their gradient going to `source`."""
    return _Transfer.apply(Ready(values), Ready, source)


class _Transfer(torch.autograd.Function):
    """What a `transfer` of `source` brings."""

    @staticmethod
    def forward(ctx: Any, transfer: Pending[Tensor], adjoint: Adjoint, source: Tensor) -> Tensor:
        ctx.adjoint = adjoint
        return transfer.wait()

    @staticmethod
    @first_order
    def backward(ctx: Any, _: Sequence[Tensor], grad: Tensor) -> Gradients:
        return None, None, ctx.adjoint(grad).wait()


class _Replicated(torch.autograd.Function):
    """The experts' tensors as they are, with gradients that are summed over their replicas."""

    @staticmethod
    def forward(ctx: Any, chunk: Chunk, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.chunk = chunk
        aliases = [None if tensor is None else tensor.detach() for tensor in tensors]
        _, *is_trained = ctx.needs_input_grad
        frozen = [alias for alias, trained in zip(aliases, is_trained, strict=True) if not trained]
        ctx.mark_non_differentiable(*[alias for alias in frozen if alias is not None])
        ctx.set_materialize_grads(False)
        return tuple(aliases)

    @staticmethod
    @first_order
    def backward(ctx: Any, _: Sequence[Tensor], *grads: Tensor | None) -> Gradients:
        ctx.chunk.sum_replicas(grads)
        return None, *grads
