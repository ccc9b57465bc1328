"""A courier over a link. The owner writes a lent expert straight into the memory from which the borrower's GEMMs read.

The copies follow the pass's rows on the link's stream, so they take no further SM.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe.distributed.pending import Pending
from ep_moe.kernels.types import Copy, Target
from ep_moe.transport.borrowing.borrower import Borrower
from ep_moe.transport.borrowing.courier import Loan, Repayment, copyable, is_transposed, padded_count
from ep_moe.transport.borrowing.rule import Terms
from ep_moe.transport.streaming.link import Link
from ep_moe.transport.streaming.memory import Room, aligned
from ep_moe.transport.traffic import Traffic

# A pass has these two lists of copies.
_LENDING = 1
_REPAYING = 2


class _Area(NamedTuple):
    """The place in every rank's `loans` for one tensor of several experts."""

    offset: int
    bytes_per_expert: int


class Move(NamedTuple):
    expert: int  # This counts in the tensors that are sent.
    target: Target


class StreamedCourier:
    """A `Courier` for a call with these `terms`. Its methods belong to a pass whose rows stream, after the dispatch.

    If the experts are small, each area has room for the rank's own, just before its scratch slots.

    Attributes:
        room: What the link's buffers must hold. All ranks find the same.
        first_scratch: The first scratch slot's place in the weights' areas.
    """

    def __init__(self, link: Link, borrower: Borrower, traffic: Traffic, loans: Sequence[Loan], terms: Terms) -> None:
        self._link = link
        self._traffic = traffic
        self._scratch = borrower.scratch
        self.first_scratch = borrower.slots.most_on_a_rank if borrower.has_small_experts(terms) else 0
        self._lendings: list[Move] = []
        self._repayments: list[Move] = []
        self._borrowers = 0  # These two are sets of ranks, as bits.
        self._lenders = 0
        loans_of: Counter[int] = Counter()
        for loan in loans:
            if loan.lender == link.rank:
                self._lendings.append(Move(loan.expert, Target(loan.borrower, self.first_scratch + loan.scratch_slot)))
                self._borrowers |= 1 << loan.borrower
            if loan.borrower == link.rank:
                self._repayments.append(Move(loan.scratch_slot, Target(loan.lender, loans_of[loan.lender])))
                self._lenders |= 1 << loan.lender
            loans_of[loan.lender] += 1
        self._used_scratch = len(self._repayments)
        self.borrowed_count = padded_count(borrower, self._used_scratch)
        self._weight_areas, end = _lay_out(terms.weight_bytes, self.first_scratch + self._scratch, 0)
        self._gradient_areas, end = _lay_out(terms.gradient_bytes, max(loans_of.values()), end)
        self.room = Room(0, 0, 0, 0, end)

    def lend(self, tensors: Sequence[Tensor]) -> Pending[list[Tensor]]:
        return self._lend(tensors, 0, self.borrowed_count)

    def lend_and_join(self, tensors: Sequence[Tensor]) -> Pending[list[Tensor]]:
        return self._lend(tensors, tensors[0].shape[0], self._scratch)

    def repay(self, trained: Sequence[Tensor], gradients: Sequence[Tensor]) -> Pending[Repayment]:
        arrival = self._send(gradients, self._gradient_areas, self._repayments, _REPAYING, self._borrowers)
        return arrival.then(lambda _: self._add)

    def _lend(self, tensors: Sequence[Tensor], own: int, scratch: int) -> Pending[list[Tensor]]:
        """That many of the rank's `own` experts arrive, and of its `scratch` slots. One launch makes all the copies."""
        rank = self._link.rank
        first = self.first_scratch - own
        moves = list(self._lendings)
        if own:
            moves.append(Move(0, Target(rank, first, own)))
        for unused in range(self._used_scratch, scratch):  # Stale bytes might not be a valid expert.
            moves.append(Move(0, Target(rank, self.first_scratch + unused)))
        arrival = self._send(tensors, self._weight_areas, moves, _LENDING, self._lenders)
        return arrival.then(lambda _: self._arrived(tensors, first, own + scratch))

    def _send(
        self, tensors: Sequence[Tensor], areas: Sequence[_Area], moves: Sequence[Move], count: int, senders: int
    ) -> Pending[None]:
        """Ranks may differ in their tensors' strides, so an expert always travels contiguous."""
        if not moves:
            return self._link.send_copies((), (), count, senders)
        experts, targets = zip(*moves, strict=True)
        sent = sum([target.peer != self._link.rank for target in targets])
        copies = []
        for tensor, (offset, size) in zip(tensors, areas, strict=True):
            if tensor.is_contiguous():
                copies.append(Copy(tensor, experts, offset, size))
            else:
                copies.append(Copy(*_gathered(tensor, moves), offset, size))
            self._traffic.bytes += sent * size
        return self._link.send_copies(copies, targets, count, senders)

    def _arrived(self, like: Sequence[Tensor], first: int, count: int) -> list[Tensor]:
        """That many places of each area, from the `first` on."""
        if not count:
            return []
        tensors = []
        for own, (offset, size) in zip(like, self._weight_areas, strict=True):
            tensor = self._link.loan_view(offset + first * size, (count, *own.shape[1:]), own.dtype)
            tensors.append(tensor.mT.contiguous().mT if is_transposed(own) else tensor)
        return tensors

    def _add(self, gradients: Sequence[Tensor]) -> None:
        """One launch takes many loans, but no expert twice."""
        if not self._borrowers:
            return
        places_by_expert: dict[int, list[int]] = {}
        for place, lending in enumerate(self._lendings):
            places_by_expert.setdefault(lending.expert, []).append(place)
        for turn in itertools.zip_longest(*places_by_expert.values()):
            places = [place for place in turn if place is not None]
            totals = []
            terms = []
            for gradient, (offset, size) in zip(gradients, self._gradient_areas, strict=True):
                shape = gradient.shape[1:]
                totals += [gradient[self._lendings[place].expert] for place in places]
                terms += [self._link.loan_view(offset + place * size, shape, gradient.dtype) for place in places]
            torch._foreach_add_(totals, terms)


@functools.cache
def _lay_out(sizes: tuple[int, ...], experts: int, start: int) -> tuple[tuple[_Area, ...], int]:
    """Areas for that many `experts` of each size, and the byte at which they end."""
    areas = []
    for size in sizes:
        areas.append(_Area(start, size))
        start += aligned(experts * size)
    return tuple(areas), start


def _gathered(tensor: Tensor, moves: Sequence[Move]) -> tuple[Tensor, list[int]]:
    """A contiguous copy of the experts that move, and each move's first expert in it."""
    runs = [copyable(tensor[expert : expert + target.length]) for expert, target in moves]
    *firsts, _ = itertools.accumulate(map(len, runs), initial=0)
    return torch.cat(runs).contiguous(), firsts
