"""The standalone SwiGLU on interleaved columns."""

import math

import torch
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.kernels.torch_ops.activation import activate_with_slopes
from ep_moe.kernels.types import CHECKSUM_STRIDE, Flexpoint, accumulator_dtype, as_integers, dtype_max, split_gate_up


def swiglu(a: Tensor, out: Tensor, activation: SwiGLU, flex: Flexpoint) -> None:
    """Activate the counted rows of `a [M, 2N]` into `out [M, N]`."""
    result = activation(*_scaled_inputs(a, flex))
    largest = dtype_max(out.dtype)
    if flex.actual_scale is not None:
        absmax = result.abs().nan_to_num(math.inf, math.inf).max() if result.numel() else 0.0
        flex.actual_scale.clamp_(min=absmax / largest + 1e-30)
    if flex.expected_scale is not None:
        result = result / flex.expected_scale.reshape(())
        if flex.saturate:
            result = result.clamp(-largest, largest)
    result = result.to(out.dtype)
    out[: len(result)] = result
    if flex.checksum is not None:
        bits = as_integers(result).flatten().long()
        multipliers = torch.arange(len(bits), device=bits.device) * CHECKSUM_STRIDE + 1
        flex.checksum.view(torch.int32).add_((bits * multipliers).sum().int())


def swiglu_backward(a: Tensor, grad: Tensor, activation: SwiGLU, flex: Flexpoint, out_dtype: torch.dtype) -> Tensor:
    """The gradient of `a`: zero in uncounted rows and where the output saturated."""
    result, *slopes = activate_with_slopes(activation, *_scaled_inputs(a, flex))
    grad = grad[: len(result)].to(result.dtype)
    if flex.input_scale is not None:
        grad = grad * flex.input_scale.reshape(())
    if flex.expected_scale is not None:
        expected = flex.expected_scale.reshape(())
        grad = grad / expected
        if flex.saturate:
            grad = grad.masked_fill((result / expected).abs() > dtype_max(out_dtype), 0)
    grad_a = result.new_zeros(a.shape)
    grad_a[: len(result)] = torch.stack([grad * slope for slope in slopes], dim=-1).flatten(1)
    return grad_a.to(a.dtype)


def _scaled_inputs(a: Tensor, flex: Flexpoint) -> tuple[Tensor, Tensor]:
    if flex.row_count is not None:
        a = a[: max(int(flex.row_count), 0)]
    a = a.to(accumulator_dtype(a.dtype))
    return split_gate_up(a if flex.input_scale is None else a * flex.input_scale.reshape(()), interleaved=True)
