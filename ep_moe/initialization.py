"""A layer's first weights."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ep_moe.dtensors import plain_like, store


@torch.no_grad()
def initialize(matrices: Iterable[Tensor], zeros: Iterable[Tensor | None], generator: torch.Generator | None) -> None:
    """Draw `matrices` as `nn.Linear` does."""
    for matrix in matrices:
        bound, whole = matrix.shape[1] ** -0.5, plain_like(matrix)
        store(matrix, whole.uniform_(-bound, bound, generator=generator))
    for tensor in zeros:
        if tensor is not None:
            tensor.zero_()
