"""The mainloop of `ring` in block fp8, for every GEMM but the weights' gradient.

Tile       As in bf16, but 128 deep a stage, which is one block of scales: the producer copies two e4m3 values as one
           16-bit value.
Consumers  Wait for each stage's MMA, scale it, and add it to fp32 sums. That leaves no registers to keep a finished
           tile in, so they store it at once. While one consumer scales or stores, the other has the tensor cores.
"""

from collections.abc import Sequence

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from ep_moe.formats import Fp8Weight
from ep_moe.kernels.hopper_ops.boxes import BOX, span, store_values
from ep_moe.kernels.hopper_ops.consumer import receive, release
from ep_moe.kernels.hopper_ops.ring import Ring
from ep_moe.kernels.triton_ops import fp8
from ep_moe.kernels.triton_ops.blocks import side_by_side
from ep_moe.kernels.triton_ops.fp8 import BLOCK, split_scale
from ep_moe.kernels.types import Fp8Rows, Rows, Weight

_ACCUMULATOR = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))


def split_rows(rows: Rows) -> tuple[Tensor, Tensor | None]:
    """The rows as the producer copies them, and their scales if they are in fp8."""
    if not isinstance(rows, Fp8Rows):
        return rows.contiguous(), None
    return rows.packed.view(rows.dtype)[:, : rows.width // 2], rows.scales


def split_weights(rows: Rows, parts: Sequence[Weight]) -> tuple[Sequence[Weight], Sequence[Tensor | None]]:
    """The same for the weights that multiply `rows`. If their width does not suit TMA, they stay packed."""
    if isinstance(rows, Fp8Rows) and rows.width % 16 == 0:
        aligned = [part for part in parts if isinstance(part, Fp8Weight) and part.data.data_ptr() % 16 == 0]
        if len(aligned) == len(parts):
            return [part.data.view(rows.dtype) for part in aligned], [part.scale for part in aligned]
    return parts, (None,)


@gluon.jit
def my_rows(first: gl.tensor, end: gl.tensor) -> gl.tensor:
    """The rows of a consumer's accumulator. Past the group's end, where the values are zero, the last repeats."""
    return gl.minimum(first + gl.arange(0, BOX, gl.SliceLayout(1, _ACCUMULATOR)), end - 1)


@gluon.jit
def scales_of_halves(
    scales: gl.tensor, expert: gl.tensor, n: gl.tensor, HEIGHT: gl.constexpr, STEPS: gl.constexpr
) -> gl.tuple:
    """For an expert's 256 weight rows from `n` on. Past the last block, where the values are zero, it repeats."""
    BLOCKS: gl.constexpr = (HEIGHT + BLOCK - 1) // BLOCK
    return [scales + (expert * BLOCKS + gl.minimum(n // BLOCK + i, BLOCKS - 1)) * STEPS for i in (0, 1)]


@gluon.jit
def multiply_fp8(
    ring: Ring, first_step: gl.tensor, STEPS: gl.constexpr, row_scales: gl.tensor, weight_scales: gl.tuple
) -> gl.tuple:
    """Consumer: a tile's two halves, each `[64, 128]`. The rows' and each half's scales point to one for each step."""
    first_scales, second_scales = weight_scales
    partial = gl.zeros([BOX, BLOCK], gl.float32, _ACCUMULATOR)
    first, second = partial, partial
    of_rows, of_first, of_second = gl.load(row_scales), gl.load(first_scales), gl.load(second_scales)
    for i in range(STEPS):
        stage = receive(ring, first_step + i)
        if ring.GATHERS:
            fence_async_shared()
        for_first, for_second = of_rows * of_first.to(gl.float32), of_rows * of_second.to(gl.float32)
        ahead = gl.minimum(i + 1, STEPS - 1)  # loaded after the fence, which would wait for them
        of_rows = gl.load(row_scales + ahead)
        of_first, of_second = gl.load(first_scales + ahead), gl.load(second_scales + ahead)
        left = span(ring.left, 2 * stage + ring.HALF, BOX, BLOCK, IN_FP8=True)
        partial = _mma(left, span(ring.right, 4 * stage, BLOCK, BLOCK, IN_FP8=True), partial)
        first += partial * for_first[:, None]
        partial = _mma(left, span(ring.right, 4 * stage + 2, BLOCK, BLOCK, IN_FP8=True), partial)
        release(ring, first_step + i)
        second += partial * for_second[:, None]
    # Opaque copies. Without them the epilogue's needs reach into the loop, which then spills and serialises its MMAs.
    return [gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [x], gl.float32, False, 1) for x in (first, second)]


@gluon.jit
def _mma(left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor, registers: gl.tensor) -> gl.tensor:
    started = warpgroup_mma(left, right.permute((1, 0)), registers, use_acc=False, is_async=True)
    return warpgroup_mma_wait(0, [started])


@gluon.jit
def store_block(ring: Ring, target: gl.tensor, at: gl.tuple, exact: gl.tensor) -> gl.tensor:
    """Consumer: round `exact [64, 128]` into one box of `target`. Returns the rows' scales, `[64, 1]`."""
    values, scale = split_scale(exact)
    tma.store_wait(0)  # both outgoing boxes may still be in flight
    store_values(target, at, span(ring.outgoing, 2 * ring.HALF + 1, BOX, BLOCK, IN_FP8=True), values.to(gl.float8e4nv))
    return scale


@gluon.jit
def round_boxes(
    left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor, target: gl.tensor, STRIDE: gl.constexpr,
    count: gl.tensor, first: gl.tensor, WIDTH: gl.constexpr,
) -> None:  # fmt: skip
    """Consumer: round two boxes side by side into the block at column `first` of `count` fp8 rows."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0])  # a thread stores 16 bytes at once
    exact = gl.convert_layout(side_by_side(left.load(LAYOUT), right.load(LAYOUT)), LAYOUT, True).to(gl.float32)
    row, lane = gl.arange(0, BOX, gl.SliceLayout(1, LAYOUT))[:, None], gl.arange(0, BLOCK, gl.SliceLayout(0, LAYOUT))
    fp8.store_block(target + row * STRIDE, row < count, first, WIDTH, exact, lane)
