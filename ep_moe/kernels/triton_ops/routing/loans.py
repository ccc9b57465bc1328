"""Choosing which experts the busiest ranks lend for one call. Each node has one program."""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.triton_ops.blocks import padded_range
from ep_moe.kernels.triton_ops.runtime import follow_previous_kernel, launch
from ep_moe.kernels.types import LoanLimits, LoanTables
from ep_moe.kernels.types.routing import EVEN

_EVEN = tl.constexpr(EVEN)
_HUGE = tl.constexpr(2**60)


def plan_loans(tables: LoanTables, counts: Tensor, rank: int, limits: LoanLimits) -> tuple[Tensor, Tensor, Tensor]:
    ranks, words = counts.shape
    loans = counts.new_empty(ranks, tables.scratch)
    entries = counts.new_empty(tables.homes.shape[1] + loans.numel())
    cuts = counts.new_empty(entries.shape[0])
    launch(
        _plan_loans,
        counts.device,
        (ranks // tables.ranks_per_node,),
        tables.starts,
        tables.homes,
        counts,
        loans,
        entries,
        cuts,
        rank,
        *limits,
        ranks,
        words,
        tables.ranks_per_node,
        tables.ranks_per_node * tables.most_on_a_rank,
        tables.scratch,
    )
    return loans, entries, cuts


@triton.jit(do_not_specialize=["me", "least_excess", "least_rows", "deviations"])
def _plan_loans(
    starts: tl.tensor,
    homes: tl.tensor,
    counts: tl.tensor,
    loans: tl.tensor,
    entries: tl.tensor,
    cuts: tl.tensor,
    me: tl.tensor,
    least_excess: tl.tensor,
    least_rows: tl.tensor,
    deviations: tl.tensor,
    RANKS: tl.constexpr,
    WORDS: tl.constexpr,
    NODE: tl.constexpr,
    MOST_SLOTS: tl.constexpr,
    SCRATCH: tl.constexpr,
) -> None:
    """Its vectors run over the node's slots, over its ranks, which it calls members, or over its scratch slots."""
    follow_previous_kernel()
    first_rank = tl.program_id(0) * NODE
    first_slot = tl.load(starts + first_rank)
    end_slot = tl.load(starts + first_rank + NODE)
    slot = first_slot + padded_range(MOST_SLOTS)
    is_slot = slot < end_slot
    home = tl.load(homes + slot, is_slot, -1) - first_rank
    member = padded_range(NODE)
    member_start = tl.load(starts + first_rank + member, member < NODE, 0)
    member_end = tl.load(starts + first_rank + member + 1, member < NODE, 0)
    has_slots = member_start < member_end

    kept = tl.zeros(slot.shape, tl.int64)
    ahead = tl.zeros(slot.shape, tl.int64)
    load = tl.zeros(member.shape, tl.int64)
    digest = tl.load(counts + WORDS - 1)
    disagreements = digest ^ digest
    for sender in range(RANKS):
        offsets = counts + sender * WORDS
        count = tl.load(offsets + slot + 1, is_slot, 0) - tl.load(offsets + slot, is_slot, 0)
        kept += count
        ahead += tl.where(sender < me, count, 0)
        load += tl.load(offsets + member_end) - tl.load(offsets + member_start)
        disagreements |= tl.load(offsets + WORDS - 1) ^ digest
    mean = tl.cdiv(tl.sum(load), tl.maximum(tl.sum(has_slots.to(tl.int64)), 1))
    least = least_rows.to(tl.int64)

    # The entries are sorted by slot and then by their place in its queue. Each loan shifts those behind it.
    lane = padded_range(NODE * SCRATCH)
    lent = tl.full(lane.shape, -1, tl.int32)
    lent_end = tl.zeros(lane.shape, tl.int64)  # This counts from the first of this rank's assignments in the queue.
    lent_entry = tl.zeros(lane.shape, tl.int32)
    own_entry = slot + first_rank * SCRATCH
    used = tl.zeros(member.shape, tl.int32)
    is_uneven = (disagreements == 0) & (tl.max(load) - mean >= least_excess)
    goes_on = is_uneven
    while goes_on:
        most, lender = _largest(tl.where(has_slots, load, -1), member)
        negated_fewest, borrower = _largest(tl.where(has_slots & (used < SCRATCH), -load, -_HUGE), member)
        rows, busiest = _largest(tl.where(home == lender, kept, -1), slot)
        moved = tl.minimum(tl.maximum(tl.minimum(most - mean, mean + negated_fewest), least), rows)
        gap = most + negated_fewest
        goes_on = (moved >= least) & (gap >= 2 * least) & (gap * gap >= mean * deviations * deviations)
        if goes_on:
            is_new = lane == borrower * SCRATCH + _pick(used, member == borrower)
            lent_entry = tl.where(is_new, _pick(own_entry, slot == busiest) + 1, lent_entry + (lent >= busiest))
            lent_end = tl.where(is_new, rows - _pick(ahead, slot == busiest), lent_end)
            lent = tl.where(is_new, busiest, lent)
            own_entry += slot > busiest
            kept -= tl.where(slot == busiest, moved, 0)
            load += tl.where(member == borrower, moved, 0) - tl.where(member == lender, moved, 0)
            used += member == borrower

    my_offsets = counts + me * WORDS
    tl.store(entries + own_entry, slot + (first_rank + home) * SCRATCH, is_slot)
    tl.store(cuts + own_entry, _cut(my_offsets, slot, kept - ahead, is_slot), is_slot)

    # An unused scratch slot gets an entry too, which ends where the next node's slots begin.
    is_lane = lane < NODE * SCRATCH
    is_lent = lent >= 0
    unused_entry = end_slot + first_rank * SCRATCH + tl.sum(used) + tl.cumsum((~is_lent).to(tl.int32), 0) - 1
    entry = tl.where(is_lent, lent_entry, unused_entry)
    new_slot = tl.load(starts + first_rank + lane // SCRATCH + 1, is_lane, 0) + first_rank * SCRATCH + lane
    cut = tl.where(is_lent, _cut(my_offsets, lent, lent_end, is_lent), tl.load(my_offsets + end_slot))
    tl.store(loans + first_rank * SCRATCH + lane, tl.where(is_uneven, lent, _EVEN), is_lane)
    tl.store(entries + entry, tl.where(is_lent, new_slot, 0), is_lane)
    tl.store(cuts + entry, cut, is_lane)


@triton.jit
def _largest(values: tl.tensor, numbers: tl.tensor) -> tl.tuple:
    """The largest value, and the least of the `numbers` that have it."""
    value = tl.max(values)
    return value, tl.min(tl.where(values == value, numbers, 2**31 - 1))


@triton.jit
def _pick(values: tl.tensor, is_chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(is_chosen, values, 0))


@triton.jit
def _cut(offsets: tl.tensor, slot: tl.tensor, count: tl.tensor, is_present: tl.tensor) -> tl.tensor:
    """The position after the first `count` of a rank's assignments to `slot`, or after all of them."""
    start = tl.load(offsets + slot, is_present, 0)
    end = tl.load(offsets + slot + 1, is_present, 0)
    return tl.minimum(start + tl.maximum(count, 0), end).to(tl.int32)
