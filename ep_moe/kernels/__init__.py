"""The operations that move or multiply data. None knows of autograd.

`interface` lists them by job, and three packages implement them: `torch_ops`, which is plain and documents them;
`triton_ops`; and `hopper_ops`, which is `triton_ops` with faster GEMMs. `choice` decides which kernel runs a GEMM.

Shapes, here and in the rest of the package:
    T tokens    R rows that a rank receives    K experts per token    E experts
    H hidden size    I intermediate size    A assignments, at most T * K
An assignment is one (token, k) pair, numbered `token * K + k`.
"""

import functools
import logging
from types import ModuleType
from typing import Literal

import torch

from ep_moe.kernels import torch_ops
from ep_moe.kernels.choice import choices_made as choices_made
from ep_moe.kernels.fallback import report_loss
from ep_moe.kernels.interface import DropInKernels, Kernels
from ep_moe.kernels.torch_ops import drop_ins as torch_drop_ins

# A module of operations may stand in place of a name, and then serves as it is.
Backend = Literal["auto", "torch", "triton"] | Kernels


@functools.lru_cache(maxsize=64)
def select(backend: Backend, device: torch.device, dtype: torch.dtype) -> Kernels:
    """The package of operations that serves `backend` for such tensors."""
    require_backend(backend)
    if not isinstance(backend, str):
        return backend
    if backend == "torch" or (backend == "auto" and device.type == "cpu"):
        return torch_ops
    try:
        from ep_moe.kernels import triton_ops
    except ImportError as error:
        reason: str | None = f"{error} (pip install triton)"
    else:
        reason = triton_ops.unsupported_reason(device, dtype)
    if reason is None:
        return _fastest_triton(device, dtype)
    if backend == "triton":
        raise RuntimeError(f"the Triton backend cannot run: {reason}")
    logging.getLogger("ep_moe").warning("Falling back to the slower torch backend: %s", reason)
    return torch_ops


def select_drop_ins(backend: Backend, device: torch.device, *dtypes: torch.dtype) -> DropInKernels:
    """The kernels of the standalone operators, for a call that takes or gives all of `dtypes`."""
    if any(select(backend, device, dtype).NAME == "torch" for dtype in dtypes):
        return torch_drop_ins
    from ep_moe.kernels.triton_ops import drop_ins

    return drop_ins


def require_backend(backend: object) -> None:
    if not isinstance(backend, ModuleType) and backend not in ("auto", "torch", "triton"):
        raise ValueError(f"backend must be 'auto', 'torch' or 'triton', not {backend!r}")


def _fastest_triton(device: torch.device, dtype: torch.dtype) -> Kernels:
    from ep_moe.kernels import triton_ops

    if dtype.itemsize != 2 or not triton_ops.runtime.runs_hopper_kernels(device):
        return triton_ops
    try:
        from ep_moe.kernels import hopper_ops
    except Exception as error:  # In this release of Gluon a name has moved, or a layout takes other arguments.
        report_loss("the Hopper kernels", error)
        return triton_ops
    return hopper_ops
