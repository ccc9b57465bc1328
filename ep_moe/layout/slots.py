"""A placement as one rank uses it: the slots' numbers, and their tables on the device."""

import itertools
import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe.kernels import Kernels
from ep_moe.kernels.memory import lasting_copy
from ep_moe.kernels.types import SECTIONS, SplitTables
from ep_moe.layout.placement import Placement, holders
from ep_moe.layout.schedule import split_tables


class Tables(NamedTuple):
    """The replicated experts are numbered in order. There are no more of them than spare slots."""

    split: SplitTables
    experts: Tensor  # [local slots]
    is_first_copy: Tensor  # [local slots]
    replica_numbers: Tensor  # [local slots], or -1
    replica_slots: Tensor  # [spare slots] each replicated expert's local slot, or -1

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return *self.split, *self[1:]


class Slots:
    """Numbered rank by rank, from 0 to `count`. Unless `movable`, slot `e` holds expert `e` for good."""

    def __init__(self, placement: Placement, rank: int, movable: bool) -> None:
        self.placement, self.rank, self.movable = placement, rank, movable
        self.holders, self.world_size = holders(placement), placement.world_size
        self._starts = tuple(itertools.accumulate(map(len, placement.experts), initial=0))
        self.count, self.local_count = self._starts[-1], len(self.on(rank))
        self.has_replicas = placement.spare_slots > 0
        # The ranks compare this to see that they began with one placement. A move keeps it: a CUDA graph may hold it.
        self.digest = zlib.crc32(repr(placement.experts).encode()) % 2**31
        self.most_on_a_rank = max(map(len, placement.experts))
        self.section_size = -(-self.most_on_a_rank // SECTIONS)  # waves are cut between these runs of a rank's slots
        self.sections = -(-self.most_on_a_rank // self.section_size)
        self._tables: dict[torch.device, Tables] = {}
        self._homes: dict[torch.device, Tensor] = {}

    def on(self, rank: int) -> range:
        return range(self._starts[rank], self._starts[rank + 1])

    def starts_of(self, sections: Iterable[int]) -> tuple[int, ...]:
        """The local slot at which each of these starts."""
        return tuple(min(section * self.section_size, self.local_count) for section in sections)

    def homes(self, device: torch.device) -> Tensor:
        """`[2, count]`: each slot's rank, and its index there."""
        if device not in self._homes:
            pairs = [(rank, index) for rank in range(self.world_size) for index in range(len(self.on(rank)))]
            self._homes[device] = lasting_copy(
                torch.tensor(pairs, dtype=torch.int32, device="cpu").T.contiguous(), device
            )
        return self._homes[device]

    def choose(self, ops: Kernels, ids: Tensor, gather: Callable[[Tensor], Tensor]) -> Tensor:
        """The slot that serves each of a call's `ids`. With replicas, all ranks' counts decide that."""
        if not self.movable:
            return ids
        split = self.tables(ids.device).split
        if not self.has_replicas:
            return ops.choose_slots(split, ids, None, None)
        _, positions, offsets, _ = ops.group_by_key(ids, self.placement.num_experts, strict=False)
        return ops.choose_slots(split, ids, positions, ops.cut_groups(split, gather(offsets), self.rank))

    def tables(self, device: torch.device) -> Tables:
        if device not in self._tables:
            entries, replicas, rounds, *local = (lasting_copy(table, device) for table in self._on_host().tensors)
            self._tables[device] = Tables(SplitTables(entries, replicas, rounds), *local)
        return self._tables[device]

    def move_to(self, placement: Placement) -> None:
        """In place, since a CUDA graph may hold the tables' addresses. Each rank keeps its number of slots."""
        self.placement, self.holders = placement, holders(placement)
        for tables in self._tables.values():
            for table, values in zip(tables.tensors, self._on_host().tensors, strict=True):
                table.copy_(values)

    def _on_host(self) -> Tables:
        mine = self.placement.experts[self.rank]
        replicated = [expert for expert, ranks in enumerate(self.holders) if len(ranks) > 1]
        numbers = {expert: number for number, expert in enumerate(replicated)}
        slots = [self.holders[expert].get(self.rank, -1) for expert in replicated]
        local = (
            mine,
            [min(self.holders[expert]) == self.rank for expert in mine],
            [numbers.get(expert, -1) for expert in mine],
            slots + [-1] * (self.placement.spare_slots - len(slots)),
        )
        tables = (torch.tensor(table, dtype=torch.int64, device="cpu") for table in local)
        return Tables(split_tables(self.placement.experts), *tables)
