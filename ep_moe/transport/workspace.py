"""The symmetric memory of one group, and the stream on which its transfers run. All layers share it."""

import logging
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.distributed.collective import gather_objects
from ep_moe.distributed.pending import Pending
from ep_moe.kernels import Backend, select
from ep_moe.kernels.memory import lasting_copy
from ep_moe.kernels.types import BYTE_COUNTERS, Inbox
from ep_moe.transport import peer_access
from ep_moe.transport.constants import constant
from ep_moe.transport.header import WORDS, Signature
from ep_moe.transport.peer_access import NoPeerAccess

Result = TypeVar("Result", covariant=True)
_SMALLEST_BUFFER = 2**21  # The driver maps no fewer bytes than this.


class Workspace:
    """Building one is a collective, which raises `NoPeerAccess` on all ranks unless their writes reach each other.

    An inbox may be written again only once every rank has read it. Any later barrier proves that, so an extra one is
    needed only when the same inbox is written twice in a row. All inboxes of one purpose count as the same, since they
    may share memory. Nothing is freed while the group lives, since a CUDA graph may hold the addresses.
    """

    backend: Backend = "auto"  # The transfers use this backend, whichever the experts use.

    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        self._group = weakref.ref(group)  # The group owns the workspace, so the reverse would be a cycle.
        self.device = self.choose_device(device)
        self.ops = select(self.backend, self.device, torch.int32)
        self.refuse_capture()
        self.rank = group.rank()
        self.ranks = group.size()
        self.all_ranks = constant(tuple(range(self.ranks)), self.device)
        self.agreed: set[Signature] = set()  # The hosts have compared these signatures.
        self.barriers = 0  # This counts the steps of the barriers that the host has launched.
        self.last_written: str | None = None  # This is the purpose of the inbox that was written last.
        self._inboxes: dict[Hashable, Inbox] = {}
        self._buffers: dict[str, tuple[Tensor, ...]] = {}
        self._stream = self.open_stream()
        self._latest: Callable[[], _Join[object] | None] = lambda: None
        self._arrivals = lasting_copy(torch.tensor([0]), self.device)
        for step in (self._open_barrier, self._write_probes, self._read_probes):
            peer_access.on_every_rank(self.gather, step)

    @staticmethod
    def unsupported_reason(group: ProcessGroup) -> str | None:
        return peer_access.unsupported_reason(group)

    @staticmethod
    def choose_device(of_input: torch.device) -> torch.device:
        return of_input if of_input.type == "cuda" else torch.device("cuda", torch.cuda.current_device())

    def refuse_capture(self) -> None:
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("PeerMemory allocates on first use; run the same step once before capturing it")

    def inbox(self, purpose: str, share: int, width: int, dtype: torch.dtype, planes: int = 1) -> Inbox:
        """On first use, a collective that syncs with the host. The inboxes of one `purpose` may share memory."""
        key = purpose, share, width, dtype
        if key not in self._inboxes:
            self.refuse_capture()
            with torch.inference_mode(False):
                peers = self.reserve(purpose, planes * self.ranks * share, width, dtype)
                blocks = lasting_copy(torch.tensor([rows[self.rank * share].data_ptr() for rows in peers]), self.device)
                self._inboxes[key] = Inbox(peers[self.rank], peers, blocks, share, self.rank)
        return self._inboxes[key]

    def reserve(self, purpose: str, rows: int, width: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """That much of every rank's buffer for `purpose`.

        Each buffer binds one of an NVSwitch node's 128 multicast objects for good. So a purpose gets a new buffer only
        when it outgrows its last, and then one of at least twice the size.
        """
        needed = rows * width * dtype.itemsize
        size = self._buffers[purpose][0].nbytes if purpose in self._buffers else 0
        if needed > size:
            self._buffers[purpose] = self.allocate(1, max(needed, 2 * size, _SMALLEST_BUFFER), torch.uint8)
        return tuple(buffer[0, :needed].view(dtype).view(rows, width) for buffer in self._buffers[purpose])

    def barrier(
        self, timeout: float, header: Tensor | None = None, complaints: tuple[str, ...] | None = None, steps: int = 1
    ) -> Tensor:
        """On the current stream. With a `header`, returns all ranks' headers, valid until the next barrier with one."""
        self.barriers += steps
        self.ops.barrier(self._arrivals, self._flags, self._headers, header, complaints, timeout, steps)
        return self._headers.rows

    def before_writing(self, purpose: str, timeout: float) -> None:
        """Make sure that every rank has read the inboxes of that `purpose`."""
        if self.last_written == purpose:
            self.barrier(timeout)
        self.last_written = purpose

    def before_dispatch(self, timeout: float) -> None:
        """A dispatch that follows no plan starts a backward. A CUDA graph may have written the inbox unseen since."""
        if self.last_written != "records":
            self.barrier(timeout)
        self.last_written = "dispatch"

    def swap_rows(self, purpose: str, rows: Tensor, ranks: Tensor, byte_counters: Tensor, timeout: float) -> Tensor:
        """Write each of `rows` to its `ranks`, and return the one row that each rank wrote here."""
        inbox = self.inbox(purpose, 1, rows.shape[1], rows.dtype)
        self.before_writing(purpose, timeout)
        self.ops.spread_to_peers(rows, ranks, inbox, byte_counters)
        self.barrier(timeout)
        return inbox.rows

    def start(self, transfer: Callable[[], Result]) -> Pending[Result]:
        return self.start_each([transfer])[0]

    def start_each(self, transfers: Iterable[Callable[[], Result]]) -> list[Pending[Result]]:
        """Run `transfers` on the workspace's stream, after all that the current stream holds.

        That wait also lets them reuse memory that earlier transfers returned and the current stream freed.
        """
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            joins = [_Join(self._stream, transfer, transfer()) for transfer in transfers]
        self._latest = weakref.ref(joins[-1])
        return list(map(Pending, joins))

    def catch_up(self) -> None:
        """Make the current stream wait for the transfers in flight, so that it may use the buffers itself."""
        join = self._latest()
        if join is not None:
            join()

    def open_stream(self) -> torch.cuda.Stream:
        peer_access.require_reachable(self.gather, self.device)
        return torch.cuda.Stream(self.device, priority=-1)

    def gather(self, value: Any) -> list[Any]:
        return gather_objects(value, self._group(), self.device)

    def allocate(self, rows: int, width: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """A buffer of zeros on each rank, all mapped into this process."""
        mine = peer_access.allocate(rows * width * dtype.itemsize, self.device)
        return tuple(buffer.view(dtype).view(rows, width) for buffer in peer_access.map_peers(mine, self._group()))

    # Setting up. A driver may offer peer access on a board that drops the writes, and a barrier would then spin until
    # its timeout. So writes are tried first, and no kernel waits for them: the ranks meet on the host between steps.

    def _open_barrier(self) -> None:
        self._flags = self.inbox("flags", 1, 1, torch.int64)
        self._headers = self.inbox("headers", 1, WORDS, torch.int32)

    def _write_probes(self) -> None:
        """The probes are written by a transfer's own kernel, since a copy engine may take another route."""
        probe = torch.full((1, WORDS), self.rank + 1, dtype=torch.int32, device=self.device)
        sent = torch.zeros(BYTE_COUNTERS, dtype=torch.int64, device=self.device)
        self.ops.spread_to_peers(probe, self.all_ranks[None], self._headers, sent)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _read_probes(self) -> None:
        for writer, words in enumerate(self._headers.rows.tolist()):
            if set(words) != {writer + 1}:
                raise NoPeerAccess(peer_access.lost_write_reason(writer, self.rank))


class _Join(Generic[Result]):
    """Makes the current stream wait for a transfer, and holds the transfer's tensors until then."""

    def __init__(self, stream: torch.cuda.Stream, transfer: Callable[[], Result], result: Result) -> None:
        self.device = stream.device
        self.done = stream.record_event()
        self.transfer = transfer
        self.result = result
        self.awaited = False

    def __call__(self) -> Result:
        torch.cuda.current_stream(self.device).wait_event(self.done)
        self.awaited = True
        return self.result

    def __del__(self) -> None:
        if not self.awaited:  # An abandoned transfer must not lose its memory either.
            self()


_workspaces: "weakref.WeakKeyDictionary[ProcessGroup, Workspace]" = weakref.WeakKeyDictionary()
_failures: "weakref.WeakKeyDictionary[ProcessGroup, str]" = weakref.WeakKeyDictionary()
_available: "weakref.WeakKeyDictionary[ProcessGroup, bool]" = weakref.WeakKeyDictionary()


def is_available(group: ProcessGroup, device: torch.device) -> bool:
    """Whether every rank of `group` gets a workspace. On first use, a collective that syncs, and logs why not."""
    if group not in _available:
        reason = _unavailable_reason(group, device)
        _available[group] = reason is None
        if reason is not None and group.rank() == 0:
            logging.getLogger("ep_moe").warning("StaticAllToAll takes the place of PeerMemory: %s", reason)
    return _available[group]


def _unavailable_reason(group: ProcessGroup, device: torch.device) -> str | None:
    # The ranks' environments may differ, and none may start to build a workspace unless all do.
    for reason in gather_objects(Workspace.unsupported_reason(group), group, device):
        if reason is not None:
            return reason
    try:
        workspace_of(group, device, Workspace)
    except NoPeerAccess as error:
        return error.reason
    return None


def barriers_entered(group: ProcessGroup) -> int:
    return _workspaces[group].barriers if group in _workspaces else 0


def workspace_of(group: ProcessGroup, device: torch.device, kind: type[Workspace]) -> Workspace:
    """On first use, a collective that syncs with the host."""
    if group not in _workspaces:
        if group in _failures:  # Another try would take more buffers, and the other ranks might not join it.
            raise NoPeerAccess(_failures[group])
        try:
            _workspaces[group] = kind(group, device)
        except NoPeerAccess as error:
            _failures[group] = error.reason
            raise
    return _workspaces[group]
