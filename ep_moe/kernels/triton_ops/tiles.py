"""How the grouped products are cut into tiles: the rules on sizes, and the table of row tiles on the device."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.triton_ops import runtime
from ep_moe.kernels.triton_ops.runtime import cdiv, launch, power_of_two
from ep_moe.kernels.types import Grouping


class TilePlan(NamedTuple):
    grouping: Grouping
    block_m: int
    # The number of row tiles, then (expert, first row, the group's end) for each. Sized for the worst routing.
    table: Tensor

    @property
    def length(self) -> int:
        return self.grouping.slots.shape[0]


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    programs_per_processor: int

    def grid(self, plan: TilePlan, width: int) -> tuple[int]:
        """Persistent programs: each walks the tiles in steps of the grid's size."""
        most_tiles = plan.table.shape[0] // 3 * cdiv(width, self.block_n)
        return (min(most_tiles, runtime.hardware(plan.table.device).processors * self.programs_per_processor),)

    def options(self) -> dict[str, Any]:
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "BLOCK_K": self.block_k,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


def plan_tiles(grouping: Grouping, dtype: torch.dtype) -> TilePlan:
    length, experts, device = grouping.slots.shape[0], grouping.offsets.shape[0] - 1, grouping.offsets.device
    # Only three heights, so that a new token count seldom compiles anything.
    block_m = 16 if length <= 12 * experts else 64 if length <= 56 * experts or dtype.itemsize > 2 else 128
    most_tiles = length // block_m + min(experts, length) if experts else 0
    table = grouping.offsets.new_empty(1 + 3 * most_tiles)
    launch(
        _fill_table, device, (experts,), grouping.offsets, table, experts, power_of_two(experts), block_m, num_warps=1
    )
    return TilePlan(grouping, block_m, table)


def choose_tiling(plan: TilePlan, dtype: torch.dtype, width: int) -> Tiling:
    """The tiles for a product of sorted rows with `width` output columns."""
    if dtype.itemsize > 2:
        return Tiling(plan.block_m, 64, 32, 4, 3, 4)
    if plan.block_m == 16:
        return Tiling(16, 64, 128, 4, 4, 4)
    if plan.block_m == 64:
        return Tiling(64, 128, 64, 4, 4, 2)
    if runtime.hardware(plan.table.device).is_hopper:
        return Tiling(128, 256 if width > 128 else 128, 64, 8, 4, 1)
    return Tiling(128, 128, 64, 8, 3, 2)  # fits the 99 KiB of shared memory that the smaller GPUs have


@triton.jit
def _fill_table(
    offsets: tl.tensor, table: tl.tensor, EXPERTS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr
) -> None:
    me, expert = tl.program_id(0), tl.arange(0, BLOCK_EXPERTS)
    sizes = tl.load(offsets + expert + 1, expert < me, 0) - tl.load(offsets + expert, expert < me, 0)
    earlier = tl.sum(tl.cdiv(sizes, BLOCK_M))
    start, end = tl.load(offsets + me), tl.load(offsets + me + 1)
    mine = tl.cdiv(end - start, BLOCK_M)
    for first in range(0, mine, 32):
        tile = first + tl.arange(0, 32)
        entry = table + 1 + 3 * (earlier + tile)
        tl.store(entry, me, tile < mine)
        tl.store(entry + 1, start + tile * BLOCK_M, tile < mine)
        tl.store(entry + 2, end, tile < mine)
    if me == EXPERTS - 1:
        tl.store(table, earlier + mine)


@triton.jit
def in_bands(tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.constexpr) -> tl.tuple:
    """The row and column of the `tile`-th tile, in an order that lets tiles in flight share operands in L2."""
    BAND: tl.constexpr = 8
    band_start = tile // (BAND * column_tiles) * BAND
    height = tl.minimum(row_tiles - band_start, BAND)
    within = tile % (BAND * column_tiles)
    return band_start + within % height, within // height


@triton.jit
def locate_tile(table: tl.tensor, tile: tl.tensor, row_tiles: tl.tensor, COLUMN_TILES: tl.constexpr) -> tl.tuple:
    """The tile's expert, first row, the end of its group, and its column number."""
    row_tile, column_tile = in_bands(tile, row_tiles, COLUMN_TILES)
    entry = table + 1 + 3 * row_tile
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), column_tile
