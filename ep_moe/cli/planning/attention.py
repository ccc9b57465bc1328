"""Attention that allocates what a GPU's fused kernels do. For some shapes, the CPU's would keep all the scores."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ep_moe.autograd import Gradients
from ep_moe.integrations.subclassing import overriding


def fused_attention() -> AbstractContextManager[None]:
    return overriding(torch.nn.functional, scaled_dot_product_attention=_attend)


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    bias = None if attn_mask is None else attn_mask.to(dtype)  # The kernels add a mask, so each call converts it.
    return _Attention.apply(query.to(dtype), key.to(dtype), value.to(dtype), bias)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        *batch, heads, length, _ = query.shape
        out = query.new_empty(*batch, length, heads, value.shape[-1]).transpose(-3, -2)
        log_sum_exp = query.new_empty(*batch, heads, length, dtype=torch.float32)
        ctx.save_for_backward(query, key, value, bias, out, log_sum_exp)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        inputs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        return tuple(torch.empty_like(tensor) if is_needed else None for tensor, is_needed in inputs)
