"""Choosing a slot for each assignment, when an expert may have several."""

import torch
from torch import Tensor

from ep_moe.kernels.checks import invalid_ids
from ep_moe.kernels.types import SplitTables


def split_counts(tables: SplitTables, counts: Tensor, ranks: int) -> Tensor:
    """How many of its expert's `counts [E]` each entry of `tables` takes.

    Replicas start with equal shares. Then pairs of them, round by round, level their two ranks' loads as far as their
    shares allow. That approaches the least possible peak, in integers, so every rank and backend gets the same.
    """
    _, experts, homes, copy, copies, lanes = tables.entries.long()
    shares = (counts[experts] + copies - 1 - copy) // copies
    if not len(tables.replicas):
        return shares
    share = shares[tables.replicas]
    load = shares.new_zeros(ranks).index_add_(0, homes, shares)[homes[tables.replicas]]
    for mate, trader in tables.rounds.long():
        given = (load - load[mate]).div(2, rounding_mode="trunc").clamp(-share[mate], share)
        share = share - given
        load = load - given[trader]
    return torch.where(lanes >= 0, share[lanes], shares)


def cut_groups(tables: SplitTables, offsets: Tensor, rank: int) -> Tensor:
    """Where each entry's part of `rank`'s sorted assignments ends, given every rank's `offsets [ranks, E + 1]`.

    An expert's assignments queue up rank by rank, and its replicas serve that queue in turn.
    """
    experts = tables.entries[1]
    counts = offsets.diff(dim=1)
    ends = split_counts(tables, counts.sum(0), len(offsets)).cumsum(0)
    ahead = offsets[:, :-1].sum(0) + counts[:rank].sum(0)
    return (offsets[rank, experts] + (ends - ahead[experts]).clamp(min=0).minimum(counts[rank, experts])).int()


def choose_slots(
    entries: Tensor, spare_slots: int, ids: Tensor, positions: Tensor | None, cuts: Tensor | None
) -> Tensor:
    """The slot for each of `ids [T, K]`, from the slots' `entries`, which are sorted by expert.

    With replicas, it needs the ids' sorted `positions`, and the `cuts` at which each entry's part of those ends.
    An id that names no expert names no slot: if too large, it grows by the number of spare slots.
    """
    index = ids if positions is None or cuts is None else torch.bucketize(positions, cuts, right=True)
    chosen = entries[index.clamp(0, len(entries) - 1)].to(ids.dtype)
    is_invalid = invalid_ids(ids, len(entries) - spare_slots)
    return torch.where(ids < 0, ids, torch.where(is_invalid, ids + spare_slots, chosen))
