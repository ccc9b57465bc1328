"""One group's peer memory, and the stream on which its rows move. All layers share it."""

import functools
import logging
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.distributed.collective import gather_objects, timeout_of
from ep_moe.distributed.pending import Pending, Ready
from ep_moe.kernels import Backend, select
from ep_moe.kernels.memory import lasting_copy
from ep_moe.kernels.types import Buffers, Copies, Copy, Peers, Target, Transfer
from ep_moe.kernels.types.streams import ABSENT, COPIED, NO_OFFER
from ep_moe.layout.slots import Slots
from ep_moe.transport import peer_access
from ep_moe.transport.header import FIXED_WORDS, WORDS
from ep_moe.transport.peer_access import NoPeerAccess, Result
from ep_moe.transport.streaming.memory import LEAST_ROOM, Memory, Room, address_table

_NOTHING: Pending[object] = Ready(None)
_LEAST_FREE_BYTES = 2**30  # The trial takes about half of this.
_HEAD_START_CYCLES = 5_000_000  # The device idles this long while the host queues the work to be timed.


class Link:
    """Building one is a collective, which raises `NoPeerAccess` on all ranks unless they can map each other's memory.

    One exchange uses the buffers at a time. Its dispatch tells the peers that they may overwrite both of them.

    Attributes:
        sms: The SMs that a transfer takes. The trial measures how many it needs.
        must_arrive: Whether a wait that times out ends the process. The trial goes on instead, and finds wrong rows.
        transfer: The settings of the latest exchange.
        unfinished: What the current stream must wait for before the next exchange. It holds that exchange's tensors.
        head_start: The `starts` of the plan whose dispatch has begun before its exchange is built, or else None.
    """

    backend: Backend = "auto"  # The transfers use this backend, whichever the experts use.
    stream: torch.cuda.Stream | None = None
    transfer: Transfer
    _main: torch.cuda.Stream
    sms = 16
    must_arrive = True
    # NVLink carries this much in 130 µs. Overlapping hides about half of that, and costs the host as much in launches.
    most_inline_bytes = 48 * 10**6
    trial_bytes = 2**26  # The trial's rows take at most this much on each rank. Fewer would time the launches instead.
    slowest_over_nccl = 1.5  # The GEMMs hide most of a streamed transfer, so it may take longer than NCCL's.

    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        self._group = weakref.ref(group)  # The group owns the link, so the reverse would be a cycle.
        self.device = device
        self.rank = group.rank()
        self.ranks = group.size()
        self.timeout = timeout_of(group, device)
        self.ops = select(self.backend, device, torch.int32)
        self.plans = 0
        self.transfers = 0
        self.unfinished = _NOTHING
        self.head_start: Tensor | None = None
        self.open_streams()
        with torch.inference_mode(False):
            self._on_host = torch.empty(
                self.ranks, WORDS, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda"
            )
        self._messages = self._on_host.numpy()
        self._too_much: Room | None = None
        self._replace_memory(LEAST_ROOM)

    # Planning

    def start_swap(self, messages: Tensor, records: Tensor | None, slots: Slots, offer: int = NO_OFFER) -> Tensor:
        """Start to swap messages with the peers. Returns the `starts` of the records."""
        self.plans += 1
        self.current_stream()
        return self.ops.swap_messages(
            messages,
            records,
            FIXED_WORDS,
            slots.most_on_a_rank,
            slots.section_size,
            offer,
            self.peers,
            self.plans,
            self.timeout,
            self._on_host,
        )

    def await_messages(self) -> np.ndarray:
        """Sync with the host. The messages are valid until the next swap."""
        self.current_stream().synchronize()
        return self._messages

    def gather_words(self, words: Tensor) -> Tensor:
        """Every rank's `words`, which must fit in a message. It does not sync."""
        self.plans += 1
        self.current_stream()
        return self.ops.gather_words(words, self.peers, self.plans, self.timeout)

    def require_arrival(self, messages: list[list[int]]) -> None:
        for rank, (flag, *_) in enumerate(messages):
            if flag == ABSENT:
                raise RuntimeError(f"rank {rank} did not arrive within {self.timeout:g} seconds")

    def received(self) -> tuple[Tensor, Tensor]:
        """The records and the messages of the latest plan."""
        return self._halves[self.plans % 2]

    def grow(self, needed: Room) -> bool:
        """A collective. If any rank lacks the memory, all keep their buffers and return False."""
        if self._too_much is not None and needed.holds(self._too_much):
            return False
        self.finish_exchange()
        try:
            self._replace_memory(self.room.grown_for(needed))
        except NoPeerAccess as error:
            # Only the parts that overflowed say what is too much.
            self._too_much = Room(
                *(size + 1 if need > size else 0 for size, need in zip(self.room, needed, strict=True))
            )
            if self.rank == 0:
                logging.getLogger("ep_moe").warning("Calls of this size move their rows by NCCL: %s", error.reason)
            return False
        return True

    def _replace_memory(self, room: Room) -> None:
        with torch.inference_mode(False):
            memories = [
                Memory.divide(buffer, room, self.ranks) for buffer in self.allocate(room.total_bytes(self.ranks))
            ]
            mine = memories[self.rank]
            mine.fill_absent_flags()
            targets = self.targets(memories)
            addresses = lasting_copy(address_table(targets), self.device)
        self.room = room
        self.memory = mine
        self.peers = Peers(mine.signals, mine.messages, targets, addresses)
        self._halves = [(mine.records[:, half], mine.messages[:, half]) for half in range(2)]
        self._views: dict[tuple[object, ...], Tensor] = {}

    def rows(self, part: str, width: int, dtype: torch.dtype) -> Tensor:
        """That field of this rank's `Memory`, as all the rows that it can hold."""
        view = self._views.get((part, width, dtype))
        if view is None:
            with torch.inference_mode(False):
                values = getattr(self.memory, part).view(dtype)
                view = values[: len(values) // width * width].view(-1, width)
            self._views[part, width, dtype] = view
        return view

    # Loans

    def loan_view(self, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A contiguous tensor at that byte of this rank's `loans`."""
        view = self._views.get((offset, shape, dtype))
        if view is None:
            with torch.inference_mode(False):
                view = self.memory.loans[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            self._views[offset, shape, dtype] = view
        return view

    def send_copies(self, items: Sequence[Copy], targets: Sequence[Target], count: int, senders: int) -> Pending[None]:
        """Start the latest exchange's `count`-th list of copies. The wait is for them and for those of `senders`."""
        copies = None
        if items:
            copies = Copies.of(items, targets, self.peers)
            if not self.transfer.is_inline:
                self.fork()
            self.ops.send_copies(copies, self.peers, self.transfer, count)
            senders |= 1 << self.rank
        return Pending(functools.partial(self._await_copies, self.transfer, count, senders, copies))

    def _await_copies(self, transfer: Transfer, count: int, senders: int, in_flight: object) -> None:
        if senders:
            self.ops.await_peers(self.peers, transfer, COPIED, count, senders)

    # Streams

    def current_stream(self) -> torch.cuda.Stream:
        """A caller may switch streams between calls. The new one then follows the old, which used the buffers."""
        if torch._C._cuda_getCurrentRawStream(self.device.index) != self._main.cuda_stream:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_stream(self._main)
            self._main = stream
        return self._main

    def fork(self) -> None:
        """Make the link's stream wait for all that the current one holds."""
        self._event.record(self.current_stream())
        self._event.wait(self.stream)

    def join(self) -> None:
        assert self.stream is not None
        self.current_stream().wait_stream(self.stream)

    def start_transfer(self, section_size: int, is_inline: bool) -> Transfer:
        """The settings of the next exchange. Its stream then follows all that has used the buffers or made its rows."""
        self.finish_exchange()
        self.transfers += 1
        stream = None if is_inline else self.stream
        self.transfer = Transfer(
            self.transfers, section_size, self.sms, self.timeout, stream, is_inline, self.must_arrive
        )
        if is_inline:
            self.current_stream()
        else:
            self.fork()
        return self.transfer

    def cancel_transfer(self) -> None:
        """For a tentative dispatch that has done nothing. Other ranks may not have started one, so it has no number."""
        self.join()
        self.transfers -= 1
        self.release()

    def finish_exchange(self) -> None:
        self.unfinished.wait()
        self.release()

    def release(self) -> None:
        self.unfinished = _NOTHING
        self.head_start = None

    # A stand-in for a machine with several GPUs replaces these.

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda"

    @staticmethod
    def unsupported_reason(group: ProcessGroup, device: torch.device) -> str | None:
        reason = peer_access.unsupported_reason(group)
        if reason is not None:
            return reason
        if torch.cuda.get_device_capability(device) < (8, 0):
            return "the GPU is older than Ampere"
        free_bytes, _ = torch.cuda.mem_get_info(device)
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if free_bytes + cached_bytes < _LEAST_FREE_BYTES:
            return "the GPU has under 1 GiB of free memory"
        return None

    def open_streams(self) -> None:
        peer_access.require_reachable(self.gather, self.device)
        self._main = torch.cuda.current_stream(self.device)
        self.stream = torch.cuda.Stream(self.device, priority=-1)
        self._event = torch.cuda.Event()

    def gather(self, value: Any) -> list[Any]:
        return gather_objects(value, self._group(), self.device)

    def allocate(self, size: int) -> tuple[Tensor, ...]:
        """That many zero bytes on each rank, all mapped into this process. No rank still uses an earlier buffer."""
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()  # Symmetric memory does not come from torch's cache.
        mine = self._on_every_rank(lambda: peer_access.allocate(size, self.device))
        return self._on_every_rank(lambda: peer_access.map_peers(mine, self._group()))

    def _on_every_rank(self, step: Callable[[], Result]) -> Result:
        """A lack of memory raises `NoPeerAccess` on all ranks too, since NCCL can still move the rows."""

        def attempt() -> Result:
            try:
                return step()
            except torch.OutOfMemoryError as error:
                raise NoPeerAccess(str(error).partition("\n")[0]) from error

        return peer_access.on_every_rank(self.gather, attempt)

    def time(self, work: Callable[[], None], repeats: int) -> float:
        """The seconds that `work` takes on the device. The first run brings the ranks into step, and is not timed."""
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        stream = self.current_stream()
        with torch.cuda.device(self.device):
            torch.cuda._sleep(_HEAD_START_CYCLES)
        work()
        start.record(stream)
        for _ in range(repeats):
            work()
        end.record(stream)
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / repeats

    def targets(self, memories: list[Memory]) -> tuple[Buffers, ...]:
        return tuple(memory.written_by(self.rank) for memory in memories)
