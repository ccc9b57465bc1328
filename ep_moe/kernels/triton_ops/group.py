"""A stable counting sort of slots by key, in two launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.triton_ops.runtime import WITH_ASSERTS, cdiv, follow_previous_kernel, launch, power_of_two
from ep_moe.kernels.types import Grouping

_STEP = 128  # slots ranked against each other at a time
_MAX_SPANS = 128  # every program reads every span's counts


def group_by_key(keys: Tensor, num_groups: int) -> Grouping:
    keys, length, device = keys.contiguous(), keys.numel(), keys.device
    span = _STEP * max(cdiv(length, _STEP * _MAX_SPANS), 1)
    spans, bins = max(cdiv(length, span), 1), max(power_of_two(num_groups), 32)
    counts = torch.empty(spans, bins, dtype=torch.int32, device=device)
    slots, positions, offsets = counts.new_empty(length), counts.new_empty(keys.shape), counts.new_empty(num_groups + 1)
    launch(_count_keys, device, (spans,), keys, counts, length, span, num_groups, bins, **WITH_ASSERTS)
    launch(
        _place_slots, device, (spans,), keys, counts, slots, positions, offsets, length, span, num_groups, bins, _STEP
    )
    return Grouping(slots, positions, offsets)


@triton.jit(do_not_specialize=["length", "span"])
def _count_keys(
    keys: tl.tensor, counts: tl.tensor, length: tl.tensor, span: tl.tensor, GROUPS: tl.constexpr, BINS: tl.constexpr
) -> None:
    BLOCK: tl.constexpr = 512
    follow_previous_kernel()
    start = tl.program_id(0) * span
    end = tl.minimum(start + span, length)
    total = tl.zeros((BINS,), tl.int32)
    for first in range(start, end, BLOCK):
        slot = first + tl.arange(0, BLOCK)
        key = tl.load(keys + slot, slot < end, -1)
        tl.device_assert((key >= -1) & (key < GROUPS), "ep_moe: an expert id is outside [-1, number of experts)")
        total += tl.histogram(key.to(tl.int32), BINS, (key >= 0) & (key < GROUPS))
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), total)


@triton.jit(do_not_specialize=["length", "span"])
def _place_slots(
    keys: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    offsets: tl.tensor,
    length: tl.tensor,
    span: tl.tensor,
    GROUPS: tl.constexpr,
    BINS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    SPANS_AT_ONCE: tl.constexpr = (8192 + BINS - 1) // BINS
    follow_previous_kernel()
    group = tl.arange(0, BINS)
    total = tl.zeros((BINS,), tl.int32)
    earlier = tl.zeros((BINS,), tl.int32)
    for first_span in range(0, tl.num_programs(0), SPANS_AT_ONCE):
        other = first_span + tl.arange(0, SPANS_AT_ONCE)[:, None]
        count = tl.load(counts + other * BINS + group[None, :], other < tl.num_programs(0), 0)
        total += tl.sum(count, 0)
        earlier += tl.sum(tl.where(other < tl.program_id(0), count, 0), 0)
    group_start = tl.cumsum(total, 0) - total
    if tl.program_id(0) == 0:
        tl.store(offsets + group, group_start, group < GROUPS)
        tl.store(offsets + GROUPS, tl.sum(total))

    cursor = group_start + earlier
    lane = tl.arange(0, STEP)
    start = tl.program_id(0) * span
    for first in range(start, tl.minimum(start + span, length), STEP):
        slot = first + lane
        key = tl.load(keys + slot, slot < length, -1).to(tl.int32)
        present = (key >= 0) & (key < GROUPS)
        ahead = tl.sum(((key[:, None] == key[None, :]) & (lane[:, None] < lane[None, :])).to(tl.int32), 0)
        position = tl.gather(cursor, tl.where(present, key, 0), 0) + ahead
        tl.store(slots + position, slot, present)
        tl.store(positions + slot, tl.where(present, position, -1), slot < length)
        cursor += tl.histogram(key, BINS, present)
