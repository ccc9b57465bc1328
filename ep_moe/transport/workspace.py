"""The symmetric memory of one group, and the stream on which its transfers run. All layers share it."""

import importlib.util
import socket
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.kernels.memory import lasting_copy, outside_graphs
from ep_moe.transport.handshake import WORDS, Signature
from ep_moe.transport.pending import Pending

Result = TypeVar("Result")


def unavailable(reason: str) -> str:
    return f"PeerMemory has no symmetric memory to use: {reason}. StaticAllToAll works the same way over NCCL or gloo"


class Inbox(NamedTuple):
    """A block of rows for each rank to write, in each plane."""

    rows: Tensor  # [planes * ranks * share, width]
    addresses: Tensor  # [ranks] of this rank's first block in each rank's inbox


class Workspace:
    """Nothing is freed while the group lives, since a CUDA graph may hold the addresses."""

    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        self._group = weakref.ref(group)  # the group owns this, so this must not own the group
        self.device = self.choose_device(device)
        self.refuse_capture()
        self.rank, self.ranks = group.rank(), group.size()
        self.agreed: set[Signature] = set()
        self.last_written: Hashable = None
        self._inboxes: dict[Hashable, Inbox] = {}
        self._stream = self.open_stream()
        self._latest: Callable[[], _Join | None] = lambda: None
        self._flags = self.inbox("flags", 1, 1, torch.int64)
        self._headers = self.inbox("headers", 1, WORDS, torch.int32)
        self._arrivals = lasting_copy(torch.tensor([0]), self.device)

    @staticmethod
    def obstacle(group: ProcessGroup) -> str | None:
        """Why `group` cannot have a workspace, as far as one rank can tell."""
        if not torch.cuda.is_available() or torch.version.hip:
            return "torch sees no NVIDIA GPU"
        if group.name() == "simulated":
            return "simulated ranks share one process"
        return None if importlib.util.find_spec("triton") else "Triton is not installed"

    @staticmethod
    def choose_device(of_input: torch.device) -> torch.device:
        return of_input if of_input.type == "cuda" else torch.device("cuda", torch.cuda.current_device())

    def refuse_capture(self) -> None:
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("PeerMemory allocates on first use; run the same step once before capturing it")

    def inbox(self, purpose: str, share: int, width: int, dtype: torch.dtype, planes: int = 1) -> Inbox:
        """On first use, a collective that syncs with the host."""
        key = purpose, share, width, dtype
        if key not in self._inboxes:
            self.refuse_capture()
            with torch.inference_mode(False):
                rows, addresses = self.allocate(planes * self.ranks * share, width, dtype)
                mine = [address + self.rank * share * width * dtype.itemsize for address in addresses]
                self._inboxes[key] = Inbox(rows, lasting_copy(torch.tensor(mine), self.device))
        return self._inboxes[key]

    def meet(self, timeout: float, header: Tensor | None = None, complaints: tuple[str, ...] | None = None) -> Tensor:
        """A barrier on the current stream. With a `header`, returns all ranks', until the next such barrier."""
        from ep_moe.kernels.triton_ops.meeting import barrier

        barrier(self._arrivals, *self._flags, *self._headers, header, complaints, timeout)
        return self._headers.rows

    def start(self, transfer: Callable[[], Result]) -> Pending[Result]:
        """Run `transfer` on the workspace's stream, after all that the current stream holds.

        That wait is also what makes it safe for the transfer to reuse memory which its predecessors returned.
        """
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            result = transfer()
        join = _Join(self._stream, transfer, result)
        self._latest = weakref.ref(join)
        return Pending(join)

    def catch_up(self) -> None:
        """Make the current stream wait for the transfers in flight, so that it may use the buffers itself."""
        if join := self._latest():
            join()

    def open_stream(self) -> Any:
        hosts = [None] * self.ranks
        with torch.cuda.device(self.device):
            dist.all_gather_object(hosts, socket.gethostname(), group=self._group())
        if len(set(hosts)) > 1:
            raise RuntimeError(unavailable(f"its ranks are on {len(set(hosts))} machines"))
        return torch.cuda.Stream(self.device, priority=-1)

    def allocate(self, rows: int, width: int, dtype: torch.dtype) -> tuple[Tensor, list[int]]:
        """Zeros, and the address of every rank's."""
        from torch.distributed import _symmetric_memory

        try:
            mine = _symmetric_memory.empty(rows, width, dtype=dtype, device=self.device).zero_()
            torch.cuda.synchronize(self.device)  # a peer may write as soon as it has the address
            with outside_graphs(self.device):  # the handle keeps tables of addresses
                handle: Any = _symmetric_memory.rendezvous(mine, self._group())  # type: ignore[arg-type]
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RuntimeError(unavailable(str(error).partition("\n")[0])) from error
        return mine, [handle.get_remote_tensor(rank, mine.shape, dtype).data_ptr() for rank in range(self.ranks)]


class _Join:
    """Makes the current stream wait for a transfer, and holds the transfer's tensors until then."""

    def __init__(self, stream: torch.cuda.Stream, transfer: Callable[[], Any], result: Any) -> None:
        self.device, self.done, self.transfer, self.result = stream.device, stream.record_event(), transfer, result
        self.awaited = False

    def __call__(self) -> Any:
        torch.cuda.current_stream(self.device).wait_event(self.done)
        self.awaited = True
        return self.result

    def __del__(self) -> None:
        if not self.awaited:  # an abandoned transfer must not lose its memory either
            self()


_workspaces: "weakref.WeakKeyDictionary[ProcessGroup, Workspace]" = weakref.WeakKeyDictionary()
_available: "weakref.WeakKeyDictionary[ProcessGroup, bool]" = weakref.WeakKeyDictionary()


def is_available(group: ProcessGroup, device: torch.device) -> bool:
    """Whether every rank of `group` gets a workspace. On first use, a collective that syncs with the host."""
    if group not in _available:
        try:
            mine = not Workspace.obstacle(group) and bool(workspace_of(group, device, Workspace))
        except RuntimeError:
            mine = False
        dist.all_reduce(everyone := torch.tensor(int(mine), device=device), dist.ReduceOp.MIN, group)
        _available[group] = bool(everyone)
    return _available[group]


def workspace_of(group: ProcessGroup, device: torch.device, kind: type[Workspace]) -> Workspace:
    """On first use, a collective that syncs with the host."""
    if group not in _workspaces:
        _workspaces[group] = kind(group, device)
    return _workspaces[group]
