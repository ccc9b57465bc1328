"""The forward and the backward. Each takes a chunk of tokens through dispatch, the experts and combine."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from ep_moe.experts.compute import FusedCompute, Saved
from ep_moe.experts.weights import ExpertWeights, Needs
from ep_moe.kernels.types import accumulator_dtype
from ep_moe.pipeline.checks import Call
from ep_moe.pipeline.dispatcher import Dispatcher, abandon
from ep_moe.transport.base import in_chunks
from ep_moe.transport.pending import Pending

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Pass = Callable[Concatenate[Sequence[Dispatcher], Arguments], Result]


def _collective(run: Pass[Arguments, Result]) -> Pass[Arguments, Result]:
    """A failure here leaves the other ranks between two collectives, which the transport must know."""

    @functools.wraps(run)
    def guarded(chunks: Sequence[Dispatcher], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return run(chunks, *args, **kwargs)
        except BaseException as error:
            abandon(chunks[0].transport, error)
            raise

    return guarded


@_collective
def forward(chunks: Sequence[Dispatcher], call: Call) -> tuple[Pending[Tensor], list[Saved]]:
    """The output, with its last combine in flight, and what a fused part saves of each chunk."""
    compute, experts, save = call.compute, call.experts, any(call.needs)
    keep, as_fp8 = save and experts.needs_rows, compute.takes_fp8(experts)
    outputs: list[Pending[Tensor]] = []
    saved = []
    for chunk, rows in _arrivals(chunks, call.x, lambda chunk, x: chunk.dispatch_tokens(x, keep, as_fp8)):
        results, kept = compute.forward(chunk.ops, experts, rows, chunk.plan.grouping, chunk.plan.weights, save)
        if outputs:
            outputs[-1].wait()  # which frees the previous chunk's memory
        outputs.append(chunk.combine(results))
        del results
        if kept is not None:
            saved.append(kept)
    return _concatenated(outputs), saved


@_collective
def backward(
    chunks: Sequence[Dispatcher],
    compute: FusedCompute,
    experts: ExpertWeights,
    saved: Sequence[Saved],
    grad: Tensor,
    needs: Needs,
) -> list[Tensor | None]:
    """A gradient for each of `needs`. Dispatch and combine are each other's adjoint, so the order is the forward's."""
    chunks[0].note_backward()
    arrivals = _arrivals(chunks, grad, lambda chunk, rows: chunk.dispatch(rows, keep=False))
    of_x: list[Pending[Tensor]] = []
    of_weights: list[Pending[Tensor]] = []
    of_experts: list[Tensor | None] = []
    for (chunk, arrived), kept in zip(arrivals, saved, strict=True):
        grouping, weights, _ = chunk.plan
        sent, grad_weights, terms = compute.backward(
            chunk.ops, experts, kept, grouping, weights, arrived, needs, send=chunk.combine
        )
        if of_x:
            of_x[-1].wait()
        if sent is not None:
            of_x.append(sent)
        if grad_weights is not None:
            of_weights.append(chunk.combine(grad_weights))
        of_experts = list(map(_added, of_experts, terms)) if of_experts else terms
    chunks[0].sum_replicas(of_experts)
    return [*(_concatenated(parts).wait() if parts else None for parts in (of_x, of_weights)), *of_experts]


def _added(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    """In fp32, so that more chunks do not mean more roundings."""
    return None if total is None or term is None else total.to(accumulator_dtype(total.dtype)).add_(term)


def _arrivals(
    chunks: Sequence[Dispatcher], rows: Tensor, dispatch: Callable[[Dispatcher, Tensor], Pending[Result]]
) -> Iterator[tuple[Dispatcher, Result]]:
    """Each chunk, and what the dispatch of its part of `rows` brings. The next travels while the caller works."""
    parts = in_chunks(rows, len(chunks))
    current = dispatch(chunks[0], parts[0])
    for i in range(1, len(chunks)):
        upcoming = dispatch(chunks[i], parts[i])
        yield chunks[i - 1], current.wait()
        current = upcoming
    yield chunks[-1], current.wait()


def _concatenated(chunks: Sequence[Pending[Tensor]]) -> Pending[Tensor]:
    return chunks[0] if len(chunks) == 1 else Pending(lambda: torch.cat([chunk.wait() for chunk in chunks]))
