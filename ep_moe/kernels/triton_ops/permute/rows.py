"""Copying each row to several positions, and its adjoint. The target is a tensor, or rows in the peers' memory.

A switch gives each GPU one way in, so the ranks must not all write to the same peer at once. Where rows lie in the
order of their peers, each rank starts with the peer after itself.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.integers import cdiv, power_of_two
from ep_moe.kernels.triton_ops.blocks import within
from ep_moe.kernels.triton_ops.runtime import follow_previous_kernel, launch, prefetch
from ep_moe.kernels.types import BYTE_COUNTERS, Inbox

_BYTE_COUNTERS = tl.constexpr(BYTE_COUNTERS)
_NO_PEERS = None, None, None  # A kernel's `sent`, `SHARE` and `RANK` are these when it writes to a tensor.


def spread_rows(x: Tensor, positions: Tensor, length: int) -> Tensor:
    out = x.new_empty(length, x.shape[1])
    if length:
        _launch(_spread_rows, x, positions, out, *_NO_PEERS)
    return out


def sum_rows(
    rows: Tensor, positions: Tensor, weights: Tensor | None = None, skip_idle: bool = False, out: Tensor | None = None
) -> Tensor:
    if out is None:
        out = rows.new_empty(positions.shape[0], rows.shape[1])
    if weights is not None:
        weights = weights.contiguous()
    _launch(_sum_rows, rows, positions, weights, skip_idle, out, *_NO_PEERS)
    return out


def copy_busy_rows(rows: Tensor, positions: Tensor) -> Tensor:
    out = rows.new_empty(*rows.shape)
    _launch(_copy_busy_rows, rows, positions, out)
    return out


def spread_to_peers(x: Tensor, positions: Tensor, inbox: Inbox, sent: Tensor) -> None:
    _launch(_spread_rows, x, positions, inbox.addresses, sent, inbox.share, inbox.rank)


def sum_to_peers(rows: Tensor, positions: Tensor, weights: Tensor | None, inbox: Inbox, sent: Tensor) -> None:
    if weights is not None:
        weights = weights.contiguous()
    _launch(_sum_rows, rows, positions, weights, True, inbox.addresses, sent, inbox.share, inbox.rank)


def _launch(kernel: triton.JITFunction, source: Tensor, positions: Tensor, *args: object) -> None:
    tokens, top_k = positions.shape
    width = source.shape[1]
    block, pieces = _cut_row(width, source.itemsize, tokens > 2048)
    launch(kernel, source.device, (tokens * pieces,), source.contiguous(), positions, *args, top_k, width, block)


@functools.lru_cache(maxsize=1024)
def _cut_row(width: int, itemsize: int, many_rows: bool) -> tuple[int, int]:
    """The columns in a program's piece of a row, and the pieces per row. Few rows must still fill the GPU."""
    piece_bytes = 4096 if many_rows else 2048
    block = min(power_of_two(width), piece_bytes // itemsize)
    return block, cdiv(width, block)


@triton.jit
def _my_piece(WIDTH: tl.constexpr, BLOCK: tl.constexpr, FIRST_ROW: tl.constexpr = 0) -> tl.tuple:
    """This program's row and columns. The programs start at `FIRST_ROW`, and wrap around."""
    PIECES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = tl.program_id(0) // PIECES
    if FIRST_ROW > 0:
        row = (row + FIRST_ROW) % (tl.num_programs(0) // PIECES)
    return row.to(tl.int64), tl.program_id(0) % PIECES * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _is_busy(positions: tl.tensor, row: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    last = -1
    for k in tl.static_range(TOP_K):
        last = tl.maximum(last, tl.load(positions + row * TOP_K + k))
    return last >= 0


@triton.jit
def _store_piece(
    out: tl.tensor,
    sent: tl.tensor,
    SHARE: tl.constexpr,
    RANK: tl.constexpr,
    row: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """`out` is a tensor, with `_NO_PEERS` after it; or it has the addresses of an `Inbox`."""
    if SHARE is None:
        tl.store(out + row * WIDTH + column, values, column < WIDTH)
    else:
        peer = row.to(tl.int32) // SHARE
        ROW_BYTES: tl.constexpr = WIDTH * values.dtype.primitive_bitwidth // 8
        block = tl.load(out + peer).to(tl.pointer_type(values.dtype))
        if ROW_BYTES % 16 == 0:  # the hint lets each thread store 16 bytes at a time
            block = tl.multiple_of(block, 16)
        tl.store(block + (row - peer * SHARE) * WIDTH + column, values, column < WIDTH)
        PIECES: tl.constexpr = (WIDTH + column.shape[0] - 1) // column.shape[0]
        if (peer != RANK) & (tl.program_id(0) % PIECES == 0):
            counter = sent + tl.program_id(0) // PIECES % _BYTE_COUNTERS
            tl.atomic_add(counter, ROW_BYTES, sem="relaxed")


@triton.jit
def _spread_rows(
    x: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    sent: tl.tensor,
    SHARE: tl.constexpr,
    RANK: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    follow_previous_kernel()
    token, column = _my_piece(WIDTH, BLOCK, 0 if SHARE is None else RANK + 1)  # there may be one row for each peer
    row = tl.load(x + token * WIDTH + column, column < WIDTH)
    targets = ()  # type: tl.tuple
    for k in tl.static_range(TOP_K):
        targets += (tl.load(positions + token * TOP_K + k).to(tl.int64),)
    for k in tl.static_range(TOP_K):
        if targets[k] >= 0:
            _store_piece(out, sent, SHARE, RANK, targets[k], column, row, WIDTH)


@triton.jit
def _sum_rows(
    rows: tl.tensor,
    positions: tl.tensor,
    weights: tl.tensor,
    SKIP_IDLE: tl.constexpr,
    out: tl.tensor,
    sent: tl.tensor,
    SHARE: tl.constexpr,
    RANK: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = _my_piece(WIDTH, BLOCK, 0 if SHARE is None else (RANK + 1) * SHARE)
    prefetch(positions + token * TOP_K)  # the GEMMs have evicted these from L2
    if weights is not None:
        prefetch(weights + token * TOP_K)
    follow_previous_kernel()
    if not SKIP_IDLE or _is_busy(positions, token, TOP_K):
        total = sum_piece(rows, positions, weights, token, column, TOP_K, WIDTH)
        _store_piece(out, sent, SHARE, RANK, token, column, total, WIDTH)


@triton.jit
def sum_piece(
    rows: tl.tensor,
    positions: tl.tensor,
    weights: tl.tensor,
    token: tl.tensor,
    column: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    DTYPE: tl.constexpr = rows.dtype.element_ty
    PRECISE: tl.constexpr = tl.float64 if DTYPE.is_fp64() else tl.float32
    total = tl.zeros(column.shape, PRECISE)
    for k in tl.static_range(TOP_K):
        position = tl.load(positions + token * TOP_K + k).to(tl.int64)
        present = within(column, WIDTH, position)
        # Each row is read once. Evicting it first keeps the last ones written in L2 until their turn comes.
        term = tl.load(rows + position * WIDTH + column, present, 0.0, eviction_policy="evict_first").to(PRECISE)
        if weights is not None:
            term *= tl.where(position >= 0, tl.load(weights + token * TOP_K + k).to(PRECISE), 0.0)
        total += term
    return total.to(DTYPE)


@triton.jit
def _copy_busy_rows(
    rows: tl.tensor, positions: tl.tensor, out: tl.tensor, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    follow_previous_kernel()
    row, column = _my_piece(WIDTH, BLOCK)
    if _is_busy(positions, row, TOP_K):
        tl.store(out + row * WIDTH + column, tl.load(rows + row * WIDTH + column, column < WIDTH), column < WIDTH)
