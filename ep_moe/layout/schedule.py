"""Turning a placement into the tables with which the kernels split a batch over its replicas."""

import itertools
from collections.abc import Sequence

import torch

from ep_moe.kernels.types import SplitTables

_ROUNDS = 64


def split_tables(experts: Sequence[Sequence[int]]) -> SplitTables:
    """Their shapes depend only on the numbers of experts and slots, so a new placement can overwrite them."""
    slots = [(expert, rank) for rank, mine in enumerate(experts) for expert in mine]
    order = sorted(range(len(slots)), key=slots.__getitem__)
    groups = [list(group) for _, group in itertools.groupby(range(len(order)), lambda entry: slots[order[entry]][0])]
    replicas = [entry for group in groups if len(group) > 1 for entry in group]
    lane_of = {entry: lane for lane, entry in enumerate(replicas)}
    columns = [
        (order[entry], *slots[order[entry]], copy, len(group), lane_of.get(entry, -1))
        for group in groups
        for copy, entry in enumerate(group)
    ]
    lanes = 2 * (len(slots) - len(groups))
    pairs = [(lane_of[a], lane_of[b]) for group in groups for a, b in itertools.combinations(group, 2)]
    rounds = _rounds(pairs, [slots[order[entry]][1] for entry in replicas], lanes)
    tables = list(zip(*columns, strict=True)), replicas + [0] * (lanes - len(replicas)), rounds
    return SplitTables(*(torch.tensor(table, dtype=torch.int32, device="cpu") for table in tables))


def _rounds(pairs: list[tuple[int, int]], rank_of: list[int], lanes: int) -> list[tuple[list[int], list[int]]]:
    """In each, a rank takes part in one pair at most. Those that have waited longest go first."""
    rounds = []
    for _ in range(_ROUNDS if pairs else 0):
        mates, waiting, served = list(range(lanes)), [], []
        trader: dict[int, int] = {}
        for a, b in pairs:
            if rank_of[a] in trader or rank_of[b] in trader:
                waiting.append((a, b))
            else:
                trader[rank_of[a]], trader[rank_of[b]], mates[a], mates[b] = a, b, b, a
                served.append((a, b))
        pairs = waiting + served
        traders = [trader.get(rank, lane) for lane, rank in enumerate(rank_of)]
        rounds.append((mates, traders + list(range(len(traders), lanes))))
    return rounds
