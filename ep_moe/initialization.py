"""A layer's first weights."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def initialize(matrices: Iterable[Tensor], zeros: Iterable[Tensor | None], generator: torch.Generator | None) -> None:
    """Draw `matrices` as `nn.Linear` does."""
    for matrix in matrices:
        bound, whole = matrix.shape[1] ** -0.5, plain_like(matrix)
        store(matrix, whole.uniform_(-bound, bound, generator=generator))
    for tensor in zeros:
        if tensor is not None:
            tensor.zero_()


def plain_like(tensor: Tensor) -> Tensor:
    """Room for the whole of a DTensor, or a plain tensor itself."""
    return (
        torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device) if hasattr(tensor, "to_local") else tensor
    )


@torch.no_grad()
def store(tensor: Any, whole: Tensor) -> None:
    """Keep this rank's part of what `plain_like` gave."""
    if whole is not tensor:
        from torch.distributed.tensor import distribute_tensor

        tensor.copy_(distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None))
