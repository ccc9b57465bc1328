"""The standalone clamped SwiGLU, with scaled 8-bit input and output."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ep_moe import kernels
from ep_moe.activation import SwiGLU
from ep_moe.autograd import Gradients, first_order
from ep_moe.kernels import Backend
from ep_moe.kernels.interface import DropInKernels
from ep_moe.kernels.types import Flexpoint

_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64)
_OPTION_DTYPES = {
    "row_count": (torch.int32, torch.int64),
    "input_scale": (torch.float32,),
    "expected_scale": (torch.float32,),
    "actual_scale": (torch.float32,),
    "checksum": (torch.int32, torch.float32),  # triton_kernels keeps the checksum among its fp32 scales.
}


def swiglu(
    a: Tensor,
    alpha: float,
    limit: Any = None,
    routing_data: Any = None,
    *,
    out_dtype: torch.dtype | None = None,
    row_count: Tensor | None = None,
    input_scale: Tensor | None = None,
    expected_scale: Tensor | None = None,
    actual_scale: Tensor | None = None,
    saturate: bool = False,
    checksum: Tensor | None = None,
    precision_config: Any = None,
    backend: Backend = "auto",
) -> Tensor:
    """`g * sigmoid(alpha * g) * (u + 1)` in fp32, where `g` and `u` are the even and odd columns of `a`.

    Differentiable in `a`. The row count, the scales and the checksum are one-element tensors on `a`'s device.

    Args:
        a: `[..., 2N]`. The result is `[..., N]`.
        alpha: The sigmoid's slope.
        limit: Clamp `g` from above and `u` on both sides. A `precision_config` may stand here instead.
        routing_data: triton_kernels' routing data, as a source of `row_count`.
        out_dtype: By default that of `a`.
        row_count: Read and write only this many rows. The rest of the result is undefined.
        input_scale: Multiplies `a` first.
        expected_scale: Divides the result before the cast.
        actual_scale: Raised to `absmax / dtype_max + 1e-30`, taken before the division. NaN counts as infinity.
        saturate: With an `expected_scale`, clamp to the dtype's range instead of overflowing.
        checksum: An int32 to which a digest of the result's bits is added.
        precision_config: triton_kernels' configuration, as a source of the limit, dtypes, scales and checksum.
        backend: As in `fused_experts`.
    """
    if hasattr(limit, "limit"):
        precision_config = limit
    if routing_data is not None and row_count is None:
        row_count = routing_data.expt_data.token_offs_raw[routing_data.n_expts_tot]
    flex = Flexpoint(row_count, input_scale, expected_scale, actual_scale, checksum, saturate)
    if precision_config is not None:
        limit = precision_config.limit
        context = precision_config.flex_ctx
        source = context.inp_data
        target = context.out_data
        scales = source.scale, target.expected_scale, target.actual_scale, target.checksum_scale
        flex = Flexpoint(row_count, *scales, context.saturate_inf)
        # In triton_kernels, 8-bit data travels in any one-byte dtype, and returns in the same.
        if a.itemsize == 1:
            result = _swiglu(a.view(source.dtype or a.dtype), alpha, limit, flex, target.dtype or a.dtype, backend)
            return result.view(a.dtype) if result.itemsize == 1 else result
    return _swiglu(a, alpha, limit, flex, out_dtype or a.dtype, backend)


def _swiglu(
    a: Tensor, alpha: float, limit: float | None, flex: Flexpoint, out_dtype: torch.dtype, backend: Backend
) -> Tensor:
    if a.dim() == 0 or a.shape[-1] % 2:
        raise ValueError(f"a must be [..., 2N], not {tuple(a.shape)}")
    if a.dtype not in _DTYPES or out_dtype not in _DTYPES:
        raise TypeError(f"swiglu takes and gives floating-point dtypes, not {a.dtype} and {out_dtype}")
    for name, dtypes in _OPTION_DTYPES.items():
        option = getattr(flex, name)
        if option is not None and not (
            isinstance(option, Tensor) and option.numel() == 1 and option.dtype in dtypes and option.device == a.device
        ):
            raise ValueError(f"{name} must be a one-element {dtypes[0]} tensor on {a.device}, not {option!r}")
    ops = kernels.select_drop_ins(backend, a.device, a.dtype, out_dtype)
    rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    out = _Swiglu.apply(rows, ops, SwiGLU(alpha, limit, up_offset=1.0), flex, out_dtype)
    return out.view(*a.shape[:-1], a.shape[-1] // 2)


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: Tensor, ops: DropInKernels, activation: SwiGLU, flex: Flexpoint, dtype: torch.dtype
    ) -> Tensor:
        out = a.new_empty(len(a), a.shape[1] // 2, dtype=dtype)
        if ctx.needs_input_grad[0]:
            # These are copied, because callers update their scales in place between the forward and the backward.
            read = (flex.row_count, flex.input_scale, flex.expected_scale)
            ctx.save_for_backward(a, *(None if option is None else option.clone() for option in read))
            ctx.ops = ops
            ctx.activation = activation
            ctx.saturate = flex.saturate
            ctx.dtype = dtype
        ops.swiglu(a, out, activation, flex)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[Tensor], grad: Tensor) -> Gradients:
        a, row_count, input_scale, expected_scale = saved
        flex = Flexpoint(row_count, input_scale, expected_scale, saturate=ctx.saturate)
        return ctx.ops.swiglu_backward(a, grad, ctx.activation, flex, ctx.dtype), None, None, None, None
