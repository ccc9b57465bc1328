"""The warp-specialised mainloop that the Hopper GEMMs share. `producer` and `consumer` have each role's steps.

Grid      Persistent: one program (CTA) on each SM that no transfer needs. It takes every n-th tile from the tile
          scheduler's table.
Warps     Three warp groups. The producer (56 registers) loads. Two consumers (224 registers) each run `wgmma` on 64 of
          a tile's 128 rows.
Pipeline  A ring of 4 stages in shared memory, each 64 deep: 2 boxes of the left operand, and up to 4 of the right. A
          stage has a `full` and an `empty` mbarrier. Loads are by TMA, or by `cp.async` where rows are gathered.
Epilogue  A consumer rounds a finished tile to 16 bits and keeps it in registers. It stores it by TMA, two boxes at a
          time, while the tensor cores work on the next tile.

Rows past a group's end are multiplied too, as zeros. Skipping them is slower: the programs fall out of step, and
stop finding each other's operands in L2.
"""

from collections import namedtuple
from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ep_moe.kernels.hopper_ops.boxes import BOX, BOX_LAYOUT
from ep_moe.kernels.hopper_ops.scheduler import claim_id, preferred_ids
from ep_moe.kernels.triton_ops import runtime
from ep_moe.kernels.triton_ops.gemm.tiles import counters_for_grid, locate_tile, start_gemm
from ep_moe.kernels.types import TilePlan

STAGES = gl.constexpr(4)
BLOCK_M = gl.constexpr(128)
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Ring(NamedTuple):
    """One warp group's view of its program."""

    table: gl.tensor  # the tile scheduler's
    program: gl.tensor  # this program's id, from `claim_id`
    left: gl.shared_memory_descriptor  # two boxes a stage: one for each consumer
    right: gl.shared_memory_descriptor  # four boxes a stage, which both consumers read
    outgoing: gl.shared_memory_descriptor  # two boxes a consumer
    left_scales: gl.shared_memory_descriptor  # in fp8, a stage has one for each row on the left
    right_scales: gl.shared_memory_descriptor  # and one for each half of the right
    full: gl.shared_memory_descriptor  # a barrier a stage
    empty: gl.shared_memory_descriptor  # likewise, and a last one between the two consumers
    EXPERTS: gl.constexpr
    COLUMN_TILES: gl.constexpr
    GATHERS: gl.constexpr  # whether the left operand comes by `cp.async`
    HALF: gl.constexpr  # which half of a tile's rows a consumer has; None for the producer


def launch_persistent(kernel: triton.JITFunction, plan: TilePlan, *args: object) -> None:
    """Run `kernel(preferred, table, EXPERTS, *args)` with one program for each SM that is not spare."""
    device = plan.table.device
    programs = plan.gpu.sms - plan.spare_sms
    runtime.launch(kernel, device, (programs,), preferred_ids(device, programs), plan.table, plan.experts, *args)


def operands_of(kernel: triton.JITFunction) -> type:
    """A named tuple of those `args`, in which the kernel hands them to its producer and consumers."""
    return namedtuple("Operands", kernel.arg_names[3:])


@gluon.jit
def run(
    preferred: gl.tensor,
    table: gl.tensor,
    EXPERTS: gl.constexpr,
    COLUMN_TILES: gl.constexpr,
    PRODUCE: gl.constexpr,
    CONSUME: gl.constexpr,
    DTYPE: gl.constexpr,
    GATHERS: gl.constexpr,
    operands: gl.tuple,
    IN_FP8: gl.constexpr = False,
) -> None:
    """Call `PRODUCE(ring, operands)` on one warp group and `CONSUME(ring, operands)` on two.

    Build both tuples where they are passed: in Triton 3.6, assigning a tuple turns its constants into tensors.
    """
    start_gemm(table, BLOCK_M)
    program = claim_id(preferred, counters_for_grid(table))
    left = gl.allocate_shared_memory(DTYPE, [2 * STAGES, BOX, BOX], BOX_LAYOUT)
    right = gl.allocate_shared_memory(DTYPE, [4 * STAGES, BOX, BOX], BOX_LAYOUT)
    outgoing = gl.allocate_shared_memory(DTYPE, [4, BOX, BOX], BOX_LAYOUT)
    left_scales = gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_M], _PLAIN)
    right_scales = gl.allocate_shared_memory(gl.float32, [2 * STAGES, 1], _PLAIN)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    # The consumers' barrier is not allocated alone: Triton would give a live mbarrier's memory away where it is unused.
    empty = gl.allocate_shared_memory(gl.int64, [STAGES + 1, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1 + 128 * (GATHERS or IN_FP8))  # TMA, and each thread's `cp.async`
        mbarrier.init(empty.index(stage), count=2)
    mbarrier.init(empty.index(STAGES), count=2)
    fence_async_shared()
    shared = table, program, left, right, outgoing, left_scales, right_scales, full, empty
    gl.warp_specialize(
        [
            (_take_role, (PRODUCE, Ring(*shared, EXPERTS, COLUMN_TILES, GATHERS, None), operands)),
            (_take_role, (CONSUME, Ring(*shared, EXPERTS, COLUMN_TILES, GATHERS, 0), operands)),
            (_take_role, (CONSUME, Ring(*shared, EXPERTS, COLUMN_TILES, GATHERS, 1), operands)),
        ],
        [4, 4],
        [224, 224],  # registers a thread, which leaves the producer 56
    )


@gluon.jit
def _take_role(ROLE: gl.constexpr, ring: Ring, operands: gl.tuple) -> None:
    ROLE(ring, operands)
    if ring.HALF is not None:  # a consumer's last stores still read shared memory
        tma.store_wait(0)


@gluon.jit
def count_tiles(ring: Ring) -> gl.tensor:
    return gl.load(ring.table) * ring.COLUMN_TILES


@gluon.jit
def locate(ring: Ring, tile: gl.tensor) -> gl.tuple:
    return locate_tile(ring.table, tile, ring.EXPERTS, ring.COLUMN_TILES, BLOCK_M)


@gluon.jit
def phase(step: gl.tensor) -> gl.tensor:
    """The parity of the mbarriers at `step`, which flips with each lap of the ring."""
    return ((step & STAGES) != 0).to(gl.int32)
