"""Small tensors that outlive the call which makes them."""

import functools
from contextlib import AbstractContextManager

import torch
from torch import Tensor


def lasting_copy(values: Tensor, device: torch.device) -> Tensor:
    """With no host sync."""
    with torch.inference_mode(False):
        if device.type != "cuda":
            return values.to(device, copy=True)
        with outside_graphs(device):
            out = torch.empty_like(values, device=device)
        return out.copy_(values, non_blocking=True)


def outside_graphs(device: torch.device) -> AbstractContextManager[None]:
    """Allocate outside the memory pool of any CUDA graph that `torch.compile` is warming up."""
    return torch.cuda.use_mem_pool(_pool(device), device)


@functools.cache
def _pool(device: torch.device) -> "torch.cuda.MemPool":
    with torch.cuda.device(device):
        return torch.cuda.MemPool()
