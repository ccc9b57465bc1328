"""The same forward while autograd records it: the caller's own code may have parameters and hooks that only autograd
knows. Each transfer is then a node whose backward is the opposite transfer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ep_moe.autograd import Gradients, first_order
from ep_moe.distributed.pending import Pending, Ready
from ep_moe.experts.compute import ExpertCompute, Results
from ep_moe.experts.weights import ExpertWeights
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import Rows, TilePlan, UnreducedRows, accumulator_dtype
from ep_moe.pipeline.checks import Call
from ep_moe.pipeline.dispatcher import Dispatcher
from ep_moe.transport.base import in_chunks
from ep_moe.transport.local import LocalTransport
from ep_moe.transport.waves import OneWave, Waves

Adjoint = Callable[[Tensor], Pending[Tensor]]


def recorded(chunks: Sequence[Dispatcher], call: Call) -> tuple[Sequence[Dispatcher], Call]:
    """The same chunks and call, with every collective of their backward attached as an autograd node."""
    if type(chunks[0].transport) is LocalTransport:
        return chunks, call
    if chunks[0].transport.slots.has_replicas:
        call = call._replace(experts=ExpertWeights.from_tensors(_Replicated.apply(chunks[0], *call.experts.tensors())))
    if len(chunks) > 1:
        call = call._replace(compute=_SummingInFp32(call.compute, call.experts))
    return list(map(_RecordingDispatcher, chunks, in_chunks(call.weights, len(chunks)))), call


class _RecordingDispatcher(Dispatcher):
    def __init__(self, plain: Dispatcher, weights: Tensor) -> None:
        arrived = _Transfer.apply(Pending(plain.plan.weights.clone), plain.combine, weights)
        super().__init__(plain.ops, plain.transport, plain.plan._replace(weights=arrived))
        self.plain = plain

    def dispatch_tokens(self, x: Tensor, keep: bool, as_fp8: bool, may_wait_late: bool = False) -> Waves:
        with torch.no_grad():
            (transfer,) = self.plain.dispatch_tokens(x, keep=True, as_fp8=False, may_wait_late=may_wait_late).arrivals
        arrival = Pending(lambda: _Transfer.apply(transfer, self.plain.combine, x))
        return OneWave(self.plan.grouping, self.plan.weights, arrival, self.combine)

    def combine(self, results: UnreducedRows | Tensor) -> Pending[Tensor]:
        assert isinstance(results, Tensor), "a part that autograd differentiates makes its own sums"
        with torch.no_grad():
            transfer = self.plain.combine(results)
        return Pending(lambda: _Transfer.apply(transfer, partial(_start_backward, self.plain), results))


def _start_backward(chunk: Dispatcher, grad: Tensor) -> Pending[Tensor]:
    chunk.note_backward()
    return chunk.dispatch(grad, keep=True).arrivals[0]


class _SummingInFp32(ExpertCompute):
    """Autograd adds up a tensor's gradients in its dtype, so the chunks send theirs to an fp32 stand-in of no size."""

    def __init__(self, compute: ExpertCompute, experts: ExpertWeights) -> None:
        self.compute = compute
        self.sums = [
            _linked(t.new_zeros((), dtype=accumulator_dtype(t.dtype)).expand(t.shape), t)
            if t is not None and t.requires_grad
            else None
            for t in experts.tensors()
        ]

    def forward(
        self, ops: Kernels, experts: ExpertWeights, tiles: TilePlan, rows: Rows, weights: Tensor, save: bool,
        earlier: Results,
    ) -> Results:  # fmt: skip
        pairs = zip(experts.tensors(), self.sums, strict=True)
        lent = [t if t is None or total is None else _linked(t.detach(), total) for t, total in pairs]
        return self.compute.forward(ops, ExpertWeights.from_tensors(lent), tiles, rows, weights, save, earlier)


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
    def forward(ctx: Any, chunk: Dispatcher, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.chunk, aliases = chunk, [None if tensor is None else tensor.detach() for tensor in tensors]
        frozen = (alias for alias, needed in zip(aliases, ctx.needs_input_grad[1:], strict=True) if not needed)
        ctx.mark_non_differentiable(*(alias for alias in frozen if alias is not None))
        ctx.set_materialize_grads(False)
        return tuple(aliases)

    @staticmethod
    @first_order
    def backward(ctx: Any, _: Sequence[Tensor], *grads: Tensor | None) -> Gradients:
        ctx.chunk.sum_replicas(grads)
        return None, *grads
