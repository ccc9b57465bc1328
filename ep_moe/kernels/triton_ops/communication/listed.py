"""Summing and sending just the rows of a list, whose length only the device knows."""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.integers import cdiv, power_of_two
from ep_moe.kernels.triton_ops.blocks import row_pointers
from ep_moe.kernels.triton_ops.permute.rows import sum_piece
from ep_moe.kernels.triton_ops.runtime import await_previous_kernel, await_stores, follow_previous_kernel, launch
from ep_moe.kernels.types import Inbox, Listed, UnreducedRows

_MOST_SUM_PROGRAMS = 8192  # These fill the GPU several times over, whatever the list's length.
_RUN_BYTES = 512  # A warp moves a run of this many bytes with one instruction.
# A warp has this many runs in flight. Their registers also keep two programs from sharing an SM, and so its rate.
_RUNS_PER_WARP = 8


def sum_listed(terms: UnreducedRows, listed: Listed, places: Tensor) -> None:
    grouping, first, end = listed
    length, top_k = terms.positions.shape
    width = terms.rows.shape[1]
    block = min(power_of_two(width), 4096 // terms.rows.itemsize)
    grid = (min(length * cdiv(width, block), _MOST_SUM_PROGRAMS),)
    launch(
        _sum_listed,
        places.device,
        grid,
        terms.rows,
        terms.positions,
        terms.weights,
        grouping.assignments,
        grouping.offsets,
        first,
        end,
        places,
        grouping.top_k,
        top_k,
        width,
        block,
    )


def send_listed(
    x: Tensor,
    listed: Listed,
    inbox: Inbox,
    sent: Tensor | None,
    sms: int,
    positions: Tensor | None = None,
    sources: Tensor | None = None,
    scales: Tensor | None = None,
) -> None:
    grouping, first, end = listed
    width = x.shape[1]
    block = _RUN_BYTES // x.itemsize
    # The runs of a piece share its look-ups. With a look-up for each run, a program would be bound by issuing those.
    runs = _RUNS_PER_WARP
    while runs > 1 and -width % (runs * block) > width // 4:
        runs //= 2
    launch(
        _send_listed,
        x.device,
        (sms,),
        x,
        positions,
        sources,
        scales,
        grouping.assignments,
        grouping.offsets,
        first,
        end,
        inbox.addresses,
        sent,
        inbox.share,
        inbox.rank,
        len(inbox.peers),
        grouping.top_k,
        width,
        block,
        runs,
        32 * min(_RUNS_PER_WARP // runs, 4),
        num_warps=32,
    )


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
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    RUNS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Each program has one stretch of the list, so a list that is sorted by rank keeps the links to all ranks busy.

    The stretches start at about the peer after this rank, and wrap around, so the ranks do not crowd the same peers.
    """
    PIECES: tl.constexpr = (WIDTH + RUNS * BLOCK - 1) // (RUNS * BLOCK)
    ROW_BYTES: tl.constexpr = WIDTH * x.dtype.element_ty.primitive_bitwidth // 8
    await_previous_kernel()  # the next transfer would find no SM of its own
    start, length = tl.load(offsets + first), tl.load(offsets + end) - tl.load(offsets + first)
    if sent is not None and tl.program_id(0) == 0:
        tl.atomic_add(sent, length.to(tl.int64) * ROW_BYTES, sem="relaxed")
    stretch = tl.cdiv(length, tl.num_programs(0))
    order += start
    head = tl.program_id(0) * stretch
    if RANKS > 2:
        head += length // (RANKS - 1) * RANK
    pieces = tl.minimum(stretch, length - tl.program_id(0) * stretch) * PIECES
    lane = tl.arange(0, AT_ONCE)
    upcoming, source = _look_up(order, length, sources, head + lane // PIECES, lane < pieces, TOP_K)
    for done in range(0, pieces, AT_ONCE):
        assignment, real, first_column = upcoming, done + lane < pieces, (done + lane) % PIECES * RUNS * BLOCK
        column = first_column[:, None] + tl.arange(0, BLOCK)[None, :]
        runs = ()  # type: tl.tuple
        for run in tl.static_range(RUNS):
            present = real[:, None] & (column < WIDTH - run * BLOCK)
            runs += (tl.load(row_pointers(x, source, WIDTH) + column + run * BLOCK, present),)
        following = done + AT_ONCE + lane
        upcoming, source = _look_up(order, length, sources, head + following // PIECES, following < pieces, TOP_K)
        position = assignment // TOP_K if positions is None else tl.load(positions + assignment, real, 0)
        block = tl.load(addresses + position // SHARE).to(x.dtype)
        if ROW_BYTES % 16 == 0:  # the hint lets each thread store 16 bytes at a time
            block = tl.multiple_of(block, 16)
        scale = None if scales is None else tl.load(scales + assignment // TOP_K, real)[:, None]
        if sent is not None:  # stores that pile up before a slower link would stall the GEMMs' own traffic
            await_stores()
        for run in tl.static_range(RUNS):
            target = row_pointers(block[:, None], position % SHARE, WIDTH) + column + run * BLOCK
            values = runs[run] if scale is None else runs[run] * scale
            tl.store(target, values, real[:, None] & (column < WIDTH - run * BLOCK))


@triton.jit
def _look_up(
    order: tl.tensor, length: tl.tensor, sources: tl.tensor, index: tl.tensor, real: tl.tensor, TOP_K: tl.constexpr
) -> tl.tuple:
    """A round ahead of its use, so that loading the rows never waits for it."""
    assignment = tl.load(order + tl.where(index < length, index, index - length), real, 0)
    return assignment, assignment // TOP_K if sources is None else tl.load(sources + assignment // TOP_K, real, 0)
