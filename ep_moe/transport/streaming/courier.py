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
from ep_moe.kernels.types import Copy
from ep_moe.transport.borrowing.borrower import Borrower
from ep_moe.transport.borrowing.courier import Loan, Repayment, is_transposed, padded_count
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


class _Move(NamedTuple):
    expert: int  # This counts in the tensors that are sent, and `place` counts in the peer's areas.
    peer: int
    place: int


class StreamedCourier:
    """A `Courier` for a call with these `terms`. Its methods belong to a pass whose rows stream, after the dispatch.

    Attributes:
        room: What the link's buffers must hold. All ranks find the same.
    """

    def __init__(self, link: Link, borrower: Borrower, traffic: Traffic, loans: Sequence[Loan], terms: Terms) -> None:
        self._link = link
        self._traffic = traffic
        self._lent: list[Loan] = []
        self._borrowed: list[Loan] = []
        self._repayments: list[_Move] = []
        loans_of: Counter[int] = Counter()
        for loan in loans:
            if loan.lender == link.rank:
                self._lent.append(loan)
            if loan.borrower == link.rank:
                self._borrowed.append(loan)
                self._repayments.append(_Move(loan.scratch_slot, loan.lender, loans_of[loan.lender]))
            loans_of[loan.lender] += 1
        self.borrowed_count = padded_count(borrower, len(self._borrowed))
        self._weight_areas, end = _lay_out(terms.weight_bytes, borrower.scratch, 0)
        self._gradient_areas, end = _lay_out(terms.gradient_bytes, max(loans_of.values()), end)
        self.room = Room(0, 0, 0, 0, end)

    def lend(self, tensors: Sequence[Tensor]) -> Pending[list[Tensor]]:
        moves = [_Move(loan.expert, loan.borrower, loan.scratch_slot) for loan in self._lent]
        lenders = _as_bits([loan.lender for loan in self._borrowed])
        arrival = self._send(tensors, self._weight_areas, moves, _LENDING, lenders)
        return arrival.then(lambda _: self._borrowed_tensors(tensors))

    def repay(self, trained: Sequence[Tensor], gradients: Sequence[Tensor]) -> Pending[Repayment]:
        borrowers = _as_bits([loan.borrower for loan in self._lent])
        arrival = self._send(gradients, self._gradient_areas, self._repayments, _REPAYING, borrowers)
        return arrival.then(lambda _: self._add)

    def _send(
        self, tensors: Sequence[Tensor], areas: Sequence[_Area], moves: Sequence[_Move], count: int, senders: int
    ) -> Pending[None]:
        """Ranks may differ in their tensors' strides, so an expert always travels contiguous."""
        if not moves:
            return self._link.send_copies((), (), count, senders)
        experts = [move.expert for move in moves]
        copies = []
        for tensor, (offset, size) in zip(tensors, areas, strict=True):
            if tensor.is_contiguous() or tensor[0].is_contiguous():
                copies.append(Copy(tensor, experts, offset, size))
            else:
                stacked = torch.stack([tensor[expert] for expert in experts]).contiguous()
                copies.append(Copy(stacked, range(len(experts)), offset, size))
            self._traffic.bytes += len(moves) * size
        return self._link.send_copies(copies, [(move.peer, move.place) for move in moves], count, senders)

    def _borrowed_tensors(self, like: Sequence[Tensor]) -> list[Tensor]:
        if not self.borrowed_count:
            return []
        tensors = []
        for own, area in zip(like, self._weight_areas, strict=True):
            tensor = self._link.loan_view(area.offset, (self.borrowed_count, *own.shape[1:]), own.dtype)
            if len(self._borrowed) < self.borrowed_count:  # Stale bytes might not be a valid expert.
                tensor[len(self._borrowed) :] = tensor[0]
            tensors.append(tensor.mT.contiguous().mT if is_transposed(own) else tensor)
        return tensors

    def _add(self, gradients: Sequence[Tensor]) -> None:
        """One launch takes many loans, but no expert twice."""
        if not self._lent:
            return
        places_by_expert: dict[int, list[int]] = {}
        for place, loan in enumerate(self._lent):
            places_by_expert.setdefault(loan.expert, []).append(place)
        for turn in itertools.zip_longest(*places_by_expert.values()):
            places = [place for place in turn if place is not None]
            totals = []
            terms = []
            for gradient, (offset, size) in zip(gradients, self._gradient_areas, strict=True):
                shape = gradient.shape[1:]
                totals += [gradient[self._lent[place].expert] for place in places]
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


def _as_bits(ranks: Sequence[int]) -> int:
    return sum(1 << rank for rank in set(ranks))
