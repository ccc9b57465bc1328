"""Small tables of integers that stay on the device, so that no call has to copy them there."""

import functools

import torch
from torch import Tensor

from ep_moe.kernels.memory import lasting_copy


@functools.cache
def constant(values: tuple[int, ...], device: torch.device) -> Tensor:
    """It is never freed, since a CUDA graph may hold its address."""
    return lasting_copy(torch.tensor(values, dtype=torch.int32, device="cpu"), device)
