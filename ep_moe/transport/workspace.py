"""The symmetric memory of one group, and the stream on which its transfers run. All layers share it."""

import importlib.util
import socket
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.kernels import Backend, select
from ep_moe.kernels.memory import lasting_copy, outside_graphs
from ep_moe.kernels.types import Inbox
from ep_moe.transport.handshake import WORDS
from ep_moe.transport.pending import Pending

Result = TypeVar("Result", covariant=True)


def unavailable(reason: str) -> str:
    return f"PeerMemory has no symmetric memory to use: {reason}. StaticAllToAll works the same way over NCCL or gloo"


def unreachable_reason(places: list[tuple[str, int, str]]) -> str | None:
    """Why ranks cannot map each other's memory, from each one's host, device index and GPU's UUID."""
    hosts, indices, gpus = map(set, zip(*places, strict=True))
    if len(hosts) > 1:
        return f"its ranks are on {len(hosts)} machines"
    if len(indices) < len(gpus):
        return "each rank sees only its own GPU; give them all one CUDA_VISIBLE_DEVICES, or Slurm's --gpus-per-node"
    return None


class Workspace:
    """Nothing is freed while the group lives, since a CUDA graph may hold the addresses."""

    backend: Backend = "auto"  # of the transfers, whichever the experts use

    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        self._group = weakref.ref(group)  # the group owns this, so this must not own the group
        self.device = self.choose_device(device)
        self.ops = select(self.backend, self.device, torch.int32)
        self.refuse_capture()
        self.rank, self.ranks = group.rank(), group.size()
        self.agreed: set[tuple[object, ...]] = set()  # signatures
        self.barriers = 0  # that the host has launched, in steps
        self.last_written: Hashable = None
        self._inboxes: dict[Hashable, Inbox] = {}
        self._stream = self.open_stream()
        self._latest: Callable[[], _Join[object] | None] = lambda: None
        self._flags = self.inbox("flags", 1, 1, torch.int64)
        self._headers = self.inbox("headers", 1, WORDS, torch.int32)
        self._arrivals = lasting_copy(torch.tensor([0]), self.device)

    @staticmethod
    def unsupported_reason(group: ProcessGroup) -> str | None:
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
                peers = self.allocate(planes * self.ranks * share, width, dtype)
                blocks = lasting_copy(torch.tensor([rows[self.rank * share].data_ptr() for rows in peers]), self.device)
                self._inboxes[key] = Inbox(peers[self.rank], peers, blocks, share, self.rank)
        return self._inboxes[key]

    def barrier(
        self, timeout: float, header: Tensor | None = None, complaints: tuple[str, ...] | None = None, steps: int = 1
    ) -> Tensor:
        """On the current stream. With a `header`, returns all ranks' headers, valid until the next barrier with one."""
        self.barriers += steps
        self.ops.barrier(self._arrivals, self._flags, self._headers, header, complaints, timeout, steps)
        return self._headers.rows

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
        if join := self._latest():
            join()

    def open_stream(self) -> torch.cuda.Stream:
        mine = socket.gethostname(), self.device.index, str(torch.cuda.get_device_properties(self.device).uuid)
        with torch.cuda.device(self.device):
            dist.all_gather_object(places := [mine] * self.ranks, mine, group=self._group())
        if reason := unreachable_reason(places):
            raise RuntimeError(unavailable(reason))
        return torch.cuda.Stream(self.device, priority=-1)

    def allocate(self, rows: int, width: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """A buffer of zeros on each rank, all mapped into this process."""
        from torch.distributed import _symmetric_memory

        try:
            mine = _symmetric_memory.empty(rows, width, dtype=dtype, device=self.device).zero_()
            torch.cuda.synchronize(self.device)  # a peer may write as soon as it has the address
            with outside_graphs(self.device):  # the handle keeps tables of addresses
                handle = _symmetric_memory.rendezvous(mine, self._group())  # type: ignore[arg-type]
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RuntimeError(unavailable(str(error).partition("\n")[0])) from error
        ranks = range(self.ranks)
        return tuple(mine if r == self.rank else handle.get_remote_tensor(r, mine.shape, dtype) for r in ranks)


class _Join(Generic[Result]):
    """Makes the current stream wait for a transfer, and holds the transfer's tensors until then."""

    def __init__(self, stream: torch.cuda.Stream, transfer: Callable[[], Result], result: Result) -> None:
        self.device, self.done, self.transfer, self.result = stream.device, stream.record_event(), transfer, result
        self.awaited = False

    def __call__(self) -> Result:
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
            mine = not Workspace.unsupported_reason(group) and bool(workspace_of(group, device, Workspace))
        except RuntimeError:
            mine = False
        dist.all_reduce(everyone := torch.tensor(int(mine), device=device), dist.ReduceOp.MIN, group)
        _available[group] = bool(everyone)
    return _available[group]


def barriers_entered(group: ProcessGroup) -> int:
    return _workspaces[group].barriers if group in _workspaces else 0


def workspace_of(group: ProcessGroup, device: torch.device, kind: type[Workspace]) -> Workspace:
    """On first use, a collective that syncs with the host."""
    if group not in _workspaces:
        _workspaces[group] = kind(group, device)
    return _workspaces[group]
