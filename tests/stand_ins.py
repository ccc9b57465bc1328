"""`PeerMemory` with no GPU: its own kernels and protocol, on memory that the operating system shares."""

import os
import tempfile

import torch
import torch.distributed as dist

from ep_moe import PeerMemory
from ep_moe.transport.pending import Pending
from ep_moe.transport.workspace import Workspace


class SharedFiles(Workspace):
    """For ranks that are processes. Every rank maps every rank's file, and they meet in the real barrier."""

    obstacle = staticmethod(lambda group: None)
    choose_device = staticmethod(lambda of_input: of_input)

    def open_stream(self):
        self.mapped = []

    def start(self, transfer):
        result = transfer()
        return Pending(lambda: result)

    def gather(self, value):
        values = [None] * self.ranks
        dist.all_gather_object(values, value, group=self._group())
        return values

    def allocate(self, rows, width, dtype):
        with tempfile.NamedTemporaryFile() as file:
            os.truncate(file.name, rows * width * dtype.itemsize)
            maps = [torch.from_file(name, True, rows * width, dtype=dtype) for name in self.gather(file.name)]
            dist.barrier(self._group())
        self.mapped += maps
        return maps[self.rank].view(rows, width), [tensor.data_ptr() for tensor in maps]


class SharedProcess(SharedFiles):
    """For simulated ranks, on any device. They take turns, so they must wait in the group, not in a kernel."""

    def allocate(self, rows, width, dtype):
        mine = torch.zeros(rows, width, dtype=dtype, device=self.device)
        return mine, self.gather(mine.data_ptr())

    def meet(self, timeout, header=None, complaints=None):
        for rank, words in enumerate(self.gather(None if header is None else header.cpu())):
            if words is not None:
                self._headers.rows[rank, : len(words)] = words
        if complaints:
            assert (self._headers.rows[:, : len(header)] == header).all()
        return self._headers.rows


class PeerProcesses(PeerMemory):
    workspace_kind = SharedFiles


class PeerThreads(PeerMemory):
    workspace_kind = SharedProcess
