"""The operations that move or multiply data, twice: `triton_ops` and its plain twin `torch_ops`.

Both packages export the same functions, and `torch_ops` documents them. Neither knows of autograd.

Shapes, here and in the rest of the package:
    T tokens (on the expert side, rows received)    K experts per token    E experts
    H hidden size    I intermediate size    A assignments, at most T * K
A slot is one (token, k) pair, numbered `token * K + k`.
"""

import functools
import logging
from types import ModuleType
from typing import Literal

import torch

from ep_moe.kernels import torch_ops

Backend = Literal["auto", "torch", "triton"]


@functools.cache
def select(backend: Backend, device: torch.device, dtype: torch.dtype) -> ModuleType:
    """The package of operations that serves `backend` for such tensors."""
    if backend not in ("auto", "torch", "triton"):
        raise ValueError(f"backend must be 'auto', 'torch' or 'triton', not {backend!r}")
    if backend == "torch" or (backend == "auto" and device.type == "cpu"):
        return torch_ops
    try:
        from ep_moe.kernels import triton_ops
    except ImportError as error:
        obstacle: str | None = f"{error} (pip install triton)"
    else:
        obstacle = triton_ops.obstacle(device, dtype)
    if obstacle is None:
        return triton_ops
    if backend == "triton":
        raise RuntimeError(f"the Triton backend cannot run: {obstacle}")
    logging.getLogger("ep_moe").warning("Falling back to the slower torch backend: %s", obstacle)
    return torch_ops
