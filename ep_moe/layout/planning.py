"""Choosing a placement from the experts' load. Pure: it moves no weights."""

import heapq
from collections import defaultdict

import numpy as np
from numpy.typing import ArrayLike

from ep_moe.config import require_positive
from ep_moe.layout.placement import Placement, as_load, count_nodes, slot_counts
from ep_moe.layout.trading import level_ranks

_WORTH_MOVING = 0.01  # of a rank's mean load
_EMPTY, _NO_SLOT = -1, -2


def plan_placement(
    load: ArrayLike,
    world_size: int,
    spare_slots: int = 0,
    *,
    current: Placement | None = None,
    ranks_per_node: int | None = None,
    num_groups: int | None = None,
) -> Placement:
    """Spread the experts so that the ranks' loads are even, with replicas of the hot ones in `spare_slots` more slots.

    Args:
        load: How busy each expert is, `[E]`, in any unit.
        world_size: The number of ranks. They get equal numbers of slots, or the first ones one more.
        spare_slots: Of all ranks together.
        current: The placement in use, whose ranks keep their numbers of slots. Experts then stay where they are,
            unless moving them takes about 1% off the busiest rank.
        ranks_per_node: Keep each group of experts, with its replicas, on as few nodes of this size as can hold it.
        num_groups: Equal blocks of experts that are chosen together, as in `RouterConfig`. By default, one a node.
    """
    load = as_load(load, "load").double().cpu().numpy()
    sizes = slot_counts(len(load), world_size, spare_slots)
    load = load / load.max() if load.any() else np.ones_like(load)
    load *= world_size / load.sum()  # so that a rank's mean is 1
    if ranks_per_node is not None:
        if current is not None:
            raise ValueError("a plan by nodes starts afresh; leave out current or ranks_per_node")
        return _by_nodes(load, world_size, spare_slots, ranks_per_node, num_groups)
    if num_groups is not None:
        raise ValueError("num_groups needs ranks_per_node, which says where a group may lie")
    if current is None:
        return _arrange(load, [[_EMPTY] * size for size in sizes], enough=1)
    found = current.num_experts, current.world_size, current.spare_slots
    if found != (len(load), world_size, spare_slots):
        wanted = f"{len(load)}, {world_size} and {spare_slots}"
        raise ValueError("current has {} experts, {} ranks and {} spare slots, not {}".format(*found, wanted))
    enough = _peak(_arrange(load, [[_EMPTY] * len(mine) for mine in current.experts], 1), load) + _WORTH_MOVING
    if (peak := _peak(current, load)) <= enough:
        return current
    changed = _arrange(load, [list(mine) for mine in current.experts], enough)
    return changed if _peak(changed, load) < peak - _WORTH_MOVING / 2 else current


def _by_nodes(load: np.ndarray, ranks: int, spare_slots: int, ranks_per_node: int, groups: int | None) -> Placement:
    """Spread whole groups over zones, and then plan each zone. That is a node, or the nodes that one group needs."""
    nodes = count_nodes(ranks, ranks_per_node)
    groups = nodes if groups is None else groups
    require_positive(num_groups=groups)
    if len(load) % groups or max(groups, nodes) % (zones := min(groups, nodes)):
        raise ValueError(f"{len(load)} experts in {groups} groups do not spread evenly over {nodes} nodes")
    if spare_slots % zones:
        raise ValueError(f"spare_slots must be a multiple of {zones}, so that the nodes are alike, not {spare_slots}")
    members, placed = np.arange(len(load)).reshape(groups, -1), []
    for in_zone in plan_placement(load[members].sum(1), zones).experts:
        experts = members[list(in_zone)].flatten()
        plan = plan_placement(load[experts], ranks // zones, spare_slots // zones)
        placed += [experts[list(mine)].tolist() for mine in plan.experts]
    return Placement(placed)


def _peak(placement: Placement, load: np.ndarray) -> float:
    return int(placement.rank_loads((load * 2**24).round()).max()) / 2**24


def _arrange(load: np.ndarray, start: list[list[int]], enough: float) -> Placement:
    """Plan for equal shares among an expert's replicas, which leaves a batch's split room to go either way."""
    width = max(map(len, start))
    table = np.array([mine + [_NO_SLOT] * (width - len(mine)) for mine in start])
    copies = _count_copies(load, table)
    piece = np.append(load / copies, [0, 0])  # also for the two negative marks
    _fill(table, copies, piece)
    level_ranks(table, piece, enough)
    return Placement([mine[mine >= 0].tolist() for mine in table])


def _count_copies(load: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Each spare slot goes to the expert whose pieces are largest. A replica that exists already has an edge."""
    present = np.bincount(table[table >= 0], minlength=len(load))
    copies = np.ones(len(load), int)
    sizes = np.sort((table != _NO_SLOT).sum(1))
    # A rank holds an expert once. So for each k, the copies past each expert's k-th must fit on all ranks but the k
    # largest. `room[k]` is how many more of those fit.
    room = np.append(sizes.cumsum()[::-1], 0)
    room[0] -= len(load)

    def entry(expert: int) -> tuple[float, int]:
        return -load[expert] / copies[expert] * (1.25 if copies[expert] < present[expert] else 1), expert

    queue = [entry(expert) for expert in range(len(load))]
    heapq.heapify(queue)
    while room[0]:
        _, expert = heapq.heappop(queue)
        needed = room[: copies[expert] + 1]
        if needed.all():  # otherwise it leaves the queue, since room only shrinks
            needed -= 1
            copies[expert] += 1
            heapq.heappush(queue, entry(expert))
    return copies


def _fill(table: np.ndarray, copies: np.ndarray, piece: np.ndarray) -> None:
    """Take surplus replicas off the busiest ranks. Then place what is missing, largest first, on the idlest."""
    present = np.bincount(table[table >= 0], minlength=len(copies))
    ledger = _Ledger(table, piece)
    for expert in np.repeat(np.arange(len(copies)), (present - copies).clip(0)):
        ledger.remove(expert, max(ledger.holders[expert], key=ledger.totals.__getitem__))
    missing = np.repeat(np.arange(len(copies)), (copies - present).clip(0))
    for expert in missing[np.lexsort((-piece[missing], copies[missing] == 1))]:
        lacks = np.ones(len(table), bool)
        lacks[list(ledger.holders[expert])] = False
        if not (lacks & (ledger.free > 0)).any():
            _make_room(ledger, lacks)
        ledger.add(expert, int(np.where(lacks & (ledger.free > 0), ledger.totals, np.inf).argmin()))


class _Ledger:
    """A table's sums and indices, so that changing one slot does not search the whole table."""

    def __init__(self, table: np.ndarray, piece: np.ndarray) -> None:
        self.table = table
        self.piece = piece
        self.totals = piece[table].sum(1)
        self.free = (table == _EMPTY).sum(1)
        self.empty_slots = [np.flatnonzero(mine == _EMPTY)[::-1].tolist() for mine in table]
        self.holders: defaultdict[int, dict[int, int]] = defaultdict(dict)  # each expert's ranks, with its slot there
        for rank, slot in np.argwhere(table >= 0).tolist():
            self.holders[table[rank, slot]][rank] = slot

    def add(self, expert: int, rank: int) -> None:
        slot = self.holders[expert][rank] = self.empty_slots[rank].pop()
        self.table[rank, slot] = expert
        self.totals[rank] += self.piece[expert]
        self.free[rank] -= 1

    def remove(self, expert: int, rank: int) -> None:
        slot = self.holders[expert].pop(rank)
        self.empty_slots[rank].append(slot)
        self.table[rank, slot] = _EMPTY
        self.totals[rank] -= self.piece[expert]
        self.free[rank] += 1


def _make_room(ledger: _Ledger, wanted: np.ndarray) -> None:
    """Free a slot on one of the `wanted` ranks, by the shortest chain of moves that ends in a free slot."""
    table = ledger.table
    chains: dict[int, list[tuple[int, int]]] = {rank: [] for rank in np.flatnonzero(ledger.free)}
    queue = list(chains)
    for target in queue:
        movable = (table >= 0) & ~np.isin(table, table[target])
        for source in np.flatnonzero(movable.any(1)):
            if source not in chains:
                chains[source] = [*chains[target], (source, target)]
                queue.append(source)
    for source, target in chains[next(rank for rank in queue if wanted[rank])]:
        slot = ((table[source] >= 0) & ~np.isin(table[source], table[target])).argmax()
        expert = table[source, slot]
        ledger.remove(expert, source)
        ledger.add(expert, target)
