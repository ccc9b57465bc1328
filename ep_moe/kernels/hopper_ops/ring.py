"""The warp-specialised mainloop that the Hopper GEMMs share.

Grid      Persistent: one program (CTA) on each SM, which takes every n-th tile from the tile scheduler's table.
Warps     Three warp groups. The producer (56 registers) loads. Two consumers (224 registers) each run `wgmma` on 64 of
          a tile's 128 rows.
Pipeline  A ring of 4 stages in shared memory, each 64 deep: 2 boxes of the left operand, and up to 4 of the right. A
          stage has a `full` and an `empty` mbarrier. Loads are by TMA, or by `cp.async` where rows are gathered.
Epilogue  A consumer rounds a finished tile to 16 bits and keeps it in registers. It stores it by TMA, two boxes at a
          time, while the tensor cores work on the next tile.

Rows past a group's end are multiplied too, as zeros. Skipping them is slower: the programs fall out of step, and
stop finding each other's operands in L2.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ep_moe.kernels.hopper_ops.boxes import (
    BOX,
    BOX_BYTES,
    BOX_LAYOUT,
    cut_into_boxes,
    pack,
    span,
    store_values,
    unpack,
)
from ep_moe.kernels.hopper_ops.compat import async_load, barrier
from ep_moe.kernels.hopper_ops.scheduler import claim_id, preferred_ids
from ep_moe.kernels.triton_ops import runtime
from ep_moe.kernels.triton_ops.runtime import follow_previous_kernel
from ep_moe.kernels.triton_ops.tiles import COUNTERS
from ep_moe.kernels.types import TilePlan

STAGES = gl.constexpr(4)
BLOCK_M = gl.constexpr(128)

_STEPS_PER_STORE = gl.constexpr(3)  # time for one pair of boxes to leave before the next needs the room


class Ring(NamedTuple):
    program: gl.tensor  # this program's id, from `claim_id`
    left: gl.shared_memory_descriptor  # two boxes a stage: one for each consumer
    right: gl.shared_memory_descriptor  # four boxes a stage, which both consumers read
    outgoing: gl.shared_memory_descriptor  # two boxes a consumer
    full: gl.shared_memory_descriptor  # a barrier a stage
    empty: gl.shared_memory_descriptor


def launch_persistent(kernel: triton.JITFunction, plan: TilePlan, *args: object) -> None:
    """Run `kernel(preferred, table, EXPERTS, *args)` with one program for each SM."""
    device = plan.table.device
    grid = (runtime.hardware(device).sms,)
    runtime.launch(kernel, device, grid, preferred_ids(device), plan.table, plan.experts, *args)


@gluon.jit
def run(
    preferred: gl.tensor,
    table: gl.tensor,
    PRODUCE: gl.constexpr,
    producer_args: gl.tuple,
    CONSUME: gl.constexpr,
    consumer_args: gl.tuple,
    DTYPE: gl.constexpr,
    GATHERS: gl.constexpr,
) -> None:
    """Call `PRODUCE(ring, ...)` on one warp group and `CONSUME(ring, half, ...)` on two."""
    follow_previous_kernel()
    ring = Ring(
        claim_id(preferred, table + COUNTERS),
        gl.allocate_shared_memory(DTYPE, [2 * STAGES, BOX, BOX], BOX_LAYOUT),
        gl.allocate_shared_memory(DTYPE, [4 * STAGES, BOX, BOX], BOX_LAYOUT),
        gl.allocate_shared_memory(DTYPE, [4, BOX, BOX], BOX_LAYOUT),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.full.index(stage), count=1 + 128 * GATHERS)  # TMA, and each gathering thread
        mbarrier.init(ring.empty.index(stage), count=2)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_as_producer, (PRODUCE, ring, producer_args)),
            (_as_consumer, (CONSUME, ring, 0, consumer_args)),
            (_as_consumer, (CONSUME, ring, 1, consumer_args)),
        ],
        [4, 4],
        [224, 224],  # registers a thread, which leaves the producer 56
    )


@gluon.jit
def _as_producer(PRODUCE: gl.constexpr, ring: Ring, args: gl.tuple) -> None:
    PRODUCE(ring, *args)


@gluon.jit
def _as_consumer(CONSUME: gl.constexpr, ring: Ring, HALF: gl.constexpr, args: gl.tuple) -> None:
    CONSUME(ring, HALF, *args)
    tma.store_wait(0)


@gluon.jit
def acquire(ring: Ring, step: gl.tensor, BOXES_BY_TMA: gl.constexpr) -> gl.tuple:
    """Producer: wait for the stage of `step`. Returns it, and the barrier that its loads must signal."""
    stage = step & (STAGES - 1)
    mbarrier.wait(ring.empty.index(stage), _lap(step) ^ 1)
    mbarrier.expect(ring.full.index(stage), BOXES_BY_TMA * BOX_BYTES)
    return stage, ring.full.index(stage)


@gluon.jit
def gather(
    target: gl.shared_memory_descriptor, pointers: gl.tensor, present: gl.tensor, full: gl.shared_memory_descriptor
) -> None:
    """Producer: copy what is `present`, and zeros for the rest."""
    async_load(target, pointers, present)
    gathered_all(full)


@gluon.jit
def gathered_all(full: gl.shared_memory_descriptor) -> None:
    async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def receive(ring: Ring, step: gl.tensor) -> gl.tensor:
    """Consumer: wait until the stage of `step` is filled, and return it."""
    mbarrier.wait(ring.full.index(step & (STAGES - 1)), _lap(step))
    return step & (STAGES - 1)


@gluon.jit
def release(ring: Ring, step: gl.tensor) -> None:
    """Consumer: hand the stage of `step` back."""
    barrier()  # one thread signals for all four warps
    mbarrier.arrive(ring.empty.index(step & (STAGES - 1)))


@gluon.constexpr_function
def accumulator_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def multiply(
    ring: Ring,
    HALF: gl.constexpr,
    first_step: gl.tensor,
    steps: gl.tensor,
    WIDTH: gl.constexpr,
    LEFT_TRANSPOSED: gl.constexpr,
    RIGHT_TRANSPOSED: gl.constexpr,
    GATHERS: gl.constexpr,
    target: gl.tensor,
    pieces: gl.tuple,
    places: gl.tuple,
    TRANSPOSE: gl.constexpr = False,
) -> gl.tensor:
    """Consumer: sum `left @ right` over `steps >= 1` stages into `[64, WIDTH]`.

    Meanwhile store the previous tile's `pieces` at their `places` in `target`.
    """
    total = gl.zeros([BOX, WIDTH], gl.float32, accumulator_layout(WIDTH))
    total = _mma(ring, HALF, first_step, total, False, LEFT_TRANSPOSED, RIGHT_TRANSPOSED, GATHERS)
    # A loop before each pair of stores and one after: a branch among the MMAs would make ptxas serialise them.
    done = 1
    for pair in gl.static_range(len(pieces) // 2 + 1):
        until = gl.minimum(steps, (pair + 1) * _STEPS_PER_STORE) if 2 * pair < len(pieces) else steps
        for step in range(first_step + done, first_step + until):
            total = _mma(ring, HALF, step, total, True, LEFT_TRANSPOSED, RIGHT_TRANSPOSED, GATHERS)
        done = until
        store_all(ring, HALF, target, pieces[2 * pair : 2 * pair + 2], places[2 * pair : 2 * pair + 2], TRANSPOSE)
    total = warpgroup_mma_wait(0, [total])
    release(ring, first_step + steps - 1)
    return total


@gluon.jit
def _mma(
    ring: Ring,
    HALF: gl.constexpr,
    step: gl.tensor,
    total: gl.tensor,
    CONTINUES: gl.constexpr,
    LEFT_TRANSPOSED: gl.constexpr,
    RIGHT_TRANSPOSED: gl.constexpr,
    GATHERS: gl.constexpr,
) -> gl.tensor:
    """Start this stage's MMA. Once the previous stage's MMA has ended, release that stage."""
    stage = receive(ring, step)
    if GATHERS:
        fence_async_shared()
    left = ring.left.index(2 * stage + HALF)
    if LEFT_TRANSPOSED:
        left = left.permute((1, 0))
    if RIGHT_TRANSPOSED:
        right = span(ring.right, 4 * stage, total.shape[1], BOX).permute((1, 0))
    else:
        right = span(ring.right, 4 * stage, BOX, total.shape[1])
    total = warpgroup_mma_wait(1, [warpgroup_mma(left, right, total, use_acc=CONTINUES, is_async=True)])
    if CONTINUES:
        release(ring, step - 1)
    return total


@gluon.jit
def store_all(
    ring: Ring,
    HALF: gl.constexpr,
    target: gl.tensor,
    pieces: gl.tuple,
    places: gl.tuple,
    TRANSPOSE: gl.constexpr = False,
) -> None:
    """Consumer: store an even number of `pieces` now."""
    for i in gl.static_range(len(pieces)):
        values = unpack(pieces[i], target.dtype)
        if TRANSPOSE:
            values = values.permute(1, 0)
        store_values(target, places[i], ring.outgoing.index(2 * HALF + i % 2), values)


@gluon.jit
def finish(total: gl.tensor, DTYPE: gl.constexpr) -> gl.tuple:
    """A tile as the `pieces` that `multiply` and `store_all` take."""
    return [pack(piece, DTYPE) for piece in cut_into_boxes(total)]


@gluon.jit
def _lap(step: gl.tensor) -> gl.tensor:
    return ((step & STAGES) != 0).to(gl.int32)
