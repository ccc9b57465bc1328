"""`PeerMemory` with no GPU: its own protocol and barrier, on memory that the process or the operating system shares."""

import os
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import torch
import torch.distributed as dist

from ep_moe import PeerMemory
from ep_moe.distributed.pending import Ready
from ep_moe.kernels import torch_ops
from ep_moe.transport.workspace import Workspace

_buffers = weakref.WeakValueDictionary()


class SharedFiles(Workspace):
    """For ranks that are processes. Every rank maps every rank's file."""

    backend = "triton"
    unsupported_reason = staticmethod(lambda group: None)
    choose_device = staticmethod(lambda of_input: of_input)

    def open_stream(self):
        pass

    def start_each(self, transfers):
        return [Ready(transfer()) for transfer in transfers]

    def allocate(self, rows, width, dtype):
        with tempfile.NamedTemporaryFile() as file:
            os.truncate(file.name, rows * width * dtype.itemsize)
            maps = [torch.from_file(name, True, rows * width, dtype=dtype) for name in self.gather(file.name)]
            dist.barrier(self._group())
        return tuple(tensor.view(rows, width) for tensor in maps)


class SharedProcess(SharedFiles):
    """For simulated ranks, on any device.

    They take turns, and a turn passes only in a collective. So the barrier waits in a thread of its own. It is torch's,
    since Triton's would hold the interpreter, or the stream that the ranks share.
    """

    def __init__(self, group, device):
        super().__init__(group, device)
        kernels, self.ops = self.ops, ModuleType("with_torch_barrier")
        vars(self.ops).update(vars(kernels), barrier=torch_ops.barrier)

    def allocate(self, rows, width, dtype):
        mine = torch.zeros(rows, width, dtype=dtype, device=self.device)
        _buffers[id(mine)] = mine
        return tuple(_buffers[key] for key in self.gather(id(mine)))

    def barrier(self, timeout, *header, **steps):
        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(super().barrier, min(timeout, 60), *header, **steps)
            dist.barrier(self._group())
            return waiting.result()


class PeerProcesses(PeerMemory):
    workspace_kind = SharedFiles


class PeerThreads(PeerMemory):
    workspace_kind = SharedProcess


class PeerThreadsOnTorch(PeerMemory):
    workspace_kind = type("SharedProcessOnTorch", (SharedProcess,), dict(backend="torch"))
