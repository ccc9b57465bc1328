"""What crosses the wire: the records of the transports with fixed shapes, and rows in fp8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels import torch_ops
from ep_moe.kernels.triton_ops import runtime
from ep_moe.kernels.triton_ops.rows import is_busy, my_piece
from ep_moe.kernels.triton_ops.runtime import cdiv, follow_previous_kernel, launch, power_of_two
from ep_moe.kernels.types import FP8_BLOCK, FP8_MAX, FP8_MIN_PEAK, as_integers, fp8_row_layout

_BLOCK, _MAX, _MIN_PEAK = tl.constexpr(FP8_BLOCK), tl.constexpr(FP8_MAX), tl.constexpr(FP8_MIN_PEAK)
_PIECE = tl.constexpr(2048)


def address_slots(
    ids: Tensor, weights: Tensor, homes: Tensor, ranks: int, share: int, tally: Tensor
) -> tuple[Tensor, Tensor]:
    records = as_integers(weights).new_empty(ranks, 2, share, ids.shape[1])
    return _address(ids, weights, homes, ranks, share, tally, records, False), records


def address_to_peers(ids: Tensor, weights: Tensor, homes: Tensor, share: int, tally: Tensor, inboxes: Tensor) -> Tensor:
    """`address_slots`, with each rank's records written to its memory. Returns the positions.

    There they form `[2, ranks, share, K]`, and `inboxes [ranks]` has the address of this rank's first block.
    """
    return _address(ids, weights, homes, len(inboxes), share, tally, inboxes, True)


def _address(
    ids: Tensor, weights: Tensor, homes: Tensor, ranks: int, share: int, tally: Tensor, records: Tensor, remote: bool
) -> Tensor:
    tokens, top_k = ids.shape
    positions, block_t = homes.new_empty(tokens, top_k), max(256 // power_of_two(top_k), 1)
    launch(
        _address_slots, ids.device, (cdiv(share, block_t),), ids.contiguous(), as_integers(weights.contiguous()), homes,
        positions, records, remote, tally, tokens, homes.shape[1], ranks, share, top_k, block_t, power_of_two(top_k),
    )  # fmt: skip
    return positions


def quantize_rows(x: Tensor) -> Tensor:
    if not runtime.has_fp8(x.device):
        return torch_ops.quantize_rows(x)
    (tokens, width), layout = x.shape, fp8_row_layout(x.shape[1])
    out = x.new_empty(tokens, layout.row_bytes, dtype=torch.uint8)
    launch(_quantize_rows, x.device, (tokens * cdiv(width, _PIECE.value),), x.contiguous(), out, width, *layout)
    return out


def dequantize_rows(packed: Tensor, positions: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    if not runtime.has_fp8(packed.device):
        return torch_ops.dequantize_rows(packed, positions, width, dtype)
    (rows, top_k), layout = positions.shape, fp8_row_layout(width)
    out, grid = packed.new_empty(rows, width, dtype=dtype), (rows * cdiv(width, _PIECE.value),)
    launch(_dequantize_rows, packed.device, grid, packed, positions, out, top_k, width, *layout)
    return out


@triton.jit(do_not_specialize=["tokens"])
def _address_slots(
    ids: tl.tensor,
    weight_bits: tl.tensor,
    homes: tl.tensor,
    positions: tl.tensor,
    records: tl.tensor,
    REMOTE: tl.constexpr,
    tally: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
    SHARE: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    follow_previous_kernel()
    token, k = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_K)[None, :]
    slot, real = token * TOP_K + k, (token < tokens) & (k < TOP_K)
    expert, bits = tl.load(ids + slot, real, -1), tl.load(weight_bits + slot, real, 0)
    assigned = (expert >= 0) & (expert < EXPERTS)
    rank, local = tl.load(homes + expert, assigned, -1), tl.load(homes + EXPERTS + expert, assigned, -1)
    repeats = (rank[:, :, None] == rank[:, None, :]) & (k[:, None, :] < k[:, :, None])
    first = assigned & (tl.sum(repeats.to(tl.int32), 2) == 0)
    tl.store(positions + slot, tl.where(first, rank * SHARE + token, -1), real)
    elsewhere, in_share = tl.where(assigned | (expert == -1), -1, -2), (token < SHARE) & (k < TOP_K)
    for peer in tl.range(RANKS, loop_unroll_factor=8):
        record = tl.load(records + peer).to(weight_bits.dtype) if REMOTE else records + 2 * peer * SHARE * TOP_K
        tl.store(record + slot, bits, in_share)
        record += (RANKS if REMOTE else 1) * SHARE * TOP_K
        tl.store(record + slot, tl.where(rank == peer, local, elsewhere), in_share)
    if REMOTE and tl.program_id(0) == 0:
        tl.atomic_add(tally + 2, (RANKS - 1) * 2 * SHARE * TOP_K * bits.dtype.primitive_bitwidth // 8, sem="relaxed")
    tl.atomic_add(tally, tl.sum(assigned.to(tl.int64)), sem="relaxed")
    tl.atomic_add(tally + 1, tl.sum(first.to(tl.int64)), sem="relaxed")


@triton.jit
def _my_blocks(packed: tl.tensor, WIDTH: tl.constexpr, SCALES_AT: tl.constexpr, ROW_BYTES: tl.constexpr) -> tl.tuple:
    """This program's row, its columns block by block, each block's number, and where values and scales are packed."""
    PIECES: tl.constexpr = (WIDTH + _PIECE - 1) // _PIECE
    row = my_piece(WIDTH, _PIECE)[0]
    block = tl.program_id(0) % PIECES * (_PIECE // _BLOCK) + tl.arange(0, _PIECE // _BLOCK)[:, None]
    column = block * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    values = (packed + row * ROW_BYTES).to(tl.pointer_type(tl.float8e4nv))
    scales = (packed + row * ROW_BYTES + SCALES_AT).to(tl.pointer_type(tl.float32))
    return row, column, block, values + column, scales + block


@triton.jit
def _quantize_rows(
    x: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    SCALES_AT: tl.constexpr,
    ROW_BYTES: tl.constexpr,
) -> None:
    follow_previous_kernel()
    row, column, block, values, scales = _my_blocks(out, WIDTH, SCALES_AT, ROW_BYTES)
    exact = tl.load(x + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(exact), 1, keep_dims=True), _MIN_PEAK) * (1 / _MAX)
    tl.store(values, tl.div_rn(exact, scale).to(tl.float8e4nv), column < WIDTH)
    tl.store(scales, scale, block < BLOCKS)


@triton.jit
def _dequantize_rows(
    packed: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    SCALES_AT: tl.constexpr,
    ROW_BYTES: tl.constexpr,
) -> None:
    follow_previous_kernel()
    row, column, block, values, scales = _my_blocks(packed, WIDTH, SCALES_AT, ROW_BYTES)
    if is_busy(positions, row, TOP_K):
        exact = tl.load(values, column < WIDTH).to(tl.float32) * tl.load(scales, block < BLOCKS)
        tl.store(out + row * WIDTH + column, exact, column < WIDTH)
