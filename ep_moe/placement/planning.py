"""Choosing a placement from the experts' load. Pure: it moves no weights."""

import numpy as np
from numpy.typing import ArrayLike

from ep_moe.config import require_positive
from ep_moe.placement.layout import Placement, as_load, count_nodes, slot_counts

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
    _swap(table, piece, enough)
    return Placement([mine[mine >= 0].tolist() for mine in table])


def _count_copies(load: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Each spare slot goes to the expert whose pieces are largest. A replica that exists already has an edge."""
    present, copies = np.bincount(table[table >= 0], minlength=len(load)), np.ones(len(load), int)
    sizes = (table != _NO_SLOT).sum(1)
    # The most copies that the first so many experts can have between them, at one a rank.
    room = np.minimum(sizes, np.arange(1, len(load) + 1)[:, None]).sum(1)
    for _ in range(sizes.sum() - len(load)):
        for expert in np.argsort(-load / copies * np.where(copies < present, 1.25, 1), kind="stable"):
            copies[expert] += 1
            if (np.sort(copies)[::-1].cumsum() <= room).all():
                break
            copies[expert] -= 1
    return copies


def _fill(table: np.ndarray, copies: np.ndarray, piece: np.ndarray) -> None:
    """Take surplus replicas off the busiest ranks. Then place what is missing, largest first, on the idlest."""
    present = np.bincount(table[table >= 0], minlength=len(copies))
    for expert in np.repeat(np.arange(len(copies)), (present - copies).clip(0)):
        rank = np.where((table == expert).any(1), piece[table].sum(1), -1).argmax()
        table[rank, table[rank] == expert] = _EMPTY
    missing = np.repeat(np.arange(len(copies)), (copies - present).clip(0))
    totals, free = piece[table].sum(1), (table == _EMPTY).sum(1)
    for expert in missing[np.lexsort((-piece[missing], copies[missing] == 1))]:
        lacks = ~(table == expert).any(1)
        if not (lacks & (free > 0)).any():
            _make_room(table, lacks)
            totals, free = piece[table].sum(1), (table == _EMPTY).sum(1)
        rank = np.where(lacks & (free > 0), totals, np.inf).argmin()
        table[rank, (table[rank] == _EMPTY).argmax()] = expert
        totals[rank] += piece[expert]
        free[rank] -= 1


def _make_room(table: np.ndarray, wanted: np.ndarray) -> None:
    """Free a slot on one of the `wanted` ranks, by the shortest chain of moves that ends in a free slot."""
    chains: dict[int, list[tuple[int, int]]] = {rank: [] for rank in np.flatnonzero((table == _EMPTY).any(1))}
    queue = list(chains)
    for target in queue:
        movable = (table >= 0) & ~np.isin(table, table[target])
        for source in np.flatnonzero(movable.any(1)):
            if source not in chains:
                chains[source] = [*chains[target], (source, target)]
                queue.append(source)
    for source, target in chains[next(rank for rank in queue if wanted[rank])]:
        slot = ((table[source] >= 0) & ~np.isin(table[source], table[target])).argmax()
        table[target, (table[target] == _EMPTY).argmax()], table[source, slot] = table[source, slot], _EMPTY


def _swap(table: np.ndarray, piece: np.ndarray, enough: float) -> None:
    """Trade one of the busiest rank's experts for a lighter one, until its load is low `enough` or no trade helps."""
    for _ in range(table.size):
        pieces = piece[table]
        totals = pieces.sum(1)
        if totals[busiest := totals.argmax()] <= enough:
            return
        same = table[busiest][:, None, None] == table
        allowed = ~same.any(2, keepdims=True) & ~same.any(0) & (table >= 0)
        relief = pieces[busiest][:, None, None] - pieces
        peaks = np.where(allowed, np.maximum(totals[busiest] - relief, totals[:, None] + relief), np.inf)
        mine, rank, theirs = np.unravel_index(peaks.argmin(), peaks.shape)
        if peaks[mine, rank, theirs] > totals[busiest] - 1e-4:
            return
        table[busiest, mine], table[rank, theirs] = table[rank, theirs], table[busiest, mine]
