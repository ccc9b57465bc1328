"""A stable counting sort of assignments by key: rank them within short spans, add up the counts, and place them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.integers import cdiv, power_of_two
from ep_moe.kernels.triton_ops.runtime import WITH_ASSERTS, follow_previous_kernel, launch
from ep_moe.kernels.types import Grouping

SPAN = tl.constexpr(128)
_COUNTS_AT_ONCE = tl.constexpr(4096)


def group_by_key(keys: Tensor, num_groups: int, strict: bool = True) -> Grouping:
    keys = keys.contiguous()
    length = keys.numel()
    device = keys.device
    spans = cdiv(length, SPAN.value) or 1
    bins = max(power_of_two(num_groups), 32)
    counts = keys.new_empty(spans + 1, bins, dtype=torch.int32)
    assignments = counts.new_empty(length)
    positions = counts.new_empty(*keys.shape)
    offsets = counts.new_empty(num_groups + 1)

    # Each program adds up the counts for itself, unless they are too many.
    accumulated = spans * bins > _COUNTS_AT_ONCE.value
    # One span takes a single launch. That matters in decoding, where each launch shows.
    ranked = accumulated or spans > 1
    checks = WITH_ASSERTS if strict else {}  # Only the first launch checks the keys.
    if ranked:
        launch(_rank_assignments, device, (spans,), keys, counts, positions, length, num_groups, bins, **checks)
        checks = {}
    if accumulated:
        accumulate_counts(counts)
    launch(
        _place_assignments,
        device,
        (spans,),
        keys,
        counts,
        assignments,
        positions,
        offsets,
        length,
        num_groups,
        bins,
        ranked,
        accumulated,
        **checks,
    )
    return Grouping(assignments, positions, offsets)


def accumulate_counts(counts: Tensor) -> None:
    """Replace each row of `counts [spans + 1, a multiple of 32]` by the sum of the rows above it."""
    rows, bins = counts.shape
    columns = min(power_of_two(cdiv(bins, 64)), 32)
    launch(_accumulate_counts, counts.device, (bins // columns,), counts, rows - 1, bins, columns, num_warps=8)


@triton.jit(do_not_specialize=["length"])
def _rank_assignments(
    keys: tl.tensor, counts: tl.tensor, ranks: tl.tensor, length: tl.tensor, GROUPS: tl.constexpr, BINS: tl.constexpr
) -> None:
    """Each key's count in the span, and for each assignment how many before it there have its key."""
    follow_previous_kernel()
    lane = tl.arange(0, SPAN)
    assignment = tl.program_id(0) * SPAN + lane
    key = tl.load(keys + assignment, assignment < length, -1)
    tl.device_assert((key >= -1) & (key < GROUPS), "ep_moe: an expert id is outside [-1, number of experts)")
    present, key = (key >= 0) & (key < GROUPS), key.to(tl.int32)
    ahead = tl.sum(((key[:, None] == key[None, :]) & (lane[:, None] < lane[None, :])).to(tl.int32), 0)
    tl.store(ranks + assignment, tl.where(present, ahead, -1), assignment < length)
    tl.store(counts + tl.program_id(0).to(tl.int64) * BINS + tl.arange(0, BINS), tl.histogram(key, BINS, present))


@triton.jit(do_not_specialize=["spans"])
def _accumulate_counts(counts: tl.tensor, spans: tl.tensor, BINS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    ROWS: tl.constexpr = _COUNTS_AT_ONCE // COLUMNS
    follow_previous_kernel()
    counts += tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((1, COLUMNS), tl.int32)
    for first in range(0, spans + 1, ROWS):
        span = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        count = tl.load(counts + span * BINS, span < spans, 0)
        tl.store(counts + span * BINS, total + tl.cumsum(count, 0) - count, span <= spans)
        total += tl.sum(count, 0)[None, :]


@triton.jit(do_not_specialize=["length"])
def _place_assignments(
    keys: tl.tensor,
    counts: tl.tensor,
    assignments: tl.tensor,
    positions: tl.tensor,
    offsets: tl.tensor,
    length: tl.tensor,
    GROUPS: tl.constexpr,
    BINS: tl.constexpr,
    RANKED: tl.constexpr,
    ACCUMULATED: tl.constexpr,
) -> None:
    """Turn the ranks in `positions` into positions."""
    if not RANKED:
        _rank_assignments(keys, counts, positions, length, GROUPS, BINS)
        tl.debug_barrier()
    follow_previous_kernel()
    me, spans, group = tl.program_id(0), tl.num_programs(0), tl.arange(0, BINS)
    assignment = me * SPAN + tl.arange(0, SPAN)
    rank = tl.load(positions + assignment, assignment < length, -1)
    key = tl.load(keys + assignment, assignment < length, 0)
    if ACCUMULATED:
        total = tl.load(counts + spans.to(tl.int64) * BINS + group)
        earlier = tl.load(counts + me.to(tl.int64) * BINS + group)
    else:
        span = tl.arange(0, _COUNTS_AT_ONCE // BINS)[:, None]
        count = tl.load(counts + span * BINS + group[None, :], span < spans, 0)
        total, earlier = tl.sum(count, 0), tl.sum(tl.where(span < me, count, 0), 0)
    group_start = tl.cumsum(total, 0) - total
    if me == 0:
        tl.store(offsets + group, group_start, group < GROUPS)
        tl.store(offsets + GROUPS, tl.sum(total))
    position = tl.gather(group_start + earlier, tl.where(rank >= 0, key, 0).to(tl.int32), 0) + rank
    tl.store(assignments + position, assignment, rank >= 0)
    tl.store(positions + assignment, position, rank >= 0)
