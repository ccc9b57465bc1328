"""What moves a call's lent experts to their borrowers, and brings their gradients back."""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ep_moe.distributed.pending import Pending
from ep_moe.kernels.integers import power_of_two
from ep_moe.transport.borrowing.borrower import Borrower

# This adds the borrowers' gradients to those of a rank's own trained tensors. It takes the loans in the order of their
# borrowers, so that an expert with several gets the same bits in every run and from every courier.
Repayment = Callable[[Sequence[Tensor]], None]


class Courier(Protocol):
    """It serves one table of loans. All ranks lend and repay, in the same order."""

    @property
    def borrowed_count(self) -> int:
        """How many of this rank's scratch slots get an expert. The last ones may have no rows."""

    def lend(self, tensors: Sequence[Tensor]) -> Pending[list[Tensor]]:
        """Start to send the lent experts of `tensors [local slots, ...]`. The scratch slots' tensors will arrive."""

    def lend_and_join(self, tensors: Sequence[Tensor]) -> Pending[list[Tensor]]:
        """`lend` on a borrower with small experts. What arrives has all its slots, and a valid expert in each."""

    def repay(self, trained: Sequence[Tensor], gradients: Sequence[Tensor]) -> Pending[Repayment]:
        """Start to send the scratch slots' `gradients`, if any, to the owners of the `trained` tensors."""


class Loan(NamedTuple):
    lender: int
    expert: int  # This is the lender's local slot.
    borrower: int
    scratch_slot: int


def list_loans(borrower: Borrower, table: Tensor) -> list[Loan]:
    """The loans in a table from `plan_loans` that the host has, by borrower and then by scratch slot."""
    starts = borrower.slots.starts
    loans = []
    for rank, slots in enumerate(table.tolist()):
        for scratch_slot, slot in enumerate(slots):
            if slot >= 0:
                lender = bisect.bisect(starts, slot) - 1
                loans.append(Loan(lender, slot - starts[lender], rank, scratch_slot))
    return loans


def padded_count(borrower: Borrower, borrowed: int) -> int:
    """The GEMMs are compiled for each count of experts, so only a few counts are used."""
    return min(power_of_two(borrowed), borrower.scratch) if borrowed else 0


def is_transposed(tensor: Tensor) -> bool:
    """A borrowed matrix gets the orientation of the rank's own, so that the same kernels take both."""
    return tensor.dim() == 3 and tensor.stride(1) < tensor.stride(2)


def copyable(tensor: Tensor) -> Tensor:
    """torch cannot index or join fp8 on every device."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
