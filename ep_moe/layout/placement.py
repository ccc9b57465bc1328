"""The value that says where experts are. Routers and checkpoints speak of experts, and transports of its slots."""

import functools
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, SupportsIndex

import torch
from torch import Tensor

from ep_moe import files
from ep_moe.config import require_positive
from ep_moe.kernels.torch_ops.split import split_counts
from ep_moe.kernels.types import SplitTables
from ep_moe.layout.schedule import split_tables

VERSION = 1


@dataclass(frozen=True)
class Placement:
    """For each rank, the expert in each of its slots. An expert on several ranks is replicated.

    Attributes:
        experts: Every expert from 0 on appears at least once, and at most once a rank.
    """

    experts: Sequence[Sequence[int]]

    def __post_init__(self) -> None:
        try:
            experts = tuple(tuple(map(_whole_number, mine)) for mine in self.experts)
        except TypeError as error:
            raise ValueError(f"experts must hold a list of expert numbers for each rank: {error}") from error
        object.__setattr__(self, "experts", experts)
        present = {expert for mine in experts for expert in mine}
        if not present or min(present) < 0:
            raise ValueError("a placement needs at least one expert, and they are numbered from 0")
        if absent := set(range(len(present))) - present:
            raise ValueError(f"no rank holds expert {min(absent)}")
        for rank, mine in enumerate(experts):
            if len(set(mine)) < len(mine):
                raise ValueError(f"rank {rank} holds expert {Counter(mine).most_common(1)[0][0]} twice")

    @classmethod
    def contiguous(cls, num_experts: int, world_size: int, spare_slots: int = 0) -> Self:
        """The default blocks of experts. A spare slot holds a replica from the ranks that follow."""
        rows = []
        for rank, size in enumerate(slot_counts(num_experts, world_size, spare_slots)):
            first = block(num_experts, rank, world_size).start
            rows.append([(first + slot) % num_experts for slot in range(size)])
        return cls(rows)

    @functools.cached_property
    def num_experts(self) -> int:
        return 1 + max(expert for mine in self.experts for expert in mine)

    @property
    def world_size(self) -> int:
        return len(self.experts)

    @functools.cached_property
    def spare_slots(self) -> int:
        return sum(map(len, self.experts)) - self.num_experts

    def rank_loads(self, counts: Tensor | Sequence[int]) -> Tensor:
        """The rows that each rank computes, `[world_size]`, when all ranks' tokens together have these `counts [E]`."""
        counts = as_load(counts, "counts", self.num_experts)
        if (counts != counts.long()).any():
            raise ValueError("counts must be whole numbers")
        tables = SplitTables(*(table.to(counts.device) for table in self._tables))
        shares = split_counts(tables, counts.long(), self.world_size)
        return shares.new_zeros(self.world_size).index_add_(0, tables.ranks, shares)

    def save(self, path: files.FilePath) -> None:
        files.write_json(path, VERSION, "experts", self.experts)

    @classmethod
    def load(cls, path: files.FilePath) -> Self:
        _, experts = files.read_json(path, VERSION, ["experts"])
        with files.blaming(path):
            return cls(experts)

    @functools.cached_property
    def _tables(self) -> SplitTables:
        return split_tables(self.experts)


def holders(placement: Placement) -> list[dict[int, int]]:
    """For each expert, the ranks that hold it, in order, each with its index there."""
    found: list[dict[int, int]] = [{} for _ in range(placement.num_experts)]
    for rank, mine in enumerate(placement.experts):
        for index, expert in enumerate(mine):
            found[expert][rank] = index
    return found


def block(count: int, rank: int, world_size: int) -> range:
    """`rank`'s contiguous share of `count` things. If the split is uneven, the first ranks get one more."""
    share, extra = divmod(count, world_size)
    start = rank * share + min(rank, extra)
    return range(start, start + share + (rank < extra))


def count_nodes(world_size: int, ranks_per_node: int) -> int:
    require_positive(ranks_per_node=ranks_per_node)
    if world_size % ranks_per_node:
        raise ValueError(f"ranks_per_node={ranks_per_node} splits {world_size} ranks into nodes of unequal size")
    return world_size // ranks_per_node


def slot_counts(num_experts: int, world_size: int, spare_slots: int) -> list[int]:
    require_positive(num_experts=num_experts, world_size=world_size)
    most = num_experts * (world_size - 1)
    if isinstance(spare_slots, bool) or not isinstance(spare_slots, int) or not 0 <= spare_slots <= most:
        raise ValueError(
            f"spare_slots must be from 0 to {most}, with which all {world_size} ranks hold all {num_experts} experts, "
            f"not {spare_slots!r}"
        )
    return [len(block(num_experts + spare_slots, rank, world_size)) for rank in range(world_size)]


def as_load(values: object, name: str, num_experts: int | None = None) -> Tensor:
    """A tensor `[E]` of finite numbers that are not negative."""
    try:
        load = values if isinstance(values, Tensor) else torch.tensor(values, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be a list of numbers, one for each expert: {error}") from error
    if load.dim() != 1 or len(load) != (num_experts or len(load) or 1):
        raise ValueError(f"{name} must be [{num_experts or 'E'}], one for each expert, not {list(load.shape)}")
    if len(bad := (~(load.isfinite() & (load >= 0))).nonzero()):
        raise ValueError(f"{name} must be finite and not negative, but expert {int(bad[0])} has {load[bad[0]].item()}")
    return load.detach()


def _whole_number(value: SupportsIndex) -> int:
    if isinstance(value, bool):
        raise TypeError(f"{value} is not a number")
    return operator.index(value)
