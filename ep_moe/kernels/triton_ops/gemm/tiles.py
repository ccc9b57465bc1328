"""The tile scheduler: a table on the device that says where each tile of the grouped GEMMs is.

Tiles run column by column through a band of one expert's rows, so that those in flight share operands in L2. The table
holds, in this order:
    a header with the number of row tiles, the grid that spares SMs, and for either kind of grid, zeros to count with
    for each expert, busiest first: its number, and its group's start and end
    for each row tile: its expert, its band's first row, its group's end, its band's first row tile and its height
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.choice.tilings import TALL, Tiling, tile_height
from ep_moe.kernels.triton_ops import runtime
from ep_moe.kernels.triton_ops.blocks import padded_range
from ep_moe.kernels.triton_ops.runtime import admit_next_kernel, await_previous_kernel, follow_previous_kernel, launch
from ep_moe.kernels.types import Grouping, Hardware, TilePlan, Weight

_COUNTERS = tl.constexpr(2)
_HEADER = tl.constexpr(512)
_SUMMARY = tl.constexpr(3)
_ENTRY = tl.constexpr(5)
_TALLEST_BAND = tl.constexpr(24)
_LARGEST_SHARE = 0.5  # A GEMM leaves at most this share of the SMs to a kernel that overlaps it.


def plan_tiles(
    grouping: Grouping,
    dtype: torch.dtype,
    bounds: Tensor | None = None,
    spare_sms: int = 0,
    invariant_for: Weight | None = None,
    table: Tensor | None = None,
) -> TilePlan:
    offsets = grouping.offsets
    device = offsets.device
    gpu = runtime.hardware(device)
    length = grouping.assignments.numel()
    experts = offsets.numel() - 1
    invariant = invariant_for is not None
    ignore_batch = invariant and not _heights_agree(invariant_for, device)
    block_m, usual_tiles, words = _table_sizes(length, experts, grouping.headroom, dtype, gpu, ignore_batch)
    is_new = table is None
    if table is None:
        table = offsets.new_empty(words)
    plan = TilePlan(grouping, length, experts, block_m, usual_tiles, table, spare_sms, invariant, bounds, gpu)
    if is_new:
        _fill(plan)
    return plan


@functools.lru_cache(maxsize=1024)
def _table_sizes(
    length: int, experts: int, headroom: float, dtype: torch.dtype, gpu: Hardware, ignore_batch: bool
) -> tuple[int, int, int]:
    """The rows in a tile, the number of row tiles under even routing, and the words in the table."""
    usual_length = math.ceil(length / headroom)
    block_m = tile_height(usual_length, experts, dtype.itemsize, gpu, ignore_batch)
    # Each expert with rows may end in a partial tile.
    most_tiles = length // block_m + min(experts, length) if experts else 0
    usual_tiles = usual_length // block_m + min(experts, usual_length) if experts else 0
    return block_m, usual_tiles, _HEADER.value + _SUMMARY.value * experts + _ENTRY.value * most_tiles


def leave_room(plan: TilePlan, products: int, work: float) -> TilePlan | None:
    """The same tiles, for a GEMM that shares the SMs with the next kernel so that both end together, if that pays.

    The GEMM makes `products` multiply-adds per row. The other kernel's `work` per expert is in the same unit.
    """
    if plan.block_m != TALL or plan.spare_sms:
        return None
    share = work / (work + plan.usual_rows * products)
    if share > _LARGEST_SHARE:
        return None
    # Only launches with the same grid may share a table's counters, so this GEMM gets a table of its own.
    # That table says that no SM is spare. Any other number would stop the GEMM from letting the next kernel start.
    own_plan = plan._replace(table=torch.empty_like(plan.table))
    _fill(own_plan)
    return own_plan._replace(spare_sms=round(share * plan.gpu.sms))


def launch_tiled(kernel: triton.JITFunction, plan: TilePlan, tiling: Tiling, tiles: int, *args: object) -> None:
    """Run `kernel(table, EXPERTS, *args, BLOCK_M, BLOCK_N, BLOCK_K)` with at most `tiles` programs."""
    block_m, block_n, block_k, warps, stages, persistent = tiling
    table = plan.table
    grid = (min(tiles, plan.gpu.sms - plan.spare_sms) if persistent else tiles,)
    launch(
        kernel,
        table.device,
        grid,
        table,
        plan.experts,
        *args,
        block_m,
        block_n,
        block_k,
        num_warps=warps,
        num_stages=stages,
    )


def _fill(plan: TilePlan) -> None:
    waves = 0 if plan.bounds is None else plan.bounds.shape[0] - 1
    launch(
        _fill_table,
        plan.table.device,
        (plan.experts,),
        plan.grouping.offsets,
        plan.bounds,
        waves,
        plan.gpu.sms - plan.spare_sms if plan.spare_sms else 0,
        plan.table,
        plan.experts,
        plan.block_m,
        num_warps=1,
    )


def _heights_agree(w: Weight | None, device: torch.device) -> bool:
    """Hopper's 16-bit MMAs round alike whatever their shape, and every tile takes the depth in order."""
    return isinstance(w, Tensor) and w.itemsize == 2 and runtime.runs_hopper_kernels(device)


@triton.jit(do_not_specialize=["waves", "sparing_grid"], do_not_specialize_on_alignment=["bounds"])
def _fill_table(
    offsets: tl.tensor,
    bounds: tl.tensor,
    waves: tl.tensor,
    sparing_grid: tl.tensor,
    table: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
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
        tl.store(table + word, tl.where(word == 0, earlier + mine, tl.where(word == 1, sparing_grid, 0)))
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
    if BLOCK_M < 128 or _spares_sms(table) == 0:  # shorter tiles are not persistent, and spare no SM
        admit_next_kernel()


@triton.jit
def _spares_sms(table: tl.tensor) -> tl.tensor:
    return tl.num_programs(0) == tl.load(table + 1)


@triton.jit
def counters_for_grid(table: tl.tensor) -> tl.tensor:
    """A plan that spares SMs also serves a GEMM that takes them all. Launches that share counters need one grid."""
    return table + _COUNTERS + _spares_sms(table).to(tl.int32) * (_HEADER // 2)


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
