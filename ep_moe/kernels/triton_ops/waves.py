"""Waves of experts: which rows each one needs and completes, and moving just those."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.triton_ops.blocks import padded_range, row_pointers
from ep_moe.kernels.triton_ops.rows import sum_piece
from ep_moe.kernels.triton_ops.runtime import await_previous_kernel, cdiv, follow_previous_kernel, launch, power_of_two
from ep_moe.kernels.types import SECTIONS, Grouping, Inbox, Listed, Returns, UnreducedRows

_SECTIONS = tl.constexpr(SECTIONS)
_PROGRAMS_OF_A_SUM = 8192  # enough to fill the GPU several times over, whatever the list's length
_RUN_BYTES = 512  # that a warp moves with one instruction
_RUNS_A_WARP = 8  # in flight. Their registers also keep two programs from sharing an SM, and its rate


def find_sections(ids: Tensor, homes: Tensor, size: int, counts: Tensor | None = None) -> Tensor:
    (tokens, top_k), stride = ids.shape, 0 if counts is None else counts.stride(0)
    out, block_t = homes.new_empty(2, tokens, top_k), max(128 // power_of_two(top_k), 1)
    launch(
        _find_sections, ids.device, (cdiv(tokens, block_t),), ids.contiguous(), homes, out, counts, tokens, stride,
        homes.shape[1], size, top_k, block_t,
    )  # fmt: skip
    return out


def find_waves(grouping: Grouping, bounds: Tensor) -> Tensor:
    (rows, top_k), out = grouping.positions.shape, bounds.new_empty(2, grouping.positions.shape[0], 1)
    args = grouping.positions, grouping.offsets, bounds, out, rows, bounds.shape[0] - 1, top_k, 128
    launch(_find_waves, out.device, (cdiv(rows, 128),), *args)
    return out


def reorder_rows(grouping: Grouping, weights: Tensor, places: Tensor) -> tuple[Grouping, Tensor]:
    assignments, positions = torch.empty_like(grouping.assignments), torch.full_like(grouping.positions, -1)
    out, length = torch.empty_like(weights), positions.numel()
    args = places, grouping.positions, weights, assignments, positions, out, length, grouping.top_k, 1024
    launch(_reorder_rows, out.device, (cdiv(length, 1024),), *args)
    return grouping._replace(slots=assignments, positions=positions), out


def plan_returns(grouping: Grouping, weights: Tensor, bounds: Tensor) -> Returns:
    (rows, top_k), (_, positions, offsets, _) = weights.shape, grouping
    out = Returns(bounds.new_empty(rows, 2), bounds.new_empty(rows), weights.new_empty(rows))
    args = positions, weights, offsets, bounds, *out, rows, bounds.shape[0] - 1, top_k, 128
    launch(_plan_returns, bounds.device, (cdiv(rows, 128),), *args)
    return out


def sum_listed(terms: UnreducedRows, listed: Listed, places: Tensor) -> None:
    (order, _, offsets, _), first, end = listed
    (length, top_k), width = terms.positions.shape, terms.rows.shape[1]
    block = min(power_of_two(width), 4096 // terms.rows.itemsize)
    grid = (min(length * cdiv(width, block), _PROGRAMS_OF_A_SUM),)
    sizes = listed.grouping.top_k, top_k, width, block
    launch(_sum_listed, order.device, grid, *terms, order, offsets, first, end, places, *sizes)


def send_listed(
    x: Tensor, listed: Listed, inbox: Inbox, sent: Tensor | None, sms: int, positions: Tensor | None = None,
    sources: Tensor | None = None, scales: Tensor | None = None,
) -> None:  # fmt: skip
    (grouping, first, end), width, block = listed, x.shape[1], _RUN_BYTES // x.itemsize
    runs = _RUNS_A_WARP  # of a piece, which share its look-ups: with one each, a program is bound by issuing those
    while runs > 1 and -width % (runs * block) > width // 4:
        runs //= 2
    launch(
        _send_listed, x.device, (sms,), x, positions, sources, scales, grouping.assignments, grouping.offsets, first,
        end, inbox.addresses, sent, inbox.share, grouping.top_k, width, block, runs, 32 * min(_RUNS_A_WARP // runs, 4),
        num_warps=32,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _find_sections(
    ids: tl.tensor,
    homes: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    follow_previous_kernel()
    token, k = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None], padded_range(TOP_K)[None, :]
    assignment, real = token * TOP_K + k, (token < tokens) & (k < TOP_K)
    expert = tl.load(ids + assignment, real, -1)
    assigned = (expert >= 0) & (expert < EXPERTS)
    rank, section = tl.load(homes + expert, assigned, -1), tl.load(homes + EXPERTS + expert, assigned, 0) // SIZE
    together = rank[:, :, None] == rank[:, None, :]
    is_row = assigned & (tl.sum((together & (k[:, None, :] < k[:, :, None])).to(tl.int32), 2) == 0)
    first = tl.min(tl.where(together, section[:, None, :], _SECTIONS), 2)
    last = tl.max(tl.where(together, section[:, None, :], 0), 2)
    tl.store(out + assignment, tl.where(is_row, rank * _SECTIONS + first, -1), real)
    tl.store(out + tokens * TOP_K + assignment, tl.where(is_row, rank * _SECTIONS + last, -1), real)
    if counts is not None:
        tl.atomic_add(counts + rank * STRIDE + first, 1, is_row, sem="relaxed")
        tl.atomic_add(counts + rank * STRIDE + _SECTIONS + last, 1, is_row, sem="relaxed")


@triton.jit(do_not_specialize=["rows", "waves"])
def _find_waves(
    positions: tl.tensor,
    offsets: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    waves: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    follow_previous_kernel()
    row, k = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), padded_range(TOP_K)[None, :]
    position = tl.load(positions + row[:, None] * TOP_K + k, (row < rows)[:, None] & (k < TOP_K), -1)
    last = tl.max(position, 1)
    first = tl.min(tl.where(position < 0, last[:, None], position), 1)
    tl.store(out + row, _wave_of(first, offsets, bounds, waves), row < rows)
    tl.store(out + rows + row, _wave_of(last, offsets, bounds, waves), row < rows)


@triton.jit
def _wave_of(position: tl.tensor, offsets: tl.tensor, bounds: tl.tensor, waves: tl.tensor) -> tl.tensor:
    wave = tl.arange(0, _SECTIONS)
    starts = tl.load(offsets + tl.load(bounds + wave, wave < waves, 0), wave < waves, 2**30)
    return tl.sum((position[:, None] >= starts[None, :]).to(tl.int32), 1) - 1


@triton.jit(do_not_specialize=["rows", "waves"])
def _plan_returns(
    positions: tl.tensor,
    weights: tl.tensor,
    offsets: tl.tensor,
    bounds: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    waves: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    follow_previous_kernel()
    row, k = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), padded_range(TOP_K)[None, :]
    position = tl.load(positions + row[:, None] * TOP_K + k, (row < rows)[:, None] & (k < TOP_K), -1)
    weight = tl.sum(tl.load(weights + row[:, None] * TOP_K + k, position >= 0, 0.0), 1)
    last, several = tl.max(position, 1), tl.sum((position >= 0).to(tl.int32), 1) > 1
    wave = _wave_of(last, offsets, bounds, waves)
    tl.store(keys + 2 * row, wave, row < rows)
    tl.store(keys + 2 * row + 1, tl.where(several, waves + wave, -1), row < rows)
    tl.store(sources + row, last, row < rows)
    tl.store(scales + row, tl.where(several, 1.0, weight), row < rows)


@triton.jit(do_not_specialize=["length"], do_not_specialize_on_alignment=["places"])
def _reorder_rows(
    places: tl.tensor,
    positions: tl.tensor,
    weights: tl.tensor,
    new_assignments: tl.tensor,
    new_positions: tl.tensor,
    new_weights: tl.tensor,
    length: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    follow_previous_kernel()
    old = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(positions + old, old < length, -1)
    new = tl.load(places + old // TOP_K, position >= 0, 0) * TOP_K + old % TOP_K
    tl.store(new_assignments + position, new, position >= 0)
    tl.store(new_positions + new, position, position >= 0)
    tl.store(new_weights + new, tl.load(weights + old, position >= 0), position >= 0)


@triton.jit(do_not_specialize=["first", "end"])
def _sum_listed(
    rows: tl.tensor,
    positions: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    places: tl.tensor,
    KEYS_A_ROW: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    follow_previous_kernel()
    start = tl.load(offsets + first)
    for piece in range(tl.program_id(0), (tl.load(offsets + end) - start) * PIECES, tl.num_programs(0)):
        row, column = (
            tl.load(order + start + piece // PIECES).to(tl.int64) // KEYS_A_ROW,
            piece % PIECES * BLOCK + tl.arange(0, BLOCK),
        )
        target = rows + tl.load(places + row).to(tl.int64) * WIDTH
        tl.store(target + column, sum_piece(rows, positions, weights, row, column, TOP_K, WIDTH), column < WIDTH)


@triton.jit(do_not_specialize=["first", "end"])
def _send_listed(
    x: tl.tensor,
    positions: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    addresses: tl.tensor,
    sent: tl.tensor,
    SHARE: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    RUNS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Each program has one stretch of the list, so a list that is sorted by rank keeps the links to all ranks busy."""
    PIECES: tl.constexpr = (WIDTH + RUNS * BLOCK - 1) // (RUNS * BLOCK)
    ROW_BYTES: tl.constexpr = WIDTH * x.dtype.element_ty.primitive_bitwidth // 8
    await_previous_kernel()  # the next transfer would find no SM of its own
    start, length = tl.load(offsets + first), tl.load(offsets + end) - tl.load(offsets + first)
    if sent is not None and tl.program_id(0) == 0:
        tl.atomic_add(sent, length.to(tl.int64) * ROW_BYTES, sem="relaxed")
    stretch = tl.cdiv(length, tl.num_programs(0))
    order += start + tl.program_id(0) * stretch
    pieces = tl.minimum(stretch, length - tl.program_id(0) * stretch) * PIECES
    lane = tl.arange(0, AT_ONCE)
    upcoming, source = _look_up(order, sources, lane // PIECES, lane < pieces, TOP_K)
    for done in range(0, pieces, AT_ONCE):
        assignment, real, first_column = upcoming, done + lane < pieces, (done + lane) % PIECES * RUNS * BLOCK
        column = first_column[:, None] + tl.arange(0, BLOCK)[None, :]
        runs = ()  # type: tl.tuple
        for run in tl.static_range(RUNS):
            present = real[:, None] & (column < WIDTH - run * BLOCK)
            runs += (tl.load(row_pointers(x, source, WIDTH) + column + run * BLOCK, present),)
        following = done + AT_ONCE + lane
        upcoming, source = _look_up(order, sources, following // PIECES, following < pieces, TOP_K)
        position = assignment // TOP_K if positions is None else tl.load(positions + assignment, real, 0)
        block = tl.load(addresses + position // SHARE).to(x.dtype)
        if ROW_BYTES % 16 == 0:  # the hint lets each thread store 16 bytes at a time
            block = tl.multiple_of(block, 16)
        scale = None if scales is None else tl.load(scales + assignment // TOP_K, real)[:, None]
        for run in tl.static_range(RUNS):
            target = row_pointers(block[:, None], position % SHARE, WIDTH) + column + run * BLOCK
            values = runs[run] if scale is None else runs[run] * scale
            tl.store(target, values, real[:, None] & (column < WIDTH - run * BLOCK))


@triton.jit
def _look_up(order: tl.tensor, sources: tl.tensor, index: tl.tensor, real: tl.tensor, TOP_K: tl.constexpr) -> tl.tuple:
    """A round ahead of its use, so that loading the rows never waits for it."""
    assignment = tl.load(order + index, real, 0)
    return assignment, assignment // TOP_K if sources is None else tl.load(sources + assignment // TOP_K, real, 0)
