"""A consumer's rounding of its results to fp8, from registers or from boxes in shared memory."""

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
        [[0, 1], [0, 2], [0, 4], [0, 8], [8, 0]], [[0, 16], [0, 32], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [],
        [64, 64],
    )
)  # fmt: skip


@gluon.jit
def store_block(ring: Ring, target: gl.tensor, at: gl.tuple, exact: gl.tensor) -> gl.tensor:
    """Round `exact [64, 128]` into one box of `target`. Returns the rows' scales."""
    values, scales = _split_scales(exact)
    tma.store_wait(0)  # both outgoing boxes may still be in flight
    store_values(target, at, span(ring.outgoing, 2 * ring.HALF + 1, BOX, BLOCK, IN_FP8=True), values.to(gl.float8e4nv))
    return scales


@gluon.jit
def round_rows(
    boxes: gl.tuple, target: gl.tensor, STRIDE: gl.constexpr, count: gl.tensor, first: gl.tensor, WIDTH: gl.constexpr
) -> None:
    """Round two `boxes` side by side into the block at column `first` of `count` `Fp8Rows`."""
    exact = gl.convert_layout(side_by_side(boxes[0].load(_ROWS), boxes[1].load(_ROWS)), _ROWS, True).to(gl.float32)
    row, lane = gl.arange(0, BOX, gl.SliceLayout(1, _ROWS)), gl.arange(0, BLOCK, gl.SliceLayout(0, _ROWS))
    values, scales = _split_scales(exact)
    rows, column = target + row * STRIDE, (first + lane)[None, :]
    fp8.store_values(rows[:, None] + column, values, (row < count)[:, None] & (column < WIDTH))
    gl.store(fp8.scale_pointers(rows, first, WIDTH), scales, row < count)


@gluon.jit
def round_columns(boxes: gl.tuple, codes: gl.tensor, scales: gl.tensor, at: gl.tuple, WIDTH: gl.constexpr) -> None:
    """Round four `boxes`, two above two, into the block `at` (block, of how many, first column) of `Fp8Columns`."""
    block, blocks, first = at
    loaded = [box.permute((1, 0)).load(accumulator_layout(BOX)) for box in boxes]
    peaks = _larger(_larger(loaded[0], loaded[1]), _larger(loaded[2], loaded[3]))
    scale = fp8.scale_for(gl.max(gl.abs(peaks.to(gl.float32))))
    gl.store(scales + first // BLOCK * blocks + block, scale)
    codes += (block.to(gl.int64) * WIDTH + first) * BLOCK
    column = gl.arange(0, BOX, gl.SliceLayout(1, _COLUMNS))[:, None]
    row, inverse = gl.arange(0, BOX, gl.SliceLayout(0, _COLUMNS))[None, :], gl.div_rn(1.0, scale)
    for i in gl.static_range(4):
        in_order = loaded[i].reshape(BOX, 8, 4, 2).permute(0, 2, 1, 3).reshape(BOX, BOX)
        values, mine = gl.convert_layout(in_order, _COLUMNS, True).to(gl.float32) * inverse, column + i % 2 * BOX
        fp8.store_values(codes + (mine * BLOCK + i // 2 * BOX + row), values, first + mine < WIDTH)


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
