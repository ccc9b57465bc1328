"""How the grouped GEMMs are cut into tiles: the rules on sizes, and the tile scheduler's table on the device.

Tiles run column by column through a band of one expert's rows, so that those in flight share operands in L2. The table
holds, in this order:
    a header with the number of row tiles, that of the spare SMs, and from `COUNTERS` on, zeros to count with
    for each expert, busiest first: its number, and its group's start and end
    for each row tile: its expert, its band's first row, its group's end, its band's first row tile and its height
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.formats import FP8_BLOCK, Mxfp4Weight
from ep_moe.kernels.triton_ops import runtime
from ep_moe.kernels.triton_ops.blocks import padded_range
from ep_moe.kernels.triton_ops.runtime import (
    admit_next_kernel,
    await_previous_kernel,
    cdiv,
    follow_previous_kernel,
    launch,
    power_of_two,
)
from ep_moe.kernels.types import Fp8Rows, Grouping, Rows, TilePlan, Weight

NARROW = 64  # up to this many rows, as an adapter has, a weight gradient is bound by reading its other operand
COUNTERS = tl.constexpr(2)
_HEADER = tl.constexpr(256)
_SUMMARY, _ENTRY = tl.constexpr(3), tl.constexpr(5)
_TALLEST_BAND = tl.constexpr(24)
_LARGEST_SHARE = 0.5  # of the SMs, that a GEMM leaves to a kernel beside it


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    persistent: bool = False  # one program for each SM, not for each tile

    def launch(self, kernel: triton.JITFunction, plan: TilePlan, tiles: int, *args: object) -> None:
        """Run `kernel(table, EXPERTS, *args, BLOCK_M, BLOCK_N, BLOCK_K)` with at most `tiles` programs."""
        device = plan.table.device
        programs = min(tiles, runtime.hardware(device).sms - plan.spare_sms) if self.persistent else tiles
        args = plan.table, plan.experts, *args, self.block_m, self.block_n, self.block_k
        launch(kernel, device, (programs,), *args, num_warps=self.warps, num_stages=self.stages)


def plan_tiles(
    grouping: Grouping, dtype: torch.dtype, bounds: Tensor | None = None, spare_sms: int = 0,
    invariant_for: Weight | None = None,
) -> TilePlan:  # fmt: skip
    length, experts, device = grouping.assignments.shape[0], grouping.offsets.shape[0] - 1, grouping.offsets.device
    # Only three heights, so that a new token count seldom compiles anything.
    usual = math.ceil(length / grouping.headroom)
    block_m = 16 if usual <= 12 * experts else 64 if usual <= 56 * experts else 128
    if invariant_for is not None and not _heights_agree(invariant_for, device):
        block_m = 128
    if block_m == 128 and (dtype.itemsize > 2 or runtime.hardware(device).is_amd):
        block_m = 64  # a taller tile's epilogue alone would fill an MI300's 64 KiB of shared memory
    most_tiles = length // block_m + min(experts, length) if experts else 0
    usual_tiles = usual // block_m + min(experts, usual) if experts else 0
    table = grouping.offsets.new_empty(_HEADER.value + _SUMMARY.value * experts + _ENTRY.value * most_tiles)
    invariant = invariant_for is not None
    return _filled(TilePlan(grouping, length, experts, block_m, usual_tiles, table, spare_sms, invariant, bounds))


def leave_room(plan: TilePlan, products: int, work: float) -> TilePlan | None:
    """The same tiles, for a GEMM that shares the SMs with the next kernel so that both end together, if that pays.

    The GEMM makes `products` products a row. The other kernel's `work` for an expert is in the same unit.
    """
    share = work / (work + plan.usual_rows * products) if plan.block_m == 128 and not plan.spare_sms else 1
    if share > _LARGEST_SHARE:
        return None
    sms = round(share * runtime.count_sms(plan.table.device))
    # Only launches with the same grid may share a table's counters, so this GEMM gets a table of its own.
    # That one calls no SM spare, so that the GEMM admits the next kernel.
    return _filled(plan._replace(table=torch.empty_like(plan.table)))._replace(spare_sms=sms)


def _filled(plan: TilePlan) -> TilePlan:
    waves = 0 if plan.bounds is None else plan.bounds.shape[0] - 1
    launch(
        _fill_table, plan.table.device, (plan.experts,), plan.grouping.offsets, plan.bounds, waves, plan.spare_sms,
        plan.table, plan.experts, plan.block_m, num_warps=1,
    )  # fmt: skip
    return plan


def _heights_agree(w: Weight, device: torch.device) -> bool:
    """Hopper's 16-bit MMAs round alike whatever their shape, and every tile takes the depth in order."""
    return isinstance(w, Tensor) and w.itemsize == 2 and runtime.runs_hopper_kernels(device)


def choose_tiling(plan: TilePlan, rows: Rows, w: Weight, width: int, gated: bool = False) -> Tiling:
    """The tiles for a GEMM of `rows` and `w` with `width` output columns, which are halved if `gated`."""
    gpu = runtime.hardware(plan.table.device)
    if isinstance(rows, Fp8Rows):  # a step is one block of scales, and so is a tile of the activation
        stages = (3 if plan.block_m == 16 else 4) if gpu.uses_tma else 1 if gpu.is_amd else 2
        return Tiling(plan.block_m, FP8_BLOCK * (1 + gated), FP8_BLOCK, 8 if plan.block_m == 128 else 4, stages)
    if rows.dtype.itemsize > 2:
        return Tiling(plan.block_m, 64, 32, 4, 3)
    if isinstance(w, Mxfp4Weight) and plan.block_m == 128 and gpu.uses_tma:
        return Tiling(128, 256, 64, 8, 4)
    if plan.block_m == 16:
        return Tiling(16, 64, 128, 4, 4)
    if not isinstance(w, Tensor):  # unpacking the weights needs registers
        return Tiling(plan.block_m, 128, 64, plan.block_m // 16, 3)
    if plan.block_m == 64:
        return Tiling(64, 128, 64, 4, 4)
    if gpu.uses_tma:
        return Tiling(128, 256 if width > 128 else 128, 64, 8, 4, persistent=True)
    return Tiling(128, 128, 64, 8, 3)  # fits the 99 KiB of shared memory that the smaller GPUs have


def narrow_tiling(w: Tensor) -> Tiling:
    """For the gradient of `w [E, r, width]`. Long runs of a row read fastest, as long as every SM has a program."""
    (experts, rank, width), gpu = w.shape, runtime.hardware(w.device)
    block_m = min(max(power_of_two(rank), 16), NARROW)
    if w.itemsize > 2 or not gpu.uses_tma:
        return Tiling(block_m, 64, 32, 4, 3)
    block_n = min(max(power_of_two(cdiv(experts * width, 2 * gpu.sms)), 64), power_of_two(width), 512, 16384 // block_m)
    return Tiling(block_m, max(block_n, 16), 32, 8 if block_n > 256 else 4, 5)


@triton.jit(do_not_specialize=["waves", "spare_sms"], do_not_specialize_on_alignment=["bounds"])
def _fill_table(
    offsets: tl.tensor, bounds: tl.tensor, waves: tl.tensor, spare_sms: tl.tensor, table: tl.tensor,
    EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    follow_previous_kernel()
    me, expert = tl.program_id(0), padded_range(EXPERTS)
    sizes = tl.load(offsets + expert + 1, expert < EXPERTS, 0) - tl.load(offsets + expert, expert < EXPERTS, 0)
    start, end = tl.load(offsets + me), tl.load(offsets + me + 1)
    if bounds is not None:  # the other waves' experts have no rows
        sizes = tl.where((expert >= tl.load(bounds)) & (expert < tl.load(bounds + waves)), sizes, 0)
        end = start + tl.sum(tl.where(expert == me, sizes, 0))
    earlier, mine = tl.sum(tl.where(expert < me, tl.cdiv(sizes, BLOCK_M), 0)), tl.cdiv(end - start, BLOCK_M)
    if me == EXPERTS - 1:
        word = tl.arange(0, _HEADER)
        tl.store(table + word, tl.where(word == 0, earlier + mine, tl.where(word == 1, spare_sms, 0)))
    busier = (sizes > end - start) | ((sizes == end - start) & (expert < me))
    summary = table + _HEADER + _SUMMARY * tl.sum(busier.to(tl.int32))
    tl.store(summary, me)
    tl.store(summary + 1, start)
    tl.store(summary + 2, end)
    for first in range(0, mine, 32):
        tile = first + tl.arange(0, 32)
        height = tl.cdiv(mine, tl.cdiv(mine, _TALLEST_BAND))
        band = tile // height * height
        entry = table + _HEADER + _SUMMARY * EXPERTS + _ENTRY * (earlier + tile)
        tl.store(entry, me, tile < mine)
        tl.store(entry + 1, start + band * BLOCK_M, tile < mine)
        tl.store(entry + 2, end, tile < mine)
        tl.store(entry + 3, earlier + band, tile < mine)
        tl.store(entry + 4, tl.minimum(mine - band, height), tile < mine)


@triton.jit
def start_gemm(table: tl.tensor, BLOCK_M: tl.constexpr) -> None:
    """`follow_previous_kernel`, except that the next kernel must not settle on the SMs that a transfer needs."""
    await_previous_kernel()
    admit_after_gemm(table, BLOCK_M)


@triton.jit
def admit_after_gemm(table: tl.tensor, BLOCK_M: tl.constexpr) -> None:
    if BLOCK_M < 128 or tl.load(table + 1) == 0:  # shorter tiles are not persistent, and spare no SM
        admit_next_kernel()


@triton.jit
def locate_tile(
    table: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, COLUMN_TILES: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """The tile's expert, first row, the end of its group, and its column number."""
    entry = table + _HEADER + _SUMMARY * EXPERTS + _ENTRY * (tile // COLUMN_TILES)
    within, height = tile - tl.load(entry + 3) * COLUMN_TILES, tl.load(entry + 4)
    return tl.load(entry), tl.load(entry + 1) + within % height * BLOCK_M, tl.load(entry + 2), within // height


@triton.jit
def locate_weight_tile(
    table: tl.tensor, tile: tl.tensor, ROW_TILES: tl.constexpr, COLUMN_TILES: tl.constexpr
) -> tl.tuple:
    """A weight tile's expert, its group's start and end, and its row and column numbers. Long sums come first."""
    BAND: tl.constexpr = 16
    summary, tile = table + _HEADER + _SUMMARY * (tile // (ROW_TILES * COLUMN_TILES)), tile % (ROW_TILES * COLUMN_TILES)
    band, within = tile // (BAND * COLUMN_TILES) * BAND, tile % (BAND * COLUMN_TILES)
    height = tl.minimum(ROW_TILES - band, BAND)
    return tl.load(summary), tl.load(summary + 1), tl.load(summary + 2), band + within % height, within // height
