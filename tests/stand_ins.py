"""Peer memory with no GPU: the real protocols, on memory that the process or the operating system shares."""

import os
import tempfile
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist

from ep_moe import PeerMemory
from ep_moe.distributed.pending import Ready
from ep_moe.kernels import torch_ops
from ep_moe.kernels.types.streams import CLEARED, RETURNED
from ep_moe.transport.streaming.link import Link
from ep_moe.transport.streaming.transport import StreamedAllToAll
from ep_moe.transport.workspace import Workspace

_buffers = weakref.WeakValueDictionary()


def map_files(owner, length, dtype):
    """Every rank maps every rank's file."""
    with tempfile.NamedTemporaryFile() as file:
        os.truncate(file.name, length * dtype.itemsize)
        maps = [torch.from_file(name, True, length, dtype=dtype) for name in owner.gather(file.name)]
        dist.barrier(owner._group())
    return maps


def share_within_process(owner, mine):
    _buffers[id(mine)] = mine
    buffers = tuple(_buffers[key] for key in owner.gather(id(mine)))
    dist.barrier(owner._group())  # No rank may drop its buffer before all have found it.
    return buffers


def passing_the_turn(owner, wait, *args, **options):
    """Simulated ranks take turns, and a turn passes only in a collective. So the wait has a thread of its own."""
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(torch.inference_mode(torch.is_inference_mode_enabled())(wait), *args, **options)
        dist.barrier(owner._group())
        return waiting.result()


class SharedFiles(Workspace):
    """For ranks that are processes."""

    backend = "triton"
    unsupported_reason = staticmethod(lambda group: None)
    choose_device = staticmethod(lambda of_input: of_input)

    def open_stream(self):
        pass

    def start_each(self, transfers):
        return [Ready(transfer()) for transfer in transfers]

    def allocate(self, rows, width, dtype):
        return tuple(tensor.view(rows, width) for tensor in map_files(self, rows * width, dtype))


class SharedProcess(SharedFiles):
    """For simulated ranks, on any device.

    The barrier is torch's, since Triton's would hold the interpreter, or the stream that the ranks share.
    """

    def __init__(self, group, device):
        super().__init__(group, device)
        kernels, self.ops = self.ops, ModuleType("with_torch_barrier")
        vars(self.ops).update(vars(kernels), barrier=torch_ops.barrier)

    def allocate(self, rows, width, dtype):
        return share_within_process(self, torch.zeros(rows, width, dtype=dtype, device=self.device))

    def barrier(self, timeout, *header, **steps):
        return passing_the_turn(self, super().barrier, min(timeout, 60), *header, **steps)


class PeerProcesses(PeerMemory):
    workspace_kind = SharedFiles


class PeerThreads(PeerMemory):
    workspace_kind = SharedProcess


class LinkOfFiles(Link):
    """For ranks that are processes. A transfer runs to its end at once."""

    backend = "triton"
    most_inline_bytes = -1
    trial_bytes = 2**10
    slowest_over_nccl = float("inf")
    serves = staticmethod(lambda device: True)
    unsupported_reason = staticmethod(lambda group, device: None)

    def open_streams(self):
        self.timeout = min(self.timeout, 60)

    def current_stream(self):
        return SimpleNamespace(synchronize=lambda: None)

    def fork(self):
        pass

    def join(self):
        pass

    def allocate(self, size):
        return tuple(map_files(self, size, torch.uint8))

    def time(self, work, repeats):
        start = time.perf_counter()
        work()
        return time.perf_counter() - start


class LinkOfThreads(LinkOfFiles):
    """For simulated ranks, on any device. The operations that wait for the peers are torch's."""

    backend = "torch"

    def open_streams(self):
        super().open_streams()
        owner = weakref.proxy(self)

        def await_peers(peers, transfer, flag, *rest):
            if flag == RETURNED:
                dist.barrier(owner._group())
            torch_ops.await_peers(peers, transfer, flag, *rest)

        def send_rows(rows, departures, *rest):
            if not departures.is_tentative or departures.starts[0, CLEARED]:
                passing_the_turn(owner, torch_ops.send_rows, rows, departures, *rest)

        def return_rows(*args):
            *_, transfer, _ = args
            if transfer.is_inline:
                passing_the_turn(owner, torch_ops.return_rows, *args)
            else:
                torch_ops.return_rows(*args)

        self.ops = ModuleType("taking_turns")
        vars(self.ops).update(
            vars(torch_ops),
            swap_messages=lambda *args: passing_the_turn(owner, torch_ops.swap_messages, *args),
            gather_words=lambda *args: passing_the_turn(owner, torch_ops.gather_words, *args),
            send_rows=send_rows,
            return_rows=return_rows,
            await_peers=await_peers,
        )

    def send_copies(self, *args):
        sending = super().send_copies(*args)
        dist.barrier(self._group())
        return sending

    def allocate(self, size):
        return share_within_process(self, torch.zeros(size, dtype=torch.uint8, device=self.device))


class StreamedProcesses(StreamedAllToAll):
    link_kind = LinkOfFiles


class StreamedThreads(StreamedAllToAll):
    link_kind = LinkOfThreads


class InlineThreads(StreamedAllToAll):
    """Simulated ranks must all choose alike, since their waits are collectives."""

    link_kind = type("InlineLinkOfThreads", (LinkOfThreads,), dict(most_inline_bytes=float("inf")))


class PeerThreadsOnTorch(PeerMemory):
    workspace_kind = type("SharedProcessOnTorch", (SharedProcess,), dict(backend="torch"))
