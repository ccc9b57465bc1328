"""Assignments in sorted order, and rows that wait for their sum."""

from typing import NamedTuple

import torch
from torch import SymInt, Tensor


class Grouping(NamedTuple):
    """Assignments sorted by expert, or by any other key. All tensors are int32."""

    assignments: Tensor  # [A] the assignment at each sorted position, undefined from `offsets[-1]` on
    positions: Tensor  # [T, K] the sorted position of each assignment, or -1
    offsets: Tensor  # [E + 1] the position at which each group starts
    headroom: float = 1  # `A` divided by the number of assignments that even routing would bring

    @property
    def top_k(self) -> int:
        return self.positions.shape[1]

    def of_sorted_rows(self) -> "Grouping":
        """The same groups, for rows that are in sorted order already."""
        order = torch.arange(len(self.assignments), dtype=torch.int32, device=self.assignments.device)
        return Grouping(order, order[:, None], self.offsets, self.headroom)

    @classmethod
    def empty(cls, like: Tensor, length: int | SymInt, tokens: int | SymInt, top_k: int, groups: int) -> "Grouping":
        assignments = like.new_empty((length,), dtype=torch.int32)
        positions = assignments.new_empty((tokens, top_k))
        offsets = assignments.new_empty(groups + 1)
        return cls(assignments, positions, offsets)


class UnreducedRows(NamedTuple):
    """The arguments of `sum_rows`. A transport makes the sums itself, so that it can write them where they must go."""

    rows: Tensor  # [A, width]
    positions: Tensor  # [T, K]
    weights: Tensor | None = None  # [T, K]
