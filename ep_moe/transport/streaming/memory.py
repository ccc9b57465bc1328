"""How one buffer of symmetric memory is divided among the things that peers write."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.types import Buffers
from ep_moe.kernels.types.streams import FLAGS, MOST_PEERS, RECORD_WORDS, SIGNAL_WORDS
from ep_moe.transport.header import WORDS

_ALIGNMENT = 256
_HEADROOM = 1.25  # A load that only wanders from step to step should not outgrow its buffers.
_LEAST_GROWTH = 1.5  # Each buffer takes one of an NVSwitch node's 128 multicast objects, so there must be few.


class Room(NamedTuple):
    """What the buffers must hold for a call. It is the most that any rank needs, so all ranks find the same."""

    records: int  # These are the records from one peer.
    arriving_bytes: int
    returning_bytes: int
    weight_bytes: int
    loan_bytes: int = 0

    def holds(self, needed: "Room") -> bool:
        return all(map(int.__ge__, self, needed))

    def grown_for(self, needed: "Room") -> "Room":
        """Parts that are nearly full grow too, since they would be the next to overflow."""
        sizes = []
        for size, its_need in zip(self, needed, strict=True):
            wanted = math.ceil(_HEADROOM * its_need)
            sizes.append(size if wanted <= size else aligned(max(wanted, math.ceil(_LEAST_GROWTH * size))))
        return Room(*sizes)

    def part_bytes(self, ranks: int) -> list[int]:
        """The sizes of the fields of `Memory`."""
        messages = ranks * 2 * WORDS * 4
        records = ranks * 2 * self.records * RECORD_WORDS * 4
        rows = self.arriving_bytes, self.returning_bytes, self.weight_bytes
        return [8 * SIGNAL_WORDS, messages, records, *rows, self.loan_bytes]

    def total_bytes(self, ranks: int) -> int:
        return sum(map(aligned, self.part_bytes(ranks)))


LEAST_ROOM = Room(_ALIGNMENT, _ALIGNMENT, _ALIGNMENT, _ALIGNMENT)


class Memory(NamedTuple):
    """Views of one rank's buffer. `Buffers` explains them."""

    signals: Tensor
    messages: Tensor  # [ranks, 2, WORDS]
    records: Tensor  # [ranks, 2, capacity, RECORD_WORDS]
    rows: Tensor
    returned: Tensor
    returned_weights: Tensor
    loans: Tensor

    @classmethod
    def divide(cls, buffer: Tensor, room: Room, ranks: int) -> "Memory":
        parts = []
        start = 0
        for size in room.part_bytes(ranks):
            parts.append(buffer[start : start + size])
            start += aligned(size)
        signals, messages, records, *rows = parts
        return cls(
            signals.view(torch.int64),
            messages.view(torch.int32).view(ranks, 2, WORDS),
            records.view(torch.int32).view(ranks, 2, room.records, RECORD_WORDS),
            *rows,
        )

    def written_by(self, rank: int) -> Buffers:
        flags = self.signals[rank * FLAGS : (rank + 1) * FLAGS]
        shared = self.rows, self.returned, self.returned_weights, self.loans
        return Buffers(flags, self.messages[rank], self.records[rank], *shared)

    def fill_absent_flags(self) -> None:
        """A warp polls the flags of `MOST_PEERS` ranks. Those that the group lacks must never hold it up."""
        ranks = len(self.messages)
        self.signals[ranks * FLAGS : MOST_PEERS * FLAGS] = torch.iinfo(torch.int64).max


def address_table(targets: Sequence[Buffers]) -> Tensor:
    """`Peers.addresses`, on the CPU."""
    table = torch.zeros(len(Buffers._fields), MOST_PEERS, dtype=torch.int64, device="cpu")
    addresses = [[part.data_ptr() for part in target] for target in targets]
    table[:, : len(targets)] = torch.tensor(addresses, device="cpu").T
    return table


def aligned(size: int) -> int:
    return cdiv(size, _ALIGNMENT) * _ALIGNMENT
