"""What the kernels need to know of a dtype."""

import torch
from torch import Tensor

# The value for fp16 is one step below its largest, as in the flexpoint convention.
_LARGEST = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0, torch.float16: 65472.0}
_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def dtype_max(dtype: torch.dtype) -> float:
    return _LARGEST.get(dtype) or torch.finfo(dtype).max


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def as_integers(tensor: Tensor) -> Tensor:
    """A view of the same bits."""
    return tensor.view(_INTEGERS_BY_SIZE[tensor.itemsize])
