"""The default transport for a chosen rank of eight on one GPU, under any routing.

A `mirror` is fair only to even routing. Here the other ranks' counts and records are made beforehand, from their own
ids, and the rows that they would send are random. This rank's transfers are real, at NVLink's rate. The end of each
still stands for the arrival of the peers'. Where the peers would send it experts or gradients, it sends as many bytes.
"""

from collections import Counter
from collections.abc import Sequence

import mirror
import torch
from measure import Mirror
from mirror import RANKS
from torch import Tensor

from ep_moe.distributed.pending import Pending
from ep_moe.kernels import Kernels, torch_ops
from ep_moe.kernels.types import Buffers, Peers, Target
from ep_moe.kernels.types.streams import NO_OFFER
from ep_moe.layout.slots import Slots
from ep_moe.transport import couriers
from ep_moe.transport.borrowing.borrower import Borrower
from ep_moe.transport.borrowing.courier import Loan, Repayment, list_loans
from ep_moe.transport.borrowing.rule import Terms
from ep_moe.transport.header import FIXED_WORDS
from ep_moe.transport.streaming.courier import Move, StreamedCourier
from ep_moe.transport.streaming.link import Link
from ep_moe.transport.streaming.memory import Memory
from ep_moe.transport.streaming.transport import StreamedAllToAll
from ep_moe.transport.streaming.trial import choice_of
from ep_moe.transport.traffic import Traffic


class _Link(mirror.MirroredLink):
    """All peers share one buffer, which nothing reads."""

    destinations: Sequence[Tensor]  # These are each rank's slots for its assignments.
    loans: Sequence[Loan] = ()

    def allocate(self, size: int) -> tuple[Tensor, ...]:
        mine = super().allocate(size)[0]
        theirs = super().allocate(size)[0]
        return tuple(mine if rank == self.rank else theirs for rank in range(RANKS))

    def targets(self, memories: list[Memory]) -> tuple[Buffers, ...]:
        mine = memories[self.rank]
        self._theirs = memories[self.rank - 1]
        self._delivered_for: Slots | None = None
        for rows in (mine.rows, mine.returned):
            rows.view(torch.bfloat16).normal_(std=0.3)
        own_flags = [mine.written_by(rank).flags for rank in range(RANKS)]
        return tuple(memories[rank].written_by(rank)._replace(flags=own_flags[rank]) for rank in range(RANKS))

    def start_swap(self, messages: Tensor, records: Tensor | None, slots: Slots, offer: int = NO_OFFER) -> Tensor:
        if slots is not self._delivered_for:
            self._delivered_for = slots
            for peer in set(range(RANKS)) - {self.rank}:
                self._deliver(peer, messages, slots)
        return super().start_swap(messages, records, slots, offer)

    def _deliver(self, peer: int, own_messages: Tensor, slots: Slots) -> None:
        ids = self.destinations[peer]
        messages = torch.zeros_like(own_messages)
        header = own_messages[0, :FIXED_WORDS].clone()
        weights = torch.rand(ids.shape, device=ids.device) / ids.shape[1]
        _, records = self.ops.write_records(ids, weights, slots.homes[ids.device], header, messages, True)
        targets = [self._theirs.written_by(peer)] * RANKS
        targets[self.rank] = self.memory.written_by(peer)._replace(flags=targets[0].flags)
        peers = Peers(self._theirs.signals, self._theirs.messages, tuple(targets), self.peers.addresses)
        unread = torch.empty_like(messages)
        offer = 2**31 - 1  # This leaves it to this rank's own.
        for half in range(2):
            torch_ops.swap_messages(
                messages, records, FIXED_WORDS, slots.most_on_a_rank, 1, offer, peers, half, 0, unread
            )


class _Courier(StreamedCourier):
    """Where the peers would send it experts or gradients, it sends as many as the busiest lender does."""

    def __init__(self, link: Link, borrower: Borrower, traffic: Traffic, loans: Sequence[Loan], terms: Terms) -> None:
        super().__init__(link, borrower, traffic, loans, terms)
        rank = link.rank
        most = max(Counter(loan.lender for loan in loans).values())
        if not self._lendings:
            own_slots = [Target(rank, self.first_scratch + slot) for slot in range(self._used_scratch)]
            targets = own_slots + [Target(rank - 1, 0)] * (most - len(own_slots))
            self._lendings = [Move(loan % borrower.slots.local_count, target) for loan, target in enumerate(targets)]
        elif not self._repayments:
            self._repayments = [Move(lending.expert, Target(rank - 1, 0)) for lending in self._lendings]

    def repay(self, trained: Sequence[Tensor], gradients: Sequence[Tensor]) -> Pending[Repayment]:
        return super().repay(trained, gradients or trained)


class _Borrower(Borrower):
    link: _Link
    has_chosen = False

    def choose(
        self, ops: Kernels, ids: Tensor, positions: Tensor, counts: Tensor, terms: Terms
    ) -> tuple[Tensor, Tensor]:
        """The first call makes the other ranks' choices too."""
        if not self.has_chosen:
            self.has_chosen = True
            chosen = []
            for rank, its_ids in enumerate(self.link.destinations):
                borrower = Borrower(True, Slots(self.slots.placement, rank), RANKS)
                its_positions = ops.group_by_key(its_ids, self.slots.count).positions
                chosen.append(borrower.choose(ops, its_ids, its_positions, counts, terms)[0])
            self.link.destinations = chosen
            self.link.loans = list_loans(self, super().choose(ops, ids, positions, counts, terms)[1])
        return super().choose(ops, ids, positions, counts, terms)


class OneRank(StreamedAllToAll):
    """It serves one form of call, whose ids are `routings[rank]`."""

    def __init__(self, experts: int, routings: Tensor, rank: int, **options: object) -> None:
        couriers.StreamedCourier = _Courier
        group = Mirror(rank, RANKS)
        self.link = _Link(group, routings.device)
        self.link.timeout = 10
        self.link.destinations = routings.unbind()
        choice_of(group).link = self.link
        choice_of(group).is_made = True
        super().__init__(experts, group, **options)
        self.handshake.order.order_check_disabled = True  # The peers' headers are made once.
        self._offsets = torch.stack([self.link.ops.group_by_key(ids, experts).offsets for ids in routings])
        self._counts: Tensor | None = None
        self._gather = self.handshake.gather
        self.handshake.gather = self._gather_counts
        if self.borrower is not None:
            self.borrower = _Borrower(self.borrow, self.slots, RANKS)
            self.borrower.link = self.link

    def _gather_counts(self, words: Tensor) -> Tensor:
        if self._counts is None:
            self._counts = torch.cat([self._offsets, words[self._offsets.shape[1] :].expand(RANKS, -1)], dim=1)
        self._gather(words)  # This is only for its time.
        return self._counts
