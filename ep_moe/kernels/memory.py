"""Small tensors that outlive the call which makes them."""

import functools

import torch
from torch import Tensor


def lasting_copy(values: Tensor, device: torch.device) -> Tensor:
    """With no host sync, and outside the memory pool of any CUDA graph that `torch.compile` is warming up."""
    with torch.inference_mode(False):
        if device.type != "cuda":
            return values.to(device, copy=True)
        with torch.cuda.use_mem_pool(_pool(device), device):
            out = torch.empty_like(values, device=device)
        return out.copy_(values, non_blocking=True)


@functools.cache
def _pool(device: torch.device) -> "torch.cuda.MemPool":
    with torch.cuda.device(device):
        return torch.cuda.MemPool()
