"""What the kernels share that stream rows through peer memory while the GEMMs run."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ep_moe.kernels.types.communication import SECTIONS

# A warp has a lane for each rank, and for each of a token's assignments.
MOST_PEERS = 32
MOST_STREAMED_TOP_K = 32
STREAMED_ROW_ALIGNMENT = 16  # A streamed row's bytes are a multiple of this.

# A rank's signals are int64 words. They start with five flags for each peer, which only that peer writes. A flag only
# grows: it has the number of a plan or a transfer in its high half, and the following in its low half.
PLANNED = 0  # Nothing. The peer's message and records have arrived.
READY = 1  # The row of the peer's buffer at which this rank may now write.
ARRIVED = 2  # How many sections of the peer's rows have arrived.
RETURNED = 3  # Nothing. All of the peer's results have arrived.
COPIED = 4  # How many of the transfer's lists of `Copies` have arrived from the peer.
FLAGS = 5
EVERY_PEER = -1  # This is a set of peers, as bits.

# `await_peers` leaves these three for the GEMMs that follow it.
TRANSFER = MOST_PEERS * FLAGS
TIMEOUT = TRANSFER + 1  # This is in nanoseconds.
SECTION_SIZE = TRANSFER + 2
# A GEMM counts here how many values of each section's results it has stored.
PROGRESS = TRANSFER + 16
# A transfer's warps count here how many of them have finished: a whole launch, and then each section for each peer.
TICKETS = PROGRESS + SECTIONS
SIGNAL_WORDS = TICKETS + 16 + MOST_PEERS * SECTIONS

# A streamed record has these two words after those of `write_records`. Each is -1 for the row's other assignments.
TOKEN = 2  # For the row's first expert: the token that the row copies.
PLACE = 3  # For the row's last expert: the position to which the row returns.
RECORD_WORDS = 4

# A row of `starts` has the record at which each section for a peer starts, the end, and then these two words.
FIRST_ROW = SECTIONS + 1  # This is the row of this rank's buffer at which that peer's rows start.
CLEARED = FIRST_ROW + 1  # This is 1 if the ranks' offers hold all the rows, and otherwise 0.
START_WORDS = CLEARED + 1

# A message ends with the sender's offer, its count of rows for every rank, and its count of records for every rank.
# A rank that sends its rows before its host has read the messages offers the count of rows that a buffer can hold.
TAIL_WORDS = 1 + 2 * MOST_PEERS
NO_OFFER = -1
ABSENT = -1  # This is the first word of the message of a rank that did not arrive.


class Buffers(NamedTuple):
    """The part of a peer's memory that this rank writes. Successive plans alternate between the two halves."""

    flags: Tensor  # [FLAGS] int64
    message: Tensor  # [2, words] int32
    records: Tensor  # [2, capacity, RECORD_WORDS] int32
    rows: Tensor  # These are the bytes of the rows that a dispatch brings.
    returned: Tensor  # These are the bytes of the rows that a combine brings.
    returned_weights: Tensor  # These are the fp32 gradients of the routing weights that come with them.
    loans: Tensor  # These are the bytes of borrowed experts, and of lent experts' gradients.


class Peers(NamedTuple):
    """One rank's view of the memory that a group shares."""

    signals: Tensor  # [SIGNAL_WORDS] int64, this rank's own
    messages: Tensor  # [ranks, 2, words] int32, what each peer has sent
    targets: tuple[Buffers, ...]
    addresses: Tensor  # [len(Buffers), MOST_PEERS] int64, those of the `targets`


class Departures(NamedTuple):
    """The order in which a rank sends its rows."""

    records: Tensor  # [A, RECORD_WORDS] int32, sorted by slot
    starts: Tensor  # [ranks, START_WORDS] int32
    top_k: int
    is_tentative: bool = False  # If so, nothing happens unless the `starts` are `CLEARED`.


class Copy(NamedTuple):
    """Some experts' parts of a contiguous tensor, on their way to an area that every rank's `loans` has."""

    source: Tensor  # [any, ...]
    experts: Sequence[int]  # This has the first expert for each of the `Copies.targets`.
    offset: int  # This is the area's first byte.
    size: int  # These are the bytes of one expert.


class Target(NamedTuple):
    """A run of `length` places in a peer's areas."""

    peer: int
    place: int
    length: int = 1


class Copies(NamedTuple):
    items: Sequence[Copy]
    targets: Sequence[Target]
    addresses: Tensor  # [len(items) * len(targets), 3] int64, each run's source, target and size

    @classmethod
    def of(cls, items: Sequence[Copy], targets: Sequence[Target], peers: Peers) -> "Copies":
        """The current stream brings the addresses to the device."""
        runs = [(peers.targets[peer].loans.data_ptr(), place, length) for peer, place, length in targets]
        words: list[int] = []
        for source, experts, offset, size in items:
            first = source.data_ptr()
            for expert, (loans, place, length) in zip(experts, runs, strict=True):
                words += first + expert * size, loans + offset + place * size, length * size
        addresses = torch.from_numpy(np.array(words, dtype=np.int64).reshape(-1, 3))
        return cls(items, targets, addresses.to(peers.signals.device, non_blocking=True))


class Transfer(NamedTuple):
    """The settings of one dispatch and the combine that answers it."""

    number: int  # All ranks count their transfers alike, from 1.
    section_size: int  # This counts the experts in a section.
    sms: int
    timeout: float
    stream: torch.cuda.Stream | None = None  # The rows move on this one. None means the current stream.
    is_inline: bool = False  # If so, `send_rows` and `return_rows` end only when all peers' rows have arrived too.
    must_arrive: bool = True  # If so, a wait that times out fails, and names the absent rank. Otherwise it goes on.


class Signals:
    """How the GEMMs of one pass keep in step with a transfer that runs beside them.

    Attributes:
        words: This rank's signals.
        await_all: Makes the current stream wait for all rows, for a kernel whose tiles cannot wait for their own.
        rows_are_arriving: Whether a kernel that reads the dispatched rows must wait for them.
        wants_progress: Whether `matmul` should count its results in `PROGRESS`.
        has_progress: Whether it has. If not, the combine waits for the whole GEMM.
        has_uncounted_results: Whether some results come from a later GEMM, which counts none.
    """

    def __init__(self, words: Tensor, await_all: Callable[[], None]) -> None:
        self.words = words
        self.await_all = await_all
        self.rows_are_arriving = False
        self.wants_progress = False
        self.has_progress = False
        self.has_uncounted_results = False
