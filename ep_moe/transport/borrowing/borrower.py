"""Planning a call's loans. A borrowed expert is a replica that lasts for one call, in a scratch slot."""

import functools
from typing import Literal

import torch
from torch import Tensor

from ep_moe.config import Borrow
from ep_moe.kernels import Kernels
from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.types import LoanTables
from ep_moe.layout.placement import Placement
from ep_moe.layout.slots import Slots
from ep_moe.transport.borrowing import rule
from ep_moe.transport.borrowing.rule import ExpertSize, Terms
from ep_moe.transport.constants import constant

_LEAST_SCRATCH = 2
_MOST_JOINED_BYTES = 2**26  # An H100 copies this much in about 50 µs.
_MOST_SLOTS_ON_A_NODE = 4096  # One program of the planning kernel holds a node's counts.


class Borrower:
    """What a transport needs in order to borrow within nodes of `ranks_per_node` consecutive ranks. It has no state.

    Attributes:
        is_automatic: Whether it borrows only where that pays.
        scratch: The scratch slots of each rank. They suffice even if all tokens take the experts of one rank.
        node: The ranks with which this one trades.
    """

    def __init__(self, setting: Literal["auto", True], slots: Slots, ranks_per_node: int) -> None:
        self.is_automatic = setting == "auto"
        self.slots = slots
        self.ranks_per_node = ranks_per_node
        self.scratch = max(cdiv(slots.most_on_a_rank, ranks_per_node), _LEAST_SCRATCH)
        first = slots.rank - slots.rank % ranks_per_node
        self.node = range(first, first + ranks_per_node)

    @functools.cached_property
    def slots_with_scratch(self) -> Slots:
        """Each rank's own slots, and then its scratch slots."""
        starts = [start + rank * self.scratch for rank, start in enumerate(self.slots.starts)]
        return Slots(Placement(list(map(range, starts, starts[1:]))), self.slots.rank)

    def serves(self, device: torch.device) -> bool:
        return not self.is_automatic or rule.pays_on(device)

    def terms(self, size: ExpertSize, top_k: int, device: torch.device) -> Terms:
        return rule.paying_terms(size, top_k, device) if self.is_automatic else rule.free_terms(size)

    def has_small_experts(self, terms: Terms) -> bool:
        """Whether copying a rank's own experts takes a GPU less time than a second set of launches. All ranks agree."""
        return self.slots.most_on_a_rank * sum(terms.weight_bytes) <= _MOST_JOINED_BYTES

    def choose(
        self, ops: Kernels, ids: Tensor, positions: Tensor, counts: Tensor, terms: Terms
    ) -> tuple[Tensor, Tensor]:
        """The slot among `slots_with_scratch` for each of `ids`, and the table of loans.

        `positions` sort the ids, and `counts` is every rank's message, as `plan_loans` takes them.
        """
        slots = self.slots
        device = ids.device
        starts = constant(slots.starts, device)
        tables = LoanTables(starts, slots.homes[device], self.ranks_per_node, slots.most_on_a_rank, self.scratch)
        loans, entries, cuts = ops.plan_loans(tables, counts, slots.rank, terms.limits)
        return ops.choose_slots(entries, loans.numel(), ids, positions, cuts), loans


def make_borrower(setting: Borrow, slots: Slots, ranks_per_node: int) -> Borrower | None:
    """None if the transport never borrows."""
    if not setting or ranks_per_node == 1:
        return None
    slots_on_a_node = ranks_per_node * slots.most_on_a_rank
    if slots_on_a_node <= _MOST_SLOTS_ON_A_NODE:
        return Borrower(setting, slots, ranks_per_node)
    if setting == "auto":
        return None
    raise ValueError(f"borrow=True takes at most {_MOST_SLOTS_ON_A_NODE} experts on a node, not {slots_on_a_node}")
