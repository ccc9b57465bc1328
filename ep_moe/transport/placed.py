"""A transport's placement, with its tables on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe.kernels.memory import lasting_copy
from ep_moe.kernels.types import SplitTables
from ep_moe.placement.layout import Placement


class Tables(NamedTuple):
    """The replicated experts are numbered in order. There are no more of them than spare slots."""

    split: SplitTables
    experts: Tensor  # [local slots]
    is_first_copy: Tensor  # [local slots]
    replica_numbers: Tensor  # [local slots], or -1
    replica_slots: Tensor  # [spare slots] each replicated expert's local slot, or -1

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return *self.split, *self[1:]  # type: ignore[return-value]


class Placed:
    def __init__(self, placement: Placement, rank: int) -> None:
        self.placement, self.rank = placement, rank
        self.counting_on: torch.device | None = None  # once the ranks have agreed to exchange counts in every call
        self._tables: dict[torch.device, Tables] = {}

    def tables(self, device: torch.device) -> Tables:
        if device not in self._tables:
            entries, replicas, rounds, *local = (lasting_copy(table, device) for table in self._on_host().tensors)
            self._tables[device] = Tables(SplitTables(entries, replicas, rounds), *local)
        return self._tables[device]

    def replace(self, placement: Placement) -> None:
        """In place, since a CUDA graph may hold the tables' addresses. Each rank keeps its number of slots."""
        self.placement = placement
        for tables in self._tables.values():
            for table, values in zip(tables.tensors, self._on_host().tensors, strict=True):
                table.copy_(values)

    def _on_host(self) -> Tables:
        placement, holders = self.placement, self.placement._holders
        mine, replicated = placement.experts[self.rank], [e for e, ranks in enumerate(holders) if len(ranks) > 1]
        numbers = {expert: number for number, expert in enumerate(replicated)}
        slots = [holders[expert].get(self.rank, -1) for expert in replicated]
        tables = (
            mine,
            [min(holders[expert]) == self.rank for expert in mine],
            [numbers.get(expert, -1) for expert in mine],
            slots + [-1] * (placement.spare_slots - len(slots)),
        )
        return Tables(placement._tables, *(torch.tensor(table, dtype=torch.int64, device="cpu") for table in tables))
