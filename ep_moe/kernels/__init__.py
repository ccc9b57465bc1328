"""The operations that move or multiply data, twice: `triton_ops` and its plain twin `torch_ops`.

Both packages export the same functions, and `torch_ops` documents them. Neither knows of autograd.
`gluon_ops` is `triton_ops` with faster products for Hopper.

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
from ep_moe.kernels.fallback import report_loss

Backend = Literal["auto", "torch", "triton"] | ModuleType  # a module with the same functions serves as it is


@functools.lru_cache(maxsize=64)
def select(backend: Backend, device: torch.device, dtype: torch.dtype) -> ModuleType:
    """The package of operations that serves `backend` for such tensors."""
    if isinstance(backend, ModuleType):
        return backend
    require_backend(backend)
    if backend == "torch" or (backend == "auto" and device.type == "cpu"):
        return torch_ops
    try:
        from ep_moe.kernels import triton_ops
    except ImportError as error:
        obstacle: str | None = f"{error} (pip install triton)"
    else:
        obstacle = triton_ops.obstacle(device, dtype)
    if obstacle is None:
        return _fastest_triton(device, dtype)
    if backend == "triton":
        raise RuntimeError(f"the Triton backend cannot run: {obstacle}")
    logging.getLogger("ep_moe").warning("Falling back to the slower torch backend: %s", obstacle)
    return torch_ops


def require_backend(backend: object) -> None:
    if not isinstance(backend, ModuleType) and backend not in ("auto", "torch", "triton"):
        raise ValueError(f"backend must be 'auto', 'torch' or 'triton', not {backend!r}")


def _fastest_triton(device: torch.device, dtype: torch.dtype) -> ModuleType:
    from ep_moe.kernels import triton_ops

    if dtype.itemsize != 2 or not triton_ops.runtime.runs_gluon(device):
        return triton_ops
    try:
        from ep_moe.kernels import gluon_ops
    except Exception as error:  # a name has moved, or a layout takes other arguments
        report_loss("the Hopper kernels", error)
        return triton_ops
    return gluon_ops
