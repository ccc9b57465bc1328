"""The collectives of unequal sizes that data parallelism needs, and that vLLM's communicator for CPUs lacks."""

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Communicator(CpuCommunicator):
    def all_gatherv(self, tensors, dim, sizes):
        everyones = [None] * self.world_size
        dist.all_gather_object(everyones, tensors, self.device_group)
        return [torch.cat(parts, dim) for parts in zip(*everyones, strict=True)]

    def reduce_scatterv(self, tensor, dim, sizes):
        return self.all_reduce(tensor.clone()).split(sizes, dim)[self.rank_in_group]
