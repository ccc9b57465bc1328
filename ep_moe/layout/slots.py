"""A placement as one rank uses it: the slots' numbers, and their tables on the device."""

import itertools
import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe.kernels import Kernels
from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.memory import lasting_copy
from ep_moe.kernels.types import SECTIONS, SplitTables
from ep_moe.layout.placement import Placement, holders
from ep_moe.layout.schedule import split_tables


class Tables(NamedTuple):
    """The replicated experts are numbered in order. There are no more of them than spare slots."""

    split: SplitTables
    experts: Tensor  # [local slots]
    is_first_copy: Tensor  # [local slots]
    replica_numbers: Tensor  # [local slots], or -1 for an expert with one copy
    replica_slots: Tensor  # [spare slots] each replicated expert's local slot, or -1

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return *self.split, self.experts, self.is_first_copy, self.replica_numbers, self.replica_slots


class Homes(dict[torch.device, Tensor]):
    """`[2, slots]`: each slot's rank, and its index on that rank. A device gets its copy on first use."""

    def __init__(self, slots_per_rank: list[int]) -> None:
        self._slots_per_rank = slots_per_rank

    def __missing__(self, device: torch.device) -> Tensor:
        pairs = [(rank, index) for rank, count in enumerate(self._slots_per_rank) for index in range(count)]
        on_host = torch.tensor(pairs, dtype=torch.int32, device="cpu").T.contiguous()
        self[device] = lasting_copy(on_host, device)
        return self[device]


class Slots:
    """The places for experts, numbered rank by rank from 0 to `count`."""

    def __init__(self, placement: Placement, rank: int) -> None:
        slots_per_rank = [len(experts) for experts in placement.experts]
        self.placement = placement
        self.holders = holders(placement)
        self.rank = rank
        self.world_size = placement.world_size
        self.count = sum(slots_per_rank)
        self.local_count = slots_per_rank[rank]
        self.most_on_a_rank = max(slots_per_rank)
        self.homes = Homes(slots_per_rank)
        # The ranks compare this to see that they began with one placement. A move keeps it: a CUDA graph may hold it.
        self.digest = zlib.crc32(repr(placement.experts).encode()) % 2**31
        # A section is a run of a rank's slots. Waves are cut between sections.
        self.section_size = cdiv(self.most_on_a_rank, SECTIONS)
        self.sections = cdiv(self.most_on_a_rank, self.section_size)
        self.starts = tuple(itertools.accumulate(slots_per_rank, initial=0))
        self._tables: dict[torch.device, Tables] = {}

    def on(self, rank: int) -> range:
        return range(self.starts[rank], self.starts[rank + 1])

    def starts_of(self, sections: Iterable[int]) -> tuple[int, ...]:
        """The local slot at which each of these sections starts."""
        return tuple(min(section * self.section_size, self.local_count) for section in sections)

    def choose(self, ops: Kernels, ids: Tensor, gather: Callable[[Tensor], Tensor]) -> Tensor:
        """The slot that serves each of a call's `ids`. With replicas, all ranks' counts decide that."""
        split = self.tables(ids.device).split
        spare_slots = self.placement.spare_slots
        if not spare_slots:
            return ops.choose_slots(split.entries[0], 0, ids, None, None)
        grouping = ops.group_by_key(ids, self.placement.num_experts, strict=False)
        cuts = ops.cut_groups(split, gather(grouping.offsets), self.rank)
        return ops.choose_slots(split.entries[0], spare_slots, ids, grouping.positions, cuts)

    def tables(self, device: torch.device) -> Tables:
        if device not in self._tables:
            entries, replicas, rounds, *local = (lasting_copy(table, device) for table in self._on_host().tensors)
            self._tables[device] = Tables(SplitTables(entries, replicas, rounds), *local)
        return self._tables[device]

    def move_to(self, placement: Placement) -> None:
        """The tables change in place, since a CUDA graph may hold their addresses."""
        self.placement = placement
        self.holders = holders(placement)
        for tables in self._tables.values():
            for table, values in zip(tables.tensors, self._on_host().tensors, strict=True):
                table.copy_(values)

    def _on_host(self) -> Tables:
        mine = self.placement.experts[self.rank]
        replicated = [expert for expert, ranks in enumerate(self.holders) if len(ranks) > 1]
        numbers = {expert: number for number, expert in enumerate(replicated)}
        slots = [self.holders[expert].get(self.rank, -1) for expert in replicated]
        return Tables(
            split=split_tables(self.placement.experts),
            experts=_table(mine),
            is_first_copy=_table(min(self.holders[expert]) == self.rank for expert in mine),
            replica_numbers=_table(numbers.get(expert, -1) for expert in mine),
            replica_slots=_table(slots + [-1] * (self.placement.spare_slots - len(slots))),
        )


def _table(values: Iterable[int]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int64, device="cpu")
