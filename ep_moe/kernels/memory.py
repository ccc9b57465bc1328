"""Small tensors that outlive the call which makes them."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_pool_lock = threading.Lock()  # Only one thread at a time may allocate from one of torch's pools.


def lasting_copy(values: Tensor, device: torch.device) -> Tensor:
    """A copy of `values` on `device`, made with no host sync."""
    with torch.inference_mode(False):
        if device.type != "cuda":
            return values.to(device, copy=True)
        with outside_graphs(device):
            out = torch.empty_like(values, device=device)
        return out.copy_(values, non_blocking=True)


@contextmanager
def outside_graphs(device: torch.device) -> Iterator[None]:
    """Allocate outside the memory pool of any CUDA graph that `torch.compile` is warming up."""
    with _pool_lock, torch.cuda.use_mem_pool(_pool(device), device):
        yield


@functools.cache
def _pool(device: torch.device) -> "torch.cuda.MemPool":
    with torch.cuda.device(device):
        return torch.cuda.MemPool()
