"""What `expert_parallel` needs from a transport."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.config import require_positive
from ep_moe.kernels.types import Grouping
from ep_moe.placement import expert_block
from ep_moe.transport import handshake


class Delivery(NamedTuple):
    """What one dispatch brought to this rank's experts."""

    rows: Tensor  # [R, H] each token once, however many local experts it wants
    weights: Tensor  # [R, K]
    grouping: Grouping  # the slots of those rows, by local expert
    plan: Any  # what `combine` needs to send the results back


@dataclass
class Traffic:
    """Running totals of what this rank has sent."""

    assignments: int = 0  # (token, expert) pairs dispatched
    rows: int = 0  # the rows that carried them, those that stayed on this rank included
    bytes: int = 0  # to other ranks: rows and records, in dispatch, combine and their backward

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.assignments + other.assignments, self.rows + other.rows, self.bytes + other.bytes)


class Transport(ABC):
    """Moves tokens among the ranks of `group`. It keeps no per-call state, so layers may share one."""

    def __init__(self, num_experts: int, group: ProcessGroup) -> None:
        require_positive(num_experts=num_experts)
        if not isinstance(group, ProcessGroup):
            raise TypeError(f"group must be a process group, such as torch.distributed.group.WORLD, not {group!r}")
        self.num_experts = num_experts
        self.group = group
        self.local_experts = self.experts_on(group.rank())
        self.traffic = Traffic()

    def experts_on(self, rank: int) -> range:
        return expert_block(self.num_experts, rank, self.group.size())

    def global_ids(self, local: Tensor) -> Tensor:
        """The experts at these indices of this rank's weights."""
        return local + self.local_experts.start

    @abstractmethod
    def dispatch(self, ops: ModuleType, x: Tensor, ids: Tensor, weights: Tensor, needs_backward: bool) -> Delivery:
        """Send `x [T, H]` to the ranks of its experts `ids [T, K]`. Differentiable in `x` and `weights`."""

    @abstractmethod
    def combine(self, rows: Tensor, plan: Any) -> Tensor:
        """Return one row for each delivered row, and sum them by token: the adjoint of `dispatch`."""

    def check(self, device: torch.device, local_experts: int) -> None:
        """Raise unless a call on `device` with that many experts suits this transport."""
        if local_experts != len(self.local_experts):
            raise ValueError(
                f"this rank holds {len(self.local_experts)} of the {self.num_experts} experts, "
                f"but its weights have {local_experts}"
            )
        if self.group.name() == "nccl" and device.type != "cuda":
            raise ValueError(f"the group uses NCCL, but x is on {device}")

    @contextmanager
    def shared_errors(self, device: torch.device) -> Iterator[None]:
        """Wrap the work that precedes a dispatch, so that an error in it is raised on every rank."""
        try:
            yield
        except (TypeError, ValueError, RuntimeError) as error:
            handshake.refuse(self.group, device, error)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Share the group, which cannot be copied, so that a model can be."""
        twin = copy.copy(self)
        twin.traffic = Traffic()
        return twin
