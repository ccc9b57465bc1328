"""Waves of experts: which rows each one needs, and which it completes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.integers import cdiv, power_of_two
from ep_moe.kernels.triton_ops.blocks import padded_range
from ep_moe.kernels.triton_ops.runtime import follow_previous_kernel, launch
from ep_moe.kernels.types import SECTIONS, Grouping, Returns

_SECTIONS = tl.constexpr(SECTIONS)
# A program takes this many rows, or this many assignments.
_ROWS = 128
_ASSIGNMENTS = 1024


def find_sections(ids: Tensor, homes: Tensor, size: int, counts: Tensor | None = None) -> Tensor:
    tokens, top_k = ids.shape
    stride = 0 if counts is None else counts.stride(0)
    out = homes.new_empty(2, tokens, top_k)
    block_t = max(128 // power_of_two(top_k), 1)
    launch(
        _find_sections,
        ids.device,
        (cdiv(tokens, block_t),),
        ids.contiguous(),
        homes,
        out,
        counts,
        tokens,
        stride,
        homes.shape[1],
        size,
        top_k,
        block_t,
    )
    return out


def find_waves(grouping: Grouping, bounds: Tensor) -> Tensor:
    _, positions, offsets, _ = grouping
    rows, top_k = positions.shape
    waves = bounds.shape[0] - 1
    out = bounds.new_empty(2, rows, 1)
    launch(_find_waves, out.device, (cdiv(rows, _ROWS),), positions, offsets, bounds, out, rows, waves, top_k, _ROWS)
    return out


def reorder_rows(grouping: Grouping, weights: Tensor, places: Tensor) -> tuple[Grouping, Tensor]:
    new_assignments = torch.empty_like(grouping.assignments)
    new_positions = torch.full_like(grouping.positions, -1)
    new_weights = torch.empty_like(weights)
    length = new_positions.numel()
    launch(
        _reorder_rows,
        weights.device,
        (cdiv(length, _ASSIGNMENTS),),
        places,
        grouping.positions,
        weights,
        new_assignments,
        new_positions,
        new_weights,
        length,
        grouping.top_k,
        _ASSIGNMENTS,
    )
    return grouping._replace(assignments=new_assignments, positions=new_positions), new_weights


def plan_returns(grouping: Grouping, weights: Tensor, bounds: Tensor) -> Returns:
    _, positions, offsets, _ = grouping
    rows, top_k = weights.shape
    waves = bounds.shape[0] - 1
    out = Returns(keys=bounds.new_empty(rows, 2), sources=bounds.new_empty(rows), scales=weights.new_empty(rows))
    grid = (cdiv(rows, _ROWS),)
    launch(_plan_returns, bounds.device, grid, positions, weights, offsets, bounds, *out, rows, waves, top_k, _ROWS)
    return out


@triton.jit(do_not_specialize=["tokens"])
def _find_sections(
    ids: tl.tensor,
    homes: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    follow_previous_kernel()
    token, k = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None], padded_range(TOP_K)[None, :]
    assignment, real = token * TOP_K + k, (token < tokens) & (k < TOP_K)
    expert = tl.load(ids + assignment, real, -1)
    assigned = (expert >= 0) & (expert < EXPERTS)
    rank, section = tl.load(homes + expert, assigned, -1), tl.load(homes + EXPERTS + expert, assigned, 0) // SIZE
    together = rank[:, :, None] == rank[:, None, :]
    is_row = assigned & (tl.sum((together & (k[:, None, :] < k[:, :, None])).to(tl.int32), 2) == 0)
    first = tl.min(tl.where(together, section[:, None, :], _SECTIONS), 2)
    last = tl.max(tl.where(together, section[:, None, :], 0), 2)
    tl.store(out + assignment, tl.where(is_row, rank * _SECTIONS + first, -1), real)
    tl.store(out + tokens * TOP_K + assignment, tl.where(is_row, rank * _SECTIONS + last, -1), real)
    if counts is not None:
        tl.atomic_add(counts + rank * STRIDE + first, 1, is_row, sem="relaxed")
        tl.atomic_add(counts + rank * STRIDE + _SECTIONS + last, 1, is_row, sem="relaxed")


@triton.jit(do_not_specialize=["rows", "waves"])
def _find_waves(
    positions: tl.tensor,
    offsets: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    waves: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    follow_previous_kernel()
    row, k = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), padded_range(TOP_K)[None, :]
    position = tl.load(positions + row[:, None] * TOP_K + k, (row < rows)[:, None] & (k < TOP_K), -1)
    last = tl.max(position, 1)
    first = tl.min(tl.where(position < 0, last[:, None], position), 1)
    tl.store(out + row, _wave_of(first, offsets, bounds, waves), row < rows)
    tl.store(out + rows + row, _wave_of(last, offsets, bounds, waves), row < rows)


@triton.jit
def _wave_of(position: tl.tensor, offsets: tl.tensor, bounds: tl.tensor, waves: tl.tensor) -> tl.tensor:
    wave = tl.arange(0, _SECTIONS)
    starts = tl.load(offsets + tl.load(bounds + wave, wave < waves, 0), wave < waves, 2**30)
    return tl.sum((position[:, None] >= starts[None, :]).to(tl.int32), 1) - 1


@triton.jit(do_not_specialize=["rows", "waves"])
def _plan_returns(
    positions: tl.tensor,
    weights: tl.tensor,
    offsets: tl.tensor,
    bounds: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    waves: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    follow_previous_kernel()
    row, k = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), padded_range(TOP_K)[None, :]
    position = tl.load(positions + row[:, None] * TOP_K + k, (row < rows)[:, None] & (k < TOP_K), -1)
    weight = tl.sum(tl.load(weights + row[:, None] * TOP_K + k, position >= 0, 0.0), 1)
    last, several = tl.max(position, 1), tl.sum((position >= 0).to(tl.int32), 1) > 1
    wave = _wave_of(last, offsets, bounds, waves)
    tl.store(keys + 2 * row, wave, row < rows)
    tl.store(keys + 2 * row + 1, tl.where(several, waves + wave, -1), row < rows)
    tl.store(sources + row, last, row < rows)
    tl.store(scales + row, tl.where(several, 1.0, weight), row < rows)


@triton.jit(do_not_specialize=["length"], do_not_specialize_on_alignment=["places"])
def _reorder_rows(
    places: tl.tensor,
    positions: tl.tensor,
    weights: tl.tensor,
    new_assignments: tl.tensor,
    new_positions: tl.tensor,
    new_weights: tl.tensor,
    length: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    follow_previous_kernel()
    old = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(positions + old, old < length, -1)
    new = tl.load(places + old // TOP_K, position >= 0, 0) * TOP_K + old % TOP_K
    tl.store(new_assignments + position, new, position >= 0)
    tl.store(new_positions + new, position, position >= 0)
    tl.store(new_weights + new, tl.load(weights + old, position >= 0), position >= 0)
