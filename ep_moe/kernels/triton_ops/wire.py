"""What crosses the wire: the records of the transports with fixed shapes, and rows in fp8."""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.formats import FP8_BLOCK
from ep_moe.kernels.triton_ops import fp8
from ep_moe.kernels.triton_ops.blocks import load_columns, padded_range, row_pointers, store_columns
from ep_moe.kernels.triton_ops.runtime import cdiv, follow_previous_kernel, launch, power_of_two, prefetch
from ep_moe.kernels.types import Fp8Rows, Inbox, as_integers

_ROWS = tl.constexpr(32)  # that one program rounds a block of


def address_tokens(
    ids: Tensor, weights: Tensor, homes: Tensor, ranks: int, share: int, tally: Tensor
) -> tuple[Tensor, Tensor]:
    records = as_integers(weights).new_empty(ranks, 2, share, ids.shape[1])
    return _address(ids, weights, homes, ranks, share, tally, records, None), records


def address_to_peers(ids: Tensor, weights: Tensor, homes: Tensor, inbox: Inbox, tally: Tensor) -> Tensor:
    return _address(ids, weights, homes, len(inbox.peers), inbox.share, tally, inbox.addresses, inbox.rank)


def _address(
    ids: Tensor, weights: Tensor, homes: Tensor, ranks: int, share: int, tally: Tensor, records: Tensor, me: int | None
) -> Tensor:
    """With `me`, which is this rank, `records` has the addresses of an `Inbox`."""
    tokens, top_k = ids.shape
    positions, block_t = homes.new_empty(tokens, top_k), max(128 // power_of_two(top_k), 1)
    launch(
        _address_tokens, ids.device, (cdiv(share, block_t),), ids.contiguous(), as_integers(weights.contiguous()),
        homes, positions, records, me, tally, tokens, homes.shape[1], ranks, share, top_k, block_t,
    )  # fmt: skip
    return positions


def quantize_rows(x: Tensor) -> Fp8Rows:
    tokens, width = x.shape
    out = Fp8Rows.empty(x, tokens, width, x.dtype)
    grid = (cdiv(tokens, _ROWS.value) * cdiv(width, FP8_BLOCK),)
    launch(_quantize_rows, x.device, grid, x.contiguous(), out.packed, tokens, width, out.packed.shape[1])
    return out


def dequantize_rows(rows: Fp8Rows, positions: Tensor, out: Tensor | None = None) -> Tensor:
    (packed, width, dtype, _), (tokens, top_k) = rows, positions.shape
    out = packed.new_empty(tokens, width, dtype=dtype) if out is None else out
    grid = (cdiv(tokens, _ROWS.value) * cdiv(width, FP8_BLOCK),)
    launch(_dequantize_rows, out.device, grid, packed, positions, out, tokens, width, packed.shape[1], top_k)
    return out


@triton.jit(do_not_specialize=["tokens"])
def _address_tokens(
    ids: tl.tensor,
    weight_bits: tl.tensor,
    homes: tl.tensor,
    positions: tl.tensor,
    records: tl.tensor,
    RANK: tl.constexpr,
    tally: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
    SHARE: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    REMOTE: tl.constexpr = RANK is not None
    prefetch(homes + tl.minimum(16 * tl.arange(0, 128), 2 * EXPERTS - 1))  # or the dependent loads would each miss L2
    if REMOTE:
        prefetch(records)
    follow_previous_kernel()
    token, k = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None], padded_range(TOP_K)[None, :]
    assignment, real = token * TOP_K + k, (token < tokens) & (k < TOP_K)
    expert, bits = tl.load(ids + assignment, real, -1), tl.load(weight_bits + assignment, real, 0)
    assigned = (expert >= 0) & (expert < EXPERTS)
    rank, local = tl.load(homes + expert, assigned, -1), tl.load(homes + EXPERTS + expert, assigned, -1)
    repeats = (rank[:, :, None] == rank[:, None, :]) & (k[:, None, :] < k[:, :, None])
    first = assigned & (tl.sum(repeats.to(tl.int32), 2) == 0)
    tl.store(positions + assignment, tl.where(first, rank * SHARE + token, -1), real)
    elsewhere, in_share = tl.where(assigned | (expert == -1), -1, -2), (token < SHARE) & (k < TOP_K)
    for turn in tl.range(RANKS, loop_unroll_factor=8):
        peer = (RANK + 1 + turn) % RANKS if REMOTE else turn  # the ranks must not all write to the same peer at once
        record = tl.load(records + peer).to(weight_bits.dtype) if REMOTE else records + 2 * peer * SHARE * TOP_K
        tl.store(record + assignment, bits, in_share)
        record += (RANKS if REMOTE else 1) * SHARE * TOP_K
        tl.store(record + assignment, tl.where(rank == peer, local, elsewhere), in_share)
    if REMOTE and tl.program_id(0) == 0:
        tl.atomic_add(tally + 2, (RANKS - 1) * 2 * SHARE * TOP_K * bits.dtype.primitive_bitwidth // 8, sem="relaxed")
    tl.atomic_add(tally, tl.sum(assigned.to(tl.int64)), sem="relaxed")
    tl.atomic_add(tally + 1, tl.sum(first.to(tl.int64)), sem="relaxed")


@triton.jit
def _my_block(WIDTH: tl.constexpr) -> tl.tuple:
    """This program's rows, and its first column."""
    BLOCKS: tl.constexpr = (WIDTH + fp8.BLOCK - 1) // fp8.BLOCK
    return tl.program_id(0) // BLOCKS * _ROWS + tl.arange(0, _ROWS), tl.program_id(0) % BLOCKS * fp8.BLOCK


@triton.jit(do_not_specialize=["tokens"])
def _quantize_rows(x: tl.tensor, out: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr, STRIDE: tl.constexpr) -> None:
    row, first = _my_block(WIDTH)
    if tokens <= _ROWS:  # a longer launch hides the wait by itself
        line = tl.arange(0, 4 * _ROWS)
        prefetch(x + tl.minimum(line // 4, tokens - 1) * WIDTH + tl.minimum(first + line % 4 * 32, WIDTH - 1))
    follow_previous_kernel()
    exact = load_columns(row_pointers(x, row, WIDTH), row < tokens, first, WIDTH, fp8.BLOCK).to(tl.float32)
    fp8.store_block(row_pointers(out, row, STRIDE), (row < tokens)[:, None], first, WIDTH, exact)


@triton.jit(do_not_specialize=["tokens"])
def _dequantize_rows(
    packed: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    follow_previous_kernel()
    row, first = _my_block(WIDTH)
    k = padded_range(TOP_K)[None, :]
    busy = tl.max(tl.load(row_pointers(positions, row, TOP_K) + k, (row < tokens)[:, None] & (k < TOP_K), -1), 1) >= 0
    values, scales = fp8.load_block(row_pointers(packed, row, STRIDE), busy[:, None], first, WIDTH)
    store_columns(row_pointers(out, row, WIDTH), busy, first, WIDTH, values.to(tl.float32) * scales)
