"""Handling DTensors without importing them, which takes a second."""

from typing import Any

import torch
from torch import Tensor


def is_dtensor(value: object) -> bool:
    return hasattr(type(value), "to_local")


def plain_like(tensor: Tensor) -> Tensor:
    """Room for the whole of a DTensor, or a plain tensor itself."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device) if is_dtensor(tensor) else tensor


@torch.no_grad()
def store(tensor: Any, whole: Tensor) -> None:
    """Keep this rank's part of what `plain_like` gave."""
    if whole is not tensor:
        from torch.distributed.tensor import distribute_tensor

        tensor.copy_(distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None))
