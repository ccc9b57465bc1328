"""The forward and the backward. Each takes one chunk after another through dispatch, the experts and combine.

Dispatch and combine are each other's adjoint, so the backward moves its rows in the same order as the forward.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ep_moe.distributed.pending import Pending
from ep_moe.experts.compute import FusedCompute, Results, Saved
from ep_moe.experts.weights import OWNED_TRAINABLE, ExpertWeights
from ep_moe.kernels.types import Grouping, TilePlan, UnreducedRows, accumulator_dtype
from ep_moe.pipeline import assignments
from ep_moe.pipeline.borrowing.compute import WithLoans
from ep_moe.pipeline.chunk import Chunk, in_chunks
from ep_moe.pipeline.form import Call, Form
from ep_moe.transport import wave_count
from ep_moe.transport.exchange import Exchange


def forward(chunks: Sequence[Chunk], call: Call) -> tuple[Pending[Tensor], list[Saved]]:
    """The output, with its last combine in flight, and what a fused part saves of each chunk."""
    form = call.form
    tokens = call.x
    if form.splits_assignments:
        tokens = assignments.repeated(tokens, form.signature.top_k)
    outputs: list[Pending[Tensor]] = []
    saved = []
    try:
        for chunk, x in zip(chunks, in_chunks(tokens, len(chunks)), strict=True):
            if outputs:
                outputs[-1].wait()  # This frees the previous chunk's memory.
            output, kept = _forward_chunk(chunk, form, call.experts, x)
            outputs.append(output)
            if kept is not None:
                saved.append(kept)
    except BaseException as error:
        call.transport.handshake.abandon(error)
        raise
    out = _concatenated(outputs)
    if form.splits_assignments:
        out = out.then(functools.partial(assignments.weighted_sum, form.ops, call.ids, call.weights))
    return out, saved


def _forward_chunk(chunk: Chunk, form: Form, experts: ExpertWeights, x: Tensor) -> tuple[Pending[Tensor], Saved | None]:
    ops = form.ops
    transport_keeps_rows = form.keeps_rows and not chunk.compacts
    courier = None if chunk.loans is None else chunk.courier(form)
    if form.takes_fp8:
        exchange = chunk.dispatch_in_fp8(x, transport_keeps_rows)
    elif chunk.transport.fp8:
        exchange = chunk.dispatch_through_fp8(x, keep=False)
    else:
        exchange = chunk.dispatch(x, transport_keeps_rows)

    # The weights and the tiles are prepared while the rows travel.
    compute = form.compute if chunk.loans is None else chunk.lend(courier, form, experts)
    if form.takes_fp8:
        experts = compute.for_forward(ops, experts)
    invariant_for = experts.w2 if form.is_invariant else None
    grouping = compute.tiled_part(exchange.grouping) if isinstance(compute, WithLoans) else exchange.grouping
    tiles_by_wave = []
    for wave in range(chunk.waves):
        bounds = None if exchange.bounds is None else exchange.bounds[wave : wave + 2]
        tiles_by_wave.append(ops.plan_tiles(grouping, form.dtype, bounds, exchange.spare_sms, invariant_for))
    signals = exchange.signals
    if signals is not None:
        signals.rows_are_arriving = form.waits_per_tile and chunk.waves == 1
        signals.wants_progress = True
        tiles_by_wave = [tiles._replace(signals=signals) for tiles in tiles_by_wave]

    # The rows of an invariant call return unweighted.
    output_weights = None if form.splits_assignments else exchange.weights
    results = Results()
    for wave, tiles in enumerate(tiles_by_wave):
        if results.unreduced is not None:
            exchange.send_ahead(UnreducedRows(results.unreduced, exchange.grouping.positions, output_weights), wave)
        rows = exchange.arrivals[wave].wait()
        results = compute.forward(ops, experts, tiles, rows, exchange.weights, form.has_backward, results)

    if results.unreduced is not None:
        output = exchange.combine(UnreducedRows(results.unreduced, exchange.grouping.positions, output_weights))
    else:
        output = chunk.combine_reduced(cast(Tensor, results.reduced))
    if results.pre is None:
        return output, None
    kept_rows = chunk.keep(exchange, rows) if form.keeps_rows else x.new_empty(0, x.shape[1])
    table = tiles.table if chunk.waves == 1 and not form.is_invariant else None
    return output, Saved(
        kept_rows, results.pre, results.shrunk, results.shrunk_act, table, chunk.loans, results.outputs
    )


class _ChunkGradients(NamedTuple):
    x: Pending[Tensor] | None
    routing_weights: Pending[Tensor] | None
    experts: list[Tensor | None]


def backward(
    chunks: Sequence[Chunk], form: Form, experts: ExpertWeights, saved: Sequence[Saved], grad: Tensor
) -> list[Tensor | None]:
    """One gradient for each field of the form's `needs`, or None where it is not needed."""
    first = chunks[0]
    transport = first.transport
    top_k = form.signature.top_k
    if first.call_number:
        transport.handshake.order.note_backward(first.call_number)
    grad_x_parts: list[Pending[Tensor]] = []
    grad_routing_parts: list[Pending[Tensor]] = []
    grad_experts: list[Tensor | None] = []
    try:
        if form.splits_assignments:
            grad = assignments.repeated(grad, top_k)
        for chunk, kept, chunk_grad in zip(chunks, saved, in_chunks(grad, len(chunks)), strict=True):
            if grad_x_parts:
                grad_x_parts[-1].wait()  # This frees the previous chunk's memory.
            gradients = _backward_chunk(chunk, form, experts, kept, chunk_grad)
            if gradients.x is not None:
                grad_x_parts.append(gradients.x)
            if gradients.routing_weights is not None:
                grad_routing_parts.append(gradients.routing_weights)
            grad_experts = list(map(_added, grad_experts, gradients.experts)) if grad_experts else gradients.experts
        if transport.layout.has_replicas:
            first.sum_replicas(grad_experts[: len(OWNED_TRAINABLE)])
        grad_x = _concatenated(grad_x_parts).wait() if grad_x_parts else None
        grad_routing_weights = _concatenated(grad_routing_parts).wait() if grad_routing_parts else None
    except BaseException as error:
        transport.handshake.abandon(error)
        raise
    if form.splits_assignments and grad_x is not None:
        grad_x = grad_x.unflatten(0, (-1, top_k)).sum(1)
    if form.splits_assignments and grad_routing_weights is not None:
        grad_routing_weights = grad_routing_weights.view(-1, top_k)
    return [grad_x, grad_routing_weights, *grad_experts]


def _backward_chunk(chunk: Chunk, form: Form, experts: ExpertWeights, saved: Saved, grad: Tensor) -> _ChunkGradients:
    """docs/architecture.md draws this schedule."""
    compute = cast(FusedCompute, form.compute)
    needs = form.needs
    courier = None if chunk.loans is None else chunk.courier(form)
    if compute.takes_fp8_gradient:
        exchange = chunk.dispatch_in_fp8(grad, keep=False)
    else:
        exchange = chunk.dispatch(grad.contiguous(), keep=False)
    if chunk.loans is not None:
        compute = cast(FusedCompute, chunk.lend(courier, form, experts))
    # The gradient of w13 is computed last, while the tokens' gradient travels back.
    wgrad_hides_combine = needs.w13 or needs.up
    grouping = compute.tiled_part(exchange.grouping) if isinstance(compute, WithLoans) else exchange.grouping
    tiles = _backward_tiles(chunk, form, exchange, grouping, experts, saved.table, wgrad_hides_combine)
    if chunk.compacts and form.keeps_rows:
        saved = saved._replace(rows=chunk.expand(exchange, saved.rows))
    steps = compute.backward(form.ops, experts, saved, exchange.weights, needs)

    # The early waves run one by one, and hide the dispatch of the others.
    early_waves = len(tiles.early)
    grad_rows = None
    for wave, wave_tiles in enumerate(tiles.early):
        steps.through_activation(wave_tiles, exchange.arrivals[wave].wait())
        if needs.x:
            grad_rows = steps.input_gradient(wave_tiles, grad_rows)
            next_gemms_spare_sms = wave + 1 < early_waves or not wgrad_hides_combine
            if next_gemms_spare_sms:
                exchange.send_ahead(grad_rows, wave + 1)

    # The late waves run together.
    for arrival in exchange.arrivals[early_waves:]:
        grad_outputs = arrival.wait()
    steps.through_activation(tiles.late, grad_outputs)
    grad_arrived_weights = steps.down_gradients(tiles.down_wgrad, grad_outputs)
    if needs.x:
        grad_rows = steps.input_gradient(tiles.late_input, grad_rows)

    returned = exchange.combine_gradients(grad_rows, grad_arrived_weights, chunk.combine_reduced)
    del grad_rows  # The last step allocates the largest gradient, and can reuse this memory.
    return _ChunkGradients(*returned, steps.up_gradients(tiles.up_wgrad, grad_outputs))


class _BackwardTiles(NamedTuple):
    early: list[TilePlan]  # There is one plan for each early wave.
    late: TilePlan  # These two cover all the other waves.
    late_input: TilePlan
    down_wgrad: TilePlan  # These two cover all waves.
    up_wgrad: TilePlan


def _backward_tiles(
    chunk: Chunk,
    form: Form,
    exchange: Exchange,
    grouping: Grouping,
    experts: ExpertWeights,
    table: Tensor | None,
    wgrad_hides_combine: bool,
) -> _BackwardTiles:
    """A GEMM leaves SMs to the transfers only if rows travel while it runs."""
    plan_tiles = functools.partial(form.ops.plan_tiles, grouping, form.dtype)
    bounds = exchange.bounds
    signals = exchange.signals
    if signals is not None:
        signals.rows_are_arriving = form.compute.waits_per_tile and bounds is None
        signals.wants_progress = not wgrad_hides_combine
    if signals is not None and bounds is None:
        beside = plan_tiles(spare_sms=exchange.spare_sms, table=table)._replace(signals=signals)
        between = beside._replace(spare_sms=0) if wgrad_hides_combine else beside
        return _BackwardTiles([], beside, between, between, beside)
    if bounds is None:
        whole = plan_tiles(table=table)
        return _BackwardTiles([], whole, whole, whole, whole)
    early_waves = chunk.waves - 1
    if wgrad_hides_combine:
        early_waves = min(early_waves, _waves_that_hide_dispatch(chunk, form, exchange, experts))
    spare_sms = exchange.spare_sms
    late_spare_sms = 0 if wgrad_hides_combine else spare_sms
    early = [plan_tiles(bounds[wave : wave + 2], spare_sms)._replace(signals=signals) for wave in range(early_waves)]
    late = plan_tiles(bounds[early_waves:], late_spare_sms)._replace(signals=signals)
    if not early:
        return _BackwardTiles([], late, late, late, late)
    return _BackwardTiles(early, late, late, plan_tiles(bounds, late_spare_sms), plan_tiles(bounds, spare_sms))


def _waves_that_hide_dispatch(chunk: Chunk, form: Form, exchange: Exchange, experts: ExpertWeights) -> int:
    """All ranks must find the same count, so it goes by the sizes of one token."""
    if exchange.early_waves is not None:
        return exchange.early_waves
    _, hidden, intermediate = experts.w2.shape
    sizes = wave_count.Sizes(1, exchange.grouping.top_k, hidden, intermediate, form.dtype.itemsize, fp8=False)
    transport = chunk.transport
    slots = transport.slots
    link_rate = wave_count.rate_of_link(transport.handshake.speed.bytes_per_second, transport.crosses_network)
    return wave_count.early_count(sizes, slots.world_size, slots.sections, chunk.waves, link_rate)


def _added(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    """The sum is in fp32, so that more chunks do not mean more roundings."""
    if total is None or term is None:
        return None
    return total.to(accumulator_dtype(total.dtype)).add_(term)


def _concatenated(parts: Sequence[Pending[Tensor]]) -> Pending[Tensor]:
    if len(parts) == 1:
        return parts[0]
    return Pending(lambda: torch.cat([part.wait() for part in parts]))
