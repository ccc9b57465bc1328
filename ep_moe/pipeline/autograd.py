"""The pipeline under autograd.

With a fused part, the whole layer is one node, whose backward is the pipeline's. The caller's own code may have
parameters and hooks that only autograd knows. So with it the same forward runs while autograd records, and each
transfer is a node whose backward is the opposite transfer.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ep_moe.experts.compute import FusedCompute, Saved
from ep_moe.experts.fused import FusedSwiGLU
from ep_moe.experts.weights import ExpertWeights, Needs
from ep_moe.kernels.types import Rows, UnreducedRows
from ep_moe.pipeline import passes
from ep_moe.pipeline.checks import Call
from ep_moe.pipeline.dispatcher import Dispatcher, admit, flatten, plan, unflatten
from ep_moe.transport.base import Transport, in_chunks
from ep_moe.transport.local import LocalTransport
from ep_moe.transport.pending import Pending, ready


def start(call: Call, transport: Transport) -> Pending[Tensor]:
    """The whole call, with its last combine in flight."""
    ops, (x, ids, weights, experts, compute, _, needs) = admit(call, transport), call
    if type(transport) is LocalTransport and isinstance(compute, FusedSwiGLU) and not any(needs):  # noqa: SIM102
        if (out := compute.unsorted(ops, experts, x, ids, weights)) is not None:
            return ready(out)
    return run(call, plan(ops, call, transport))


def run(call: Call, chunks: Sequence[Dispatcher]) -> Pending[Tensor]:
    """The forward of a planned call, differentiable. Its node is made at the wait, after any work in between."""
    if not isinstance(call.compute, FusedCompute):
        return passes.forward(*recorded(call, chunks))[0]
    if not any(call.needs):
        return passes.forward(call, chunks)[0]
    with torch.no_grad():
        out, saved = passes.forward(call, chunks)
    return Pending(
        lambda: _Layer.apply(call.compute, chunks, saved, out, call.x, call.weights, *call.experts.tensors())
    )


def recorded(call: Call, chunks: Sequence[Dispatcher]) -> tuple[Call, Sequence[Dispatcher]]:
    """The same call and chunks, with every collective of their backward attached as an autograd node."""
    if isinstance(chunks[0].transport, LocalTransport):
        return call, chunks
    if chunks[0].transport.slots.has_replicas:
        call = call._replace(experts=ExpertWeights.from_tensors(_Replicated.apply(chunks[0], *call.experts.tensors())))
    return call, list(map(_RecordingDispatcher, chunks, in_chunks(call.weights, len(chunks))))


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        compute: FusedCompute,
        chunks: Sequence[Dispatcher],
        saved: list[Saved],
        out: Pending[Tensor],
        x: Tensor,
        weights: Tensor,
        *experts: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(*experts, *flatten([chunk.plan for chunk in chunks], saved))
        ctx.compute, ctx.settings = compute, (chunks[0].ops, chunks[0].transport, chunks[0].plan.grouping.headroom)
        return out.wait()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needs = ctx.saved_tensors, Needs(*ctx.needs_input_grad[4:-3])
        experts, (chunks, saved) = ExpertWeights.from_tensors(tensors), unflatten(tensors[8:], *ctx.settings)
        return *[None] * 4, *passes.backward(ctx.compute, experts, chunks, saved, grad, needs), *[None] * 3


class _RecordingDispatcher(Dispatcher):
    def __init__(self, plain: Dispatcher, weights: Tensor) -> None:
        arrived = _Transfer.apply(Pending(plain.plan.weights.clone), plain.combine, weights)
        super().__init__(plain.ops, plain.transport, plain.plan._replace(weights=arrived))
        self.plain = plain

    def dispatch_tokens(self, x: Tensor, keep: bool, as_fp8: bool) -> Pending[Rows]:
        with torch.no_grad():
            transfer = self.plain.dispatch_tokens(x, keep=True, as_fp8=False)
        return Pending(lambda: _Transfer.apply(transfer, self.plain.combine, x))

    def combine(self, results: UnreducedRows | Tensor) -> Pending[Tensor]:
        assert isinstance(results, Tensor), "a part that autograd differentiates makes its own sums"
        with torch.no_grad():
            transfer = self.plain.combine(results)
        return Pending(lambda: _Transfer.apply(transfer, partial(self.plain.dispatch, keep=True), results))


class _Transfer(torch.autograd.Function):
    """What a `transfer` of `source` brings."""

    @staticmethod
    def forward(
        ctx: Any, transfer: Pending[Tensor], adjoint: Callable[[Tensor], Pending[Tensor]], source: Tensor
    ) -> Tensor:
        ctx.adjoint = adjoint
        return transfer.wait()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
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
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.chunk.sum_replicas(grads)
        return None, *grads
