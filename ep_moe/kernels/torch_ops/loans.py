"""Choosing which experts the busiest ranks lend for one call."""

from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.types import LoanLimits, LoanTables
from ep_moe.kernels.types.routing import EVEN


class _Loan(NamedTuple):
    slot: int
    borrower: int
    scratch_slot: int
    end: int  # The borrower serves the slot's queue from the end of the next loan, or of the owner's part, up to here.


def plan_loans(tables: LoanTables, counts: Tensor, rank: int, limits: LoanLimits) -> tuple[Tensor, Tensor, Tensor]:
    """Even out each node's ranks. The arithmetic is in integers, so every rank and backend finds the same.

    A row of `counts [ranks, any]` starts with that rank's offsets for all `S` slots. It ends with a digest, and all
    nodes count as even unless all digests are equal.

    Returns `loans [ranks, scratch]`, with the slot that each scratch slot copies, or -1, or `EVEN`. Then come the
    `entries` and the `cuts` for `choose_slots` on this `rank`, in whose numbers each rank's scratch slots follow
    its own.
    """
    starts = tables.starts.tolist()
    homes = tables.homes[0].tolist()
    scratch = tables.scratch
    offsets = counts[:, : len(homes) + 1].long()
    by_sender = offsets.diff(dim=1)
    kept = by_sender.sum(0).tolist()
    is_agreed = bool((counts[:, -1] == counts[0, -1]).all())

    table = torch.full((len(counts), scratch), -1, dtype=torch.int32, device="cpu")
    entries: list[tuple[int, int, int]] = []  # Each has its new slot, the slot of its queue, and its end in that.
    for first in range(0, len(counts), tables.ranks_per_node):
        node = range(first, first + tables.ranks_per_node)
        loans = _even_out(kept, starts, node, scratch, limits) if is_agreed else None
        if loans is None:
            table[first : node.stop] = EVEN
            loans = []
        parts = [(slot + homes[slot] * scratch, slot, kept[slot]) for slot in range(starts[first], starts[node.stop])]
        for slot, borrower, scratch_slot, end in loans:
            table[borrower, scratch_slot] = slot
            parts.append((starts[borrower + 1] + borrower * scratch + scratch_slot, slot, end))
        parts.sort(key=lambda part: part[1:])
        # An unused scratch slot gets an entry too, which ends where the next node's slots begin.
        entries += parts + [(0, starts[node.stop], 0)] * (len(node) * scratch - len(loans))

    # A slot's assignments queue up rank by rank.
    new_slots, queues, ends = torch.tensor(entries, device=counts.device).T
    by_sender = torch.nn.functional.pad(by_sender, (0, 1))
    ahead = by_sender[:rank].sum(0)
    cuts = offsets[rank, queues] + (ends - ahead[queues]).clamp(min=0).minimum(by_sender[rank, queues])
    return table.to(counts.device), new_slots.int(), cuts.int()


def _even_out(kept: list[int], starts: list[int], node: range, scratch: int, limits: LoanLimits) -> list[_Loan] | None:
    """Move rows of the fullest rank's busiest expert to the emptiest rank, over and over. This lowers `kept`.

    None if the node lacks the `least_excess`.
    """
    loads = {rank: sum(kept[starts[rank] : starts[rank + 1]]) for rank in node if starts[rank] < starts[rank + 1]}
    mean = cdiv(sum(loads.values()), len(loads) or 1)
    least_excess, least_rows, deviations = limits
    if max(loads.values(), default=0) - mean < least_excess:
        return None
    used = dict.fromkeys(loads, 0)
    loans = []
    while have_room := [rank for rank in loads if used[rank] < scratch]:
        lender = max(loads, key=loads.__getitem__)
        borrower = min(have_room, key=loads.__getitem__)
        slot = max(range(starts[lender], starts[lender + 1]), key=kept.__getitem__)
        # The move brings one of the two ranks to the mean, or past it if less would not pay.
        moved = min(max(min(loads[lender] - mean, mean - loads[borrower]), least_rows), kept[slot])
        gap = loads[lender] - loads[borrower]
        if moved < least_rows or gap < 2 * least_rows or gap**2 < deviations**2 * mean:
            break
        loans.append(_Loan(slot, borrower, used[borrower], kept[slot]))
        kept[slot] -= moved
        loads[lender] -= moved
        loads[borrower] += moved
        used[borrower] += 1
    return loans
