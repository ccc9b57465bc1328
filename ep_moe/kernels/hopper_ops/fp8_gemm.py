"""The mainloop of `ring` in block fp8, for all four GEMMs.

Tile       As in bf16, but 128 deep a stage, which is one block of scales: the producer copies two e4m3 values as one
           16-bit value.
Producer   Also copies each stage's scales, by `cp.async`.
Consumers  Wait for each stage's MMA, scale it, and add it to fp32 sums. That leaves no registers to keep a finished
           tile in, so they store it at once. While one consumer scales or stores, the other has the tensor cores.
           A low-rank term follows in stages of 16-bit values.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ep_moe.kernels.hopper_ops.boxes import BOX, span
from ep_moe.kernels.hopper_ops.compat import async_load
from ep_moe.kernels.hopper_ops.consumer import accumulator_layout, receive, release
from ep_moe.kernels.hopper_ops.ring import BLOCK_M, STAGES, Ring
from ep_moe.kernels.triton_ops.fp8 import BLOCK
from ep_moe.kernels.types import Fp8Rows, Rows

_ACCUMULATOR = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
_ROWS = gl.constexpr(gl.SliceLayout(1, _ACCUMULATOR.value))
ONE_A_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


def split_rows(rows: Rows) -> tuple[Tensor, Tensor | None]:
    """The rows as the producer copies them, and their scales if they are in fp8."""
    if not isinstance(rows, Fp8Rows):
        return rows.contiguous(), None
    return rows.packed.view(rows.dtype)[:, : rows.width // 2], rows.scales


@gluon.jit
def scales_of_rows(
    scales: gl.tensor,
    STRIDE: gl.constexpr,
    assignments: gl.tensor,
    TOP_K: gl.constexpr,
    start: gl.tensor,
    end: gl.tensor,
) -> gl.tensor:
    """For a tile's tokens, or its sorted rows if there are no `assignments`. Past the group's end the last repeats."""
    row = gl.minimum(start + gl.arange(0, BLOCK_M, ONE_A_THREAD), end - 1)
    return scales + (row if assignments is None else gl.load(assignments + row) // TOP_K).to(gl.int64) * (STRIDE // 2)


@gluon.jit
def scales_of_halves(
    scales: gl.tensor, expert: gl.tensor, n: gl.tensor, HEIGHT: gl.constexpr, steps: gl.tensor
) -> gl.tuple:
    """For an expert's 256 weight rows from `n` on. Past the last block, where the values are zero, it repeats."""
    BLOCKS: gl.constexpr = (HEIGHT + BLOCK - 1) // BLOCK
    return [scales + (expert * BLOCKS + gl.minimum(n // BLOCK + i, BLOCKS - 1)) * steps for i in (0, 1)]


@gluon.jit
def load_scales(ring: Ring, step: gl.tensor, of_rows: gl.tensor, of_halves: gl.tuple, index: gl.tensor) -> None:
    """Producer: add the scales at `index` to a stage that it has acquired, before that stage's other `cp.async`."""
    stage = step & (STAGES - 1)
    async_load(ring.left_scales.index(stage), of_rows + index)
    for i in gl.static_range(2):
        async_load(ring.right_scales.index(2 * stage + i), of_halves[i] + index + gl.arange(0, 1, ONE_A_THREAD))
    if not ring.GATHERS:
        end_scales(ring, step)


@gluon.jit
def end_scales(ring: Ring, step: gl.tensor) -> None:
    """Producer: a stage's barrier counts every thread, even if that stage has no scales and gathers no rows."""
    async_copy.mbarrier_arrive(ring.full.index(step & (STAGES - 1)), increment_count=False)


@gluon.jit
def multiply_fp8(ring: Ring, first_step: gl.tensor, steps: gl.tensor) -> gl.tuple:
    """Consumer: a tile's two halves, each `[64, 128]`.

    Two consumers fill the tensor cores only if little but the scaling comes between one's MMAs. So the loop branches,
    and loads the scales, while an MMA runs.
    """
    first = gl.zeros([BOX, BLOCK], gl.float32, _ACCUMULATOR)
    _receive(ring, first_step)
    second, started = first, _start_mma(ring, first_step, 0, first)
    for i in range(steps - 1):
        first, second, started = _step(ring, first_step + i, first, second, started, True)
    return _step(ring, first_step + steps - 1, first, second, started, False)[:2]


@gluon.jit
def add_low_rank(ring: Ring, first_step: gl.tensor, RANK: gl.constexpr, halves: gl.tuple) -> gl.tuple:
    """Consumer: the `halves` from `multiply_fp8`, plus the products of the next stages."""
    first, second = halves
    if RANK > 0:
        first = gl.convert_layout(first, accumulator_layout(BLOCK), True)
        second = gl.convert_layout(second, accumulator_layout(BLOCK), True)
        for i in gl.static_range((RANK + BOX - 1) // BOX):
            _receive(ring, first_step + i)
            first = _add_product(ring, first_step + i, 0, first)
            second = _add_product(ring, first_step + i, 1, second)
            first, second = warpgroup_mma_wait(0, [first, second])
            release(ring, first_step + i)
        first = gl.convert_layout(first, _ACCUMULATOR, True)
        second = gl.convert_layout(second, _ACCUMULATOR, True)
    return first, second


@gluon.jit
def _add_product(ring: Ring, step: gl.tensor, HALF: gl.constexpr, total: gl.tensor) -> gl.tensor:
    stage = step & (STAGES - 1)
    right = span(ring.right, 4 * stage + 2 * HALF, BLOCK, BOX)
    return warpgroup_mma(ring.left.index(2 * stage + ring.HALF), right.permute((1, 0)), total, is_async=True)


@gluon.jit
def _step(
    ring: Ring, step: gl.tensor, first: gl.tensor, second: gl.tensor, started: gl.tensor, CONTINUES: gl.constexpr
) -> gl.tuple:
    """Finish the stage whose first MMA has `started`, and start the next one's."""
    stage = step & (STAGES - 1)
    of_rows = ring.left_scales.index(stage).slice(ring.HALF * BOX, BOX).load(_ROWS)
    for_first, for_second = [of_rows * ring.right_scales.index(2 * stage + i).load(_ROWS) for i in (0, 1)]
    partial = warpgroup_mma_wait(0, [started])
    first = _computed_here(first + partial * for_first[:, None])
    started = _start_mma(ring, step, 1, partial)
    partial = warpgroup_mma_wait(0, [started])
    release(ring, step)
    second = _computed_here(second + partial * for_second[:, None])
    if CONTINUES:
        _receive(ring, step + 1)
        started = _start_mma(ring, step + 1, 0, partial)
    return first, second, started


@gluon.jit
def _computed_here(sums: gl.tensor) -> gl.tensor:
    """An opaque copy. Without it the compiler moves the additions towards their next use, and the loop spills."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], gl.float32, False, 1)


@gluon.jit
def _receive(ring: Ring, step: gl.tensor) -> None:
    receive(ring, step)
    if ring.GATHERS:
        fence_async_shared()


@gluon.jit
def _start_mma(ring: Ring, step: gl.tensor, HALF: gl.constexpr, registers: gl.tensor) -> gl.tensor:
    stage = step & (STAGES - 1)
    left = span(ring.left, 2 * stage + ring.HALF, BOX, BLOCK, IN_FP8=True)
    right = span(ring.right, 4 * stage + 2 * HALF, BLOCK, BLOCK, IN_FP8=True)
    return warpgroup_mma(left, right.permute((1, 0)), registers, use_acc=False, is_async=True)
