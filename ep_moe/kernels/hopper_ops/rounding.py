"""A consumer's rounding of its results to fp8, from registers or from boxes in shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ep_moe.kernels.hopper_ops.boxes import BOX, span, store_values
from ep_moe.kernels.hopper_ops.consumer import accumulator_layout
from ep_moe.kernels.hopper_ops.ring import Ring
from ep_moe.kernels.triton_ops import fp8
from ep_moe.kernels.triton_ops.blocks import side_by_side
from ep_moe.kernels.triton_ops.fp8 import BLOCK

# In both, a thread stores 16 bytes at once.
_ROWS = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0]))
_COLUMNS = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [0, 4], [0, 8], [8, 0]],
        [[0, 16], [0, 32], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0]],
        [],
        [64, 64],
    )
)


class Block(NamedTuple):
    """128 by 128 values, in four of a ring's `boxes`."""

    boxes: gl.shared_memory_descriptor
    first: gl.tensor
    down: gl.tensor  # from a box's index to that of the one below
    across: gl.tensor  # and to that of the one on its right
    column: gl.tensor  # where it starts in its matrix


@gluon.jit
def store_block(ring: Ring, target: gl.tensor, at: gl.tuple, exact: gl.tensor) -> gl.tensor:
    """Round `exact [64, 128]` into one box of `target`. Returns the rows' scales."""
    values, scales = _split_scales(exact)
    tma.store_wait(0)  # both outgoing boxes may still be in flight
    store_values(target, at, span(ring.outgoing, 2 * ring.HALF + 1, BOX, BLOCK, IN_FP8=True), values.to(gl.float8e4nv))
    return scales


@gluon.jit
def round_rows(
    block: Block, HALF: gl.constexpr, target: gl.tensor, STRIDE: gl.constexpr, count: gl.tensor, WIDTH: gl.constexpr
) -> None:
    """Round the upper or lower `HALF` of `block` into `count` `Fp8Rows`."""
    left, right = _box(block, HALF, 0).load(_ROWS), _box(block, HALF, 1).load(_ROWS)
    values, scales = _split_scales(gl.convert_layout(side_by_side(left, right), _ROWS, True).to(gl.float32))
    row, lane = gl.arange(0, BOX, gl.SliceLayout(1, _ROWS)), gl.arange(0, BLOCK, gl.SliceLayout(0, _ROWS))
    rows, column = target + row * STRIDE, (block.column + lane)[None, :]
    fp8.store_values(rows[:, None] + column, values, (row < count)[:, None] & (column < WIDTH))
    gl.store(fp8.scale_pointers(rows, block.column, WIDTH), scales, row < count)


@gluon.jit
def round_columns(
    block: Block, codes: gl.tensor, scales: gl.tensor, index: gl.tensor, blocks: gl.tensor, WIDTH: gl.constexpr
) -> None:
    """Round `block` into the `index`-th of the `blocks` of `Fp8Columns`. Two passes keep the code and registers few."""
    peaks = _load_transposed(block, 0)
    for i in range(1, 4):
        peaks = _larger(peaks, _load_transposed(block, i))
    scale = fp8.scale_for(gl.max(gl.abs(peaks.to(gl.float32))))
    gl.store(scales + block.column // BLOCK * blocks + index, scale)
    codes += index.to(gl.int64) * WIDTH * BLOCK
    row, inverse = gl.arange(0, BOX, gl.SliceLayout(0, _COLUMNS))[None, :], gl.div_rn(1.0, scale)
    for i in range(4):
        in_order = _load_transposed(block, i).reshape(BOX, 8, 4, 2).permute(0, 2, 1, 3).reshape(BOX, BOX)
        values = gl.convert_layout(in_order, _COLUMNS, True).to(gl.float32) * inverse
        column = block.column + i // 2 * BOX + gl.arange(0, BOX, gl.SliceLayout(1, _COLUMNS))[:, None]
        fp8.store_values(codes + (column * BLOCK + i % 2 * BOX + row), values, column < WIDTH)


@gluon.jit
def _box(block: Block, down: gl.tensor, across: gl.tensor) -> gl.shared_memory_descriptor:
    return block.boxes.index((block.first + down * block.down + across * block.across) & (block.boxes.shape[0] - 1))


@gluon.jit
def _load_transposed(block: Block, i: gl.tensor) -> gl.tensor:
    return _box(block, i % 2, i // 2).permute((1, 0)).load(accumulator_layout(BOX))


@gluon.jit
def _larger(one: gl.tensor, other: gl.tensor) -> gl.tensor:
    """The larger in size, with any sign. Two values an instruction."""
    CODE: gl.constexpr = f"max.xorsign.abs.{'bf16' if one.dtype == gl.bfloat16 else 'f16'}x2 $0, $1, $2;"
    return gl.inline_asm_elementwise(CODE, "=r,r,r", [one, other], one.dtype, True, 2)


@gluon.jit
def _split_scales(exact: gl.tensor) -> gl.tuple:
    """`fp8.split_scale`, with the scales in one dimension. In two, Triton 3.6 stores each of them many times."""
    scales = fp8.scale_for(gl.max(gl.abs(exact), 1))
    return exact * gl.div_rn(1.0, scales)[:, None], scales
