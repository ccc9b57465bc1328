"""The forward and the backward. Each takes a chunk of tokens through dispatch, the experts and combine in waves."""

import functools
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from ep_moe.distributed.pending import Pending
from ep_moe.experts.compute import FusedCompute, Results, Saved
from ep_moe.experts.weights import ExpertWeights, Needs
from ep_moe.kernels.types import UnreducedRows, accumulator_dtype
from ep_moe.pipeline import assignments
from ep_moe.pipeline.checks import Call
from ep_moe.pipeline.dispatcher import Dispatcher, abandon
from ep_moe.transport.base import in_chunks
from ep_moe.transport.wave_count import Sizes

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
    outputs: list[Pending[Tensor]] = []
    saved, apart = [], assignments.travel_apart(call, chunks[0].transport)
    tokens = assignments.repeated(call.x, call.ids.shape[1]) if apart else call.x
    for chunk, x in zip(chunks, in_chunks(tokens, len(chunks)), strict=True):
        if outputs:
            outputs[-1].wait()  # which frees the previous chunk's memory
        out, kept = _forward_chunk(chunk, call, x, weighted=not apart)
        outputs.append(out)
        if kept is not None:
            saved.append(kept)
    out = _concatenated(outputs)
    if apart:
        out = out.then(functools.partial(assignments.weighted_sum, chunks[0].ops, call.ids, call.weights))
    return out, saved


def _forward_chunk(chunk: Dispatcher, call: Call, x: Tensor, weighted: bool) -> tuple[Pending[Tensor], Saved | None]:
    compute, experts, save = call.compute, call.experts, any(call.needs)
    keep = call.needs.rows
    waves, results = chunk.dispatch_tokens(x, keep and not chunk.compacts, compute.takes_fp8(experts)), Results()
    experts = compute.for_forward(chunk.ops, experts)  # this and the tiles are made while rows travel
    invariant_for = experts.w2 if call.invariant else None
    by_wave = [chunk.plan_tiles(waves, x.dtype, wave, wave + 1, True, invariant_for) for wave in range(chunk.waves)]
    for wave, tiles in enumerate(by_wave):
        if isinstance(results.outputs, UnreducedRows):
            waves.send_ahead(results.outputs, wave)
        results = compute.forward(chunk.ops, experts, tiles, waves.arrivals[wave].wait(), waves.weights, save, results)
        if not weighted and isinstance(results.outputs, UnreducedRows):
            results = results._replace(outputs=results.outputs._replace(weights=None))
    outputs = results.outputs
    out = waves.combine(outputs) if isinstance(outputs, UnreducedRows) else chunk.combine(cast(Tensor, outputs))
    if results.pre is None:
        return out, None
    rows = chunk.keep(waves) if keep else x.new_empty(0, x.shape[1])
    return out, Saved(rows, results.pre, results.shrunk, results.shrunk_act)


@_collective
def backward(
    chunks: Sequence[Dispatcher],
    compute: FusedCompute,
    experts: ExpertWeights,
    saved: Sequence[Saved],
    grad: Tensor,
    needs: Needs,
    top_k: int,
) -> list[Tensor | None]:
    """A gradient for each of `needs`. Dispatch and combine are each other's adjoint, so the order is the forward's."""
    chunks[0].note_backward()
    if apart := chunks[0].plan.grouping.top_k < top_k:
        grad = assignments.repeated(grad, top_k)
    of_x: list[Pending[Tensor]] = []
    of_weights: list[Pending[Tensor]] = []
    of_experts: list[Tensor | None] = []
    for chunk, kept, part in zip(chunks, saved, in_chunks(grad, len(chunks)), strict=True):
        if of_x:
            of_x[-1].wait()
        its_x, its_weights, terms = _backward_chunk(chunk, compute, experts, kept, part, needs)
        of_x += [its_x] if its_x else []
        of_weights += [its_weights] if its_weights else []
        of_experts = list(map(_added, of_experts, terms)) if of_experts else terms
    chunks[0].sum_replicas(of_experts)
    grad_x, grad_weights = (_concatenated(parts).wait() if parts else None for parts in (of_x, of_weights))
    if apart:
        grad_x = None if grad_x is None else grad_x.unflatten(0, (-1, top_k)).sum(1)
        grad_weights = None if grad_weights is None else grad_weights.view(-1, top_k)
    return [grad_x, grad_weights, *of_experts]


def _backward_chunk(
    chunk: Dispatcher, compute: FusedCompute, experts: ExpertWeights, saved: Saved, grad: Tensor, needs: Needs
) -> tuple[Pending[Tensor] | None, Pending[Tensor] | None, list[Tensor | None]]:
    """The early waves run one by one, and hide the dispatch. The others run together, on all SMs.

    The up projection's weight gradient then covers the combine. Without one, all waves but the last are early.
    """
    ops, count, waves = chunk.ops, chunk.waves, chunk.dispatch_gradient(grad, compute.takes_fp8_gradient)
    is_covered = needs.w13 or needs.up
    early = count - 1
    if early and is_covered:  # by one token's sizes, which are the same on all ranks
        _, hidden, intermediate = experts.w2.shape
        sizes = Sizes(1, waves.grouping.top_k, hidden, intermediate, grad.itemsize, fp8=False)
        early = min(early, chunk.transport.early_waves(sizes, count))
    plan_tiles = functools.partial(chunk.plan_tiles, waves, grad.dtype)
    by_wave, rest = [plan_tiles(wave, wave + 1) for wave in range(early)], plan_tiles(early, count, not is_covered)
    down, up = (plan_tiles(0, count, not is_covered), plan_tiles(0, count)) if early else (rest, rest)
    steps = compute.backward(ops, experts, saved._replace(rows=chunk.restore(waves, saved.rows)), waves.weights, needs)

    terms = None
    for wave, tiles in enumerate(by_wave):
        steps.through_activation(tiles, waves.arrivals[wave].wait())
        if needs.x:
            terms = steps.input_gradient(tiles, terms)
            if not is_covered or wave + 1 < early:  # the next wave spares the SMs for it
                waves.send_ahead(terms, wave + 1)
    *_, arrived = (arrival.wait() for arrival in waves.arrivals[early:])
    steps.through_activation(rest, arrived)
    grad_weights = steps.down_gradients(down, arrived)
    terms = steps.input_gradient(rest, terms) if needs.x else None
    of_weights = None if grad_weights is None else chunk.combine(waves.in_plan_order(grad_weights))
    of_x = None if terms is None else waves.combine(terms)
    del terms
    return of_x, of_weights, steps.up_gradients(up, arrived)


def _added(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    """In fp32, so that more chunks do not mean more roundings."""
    return None if total is None or term is None else total.to(accumulator_dtype(total.dtype)).add_(term)


def _concatenated(chunks: Sequence[Pending[Tensor]]) -> Pending[Tensor]:
    return chunks[0] if len(chunks) == 1 else Pending(lambda: torch.cat([chunk.wait() for chunk in chunks]))
