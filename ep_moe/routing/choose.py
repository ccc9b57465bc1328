"""From tokens to experts and weights, with the backward."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ep_moe.autograd import Gradients, first_order
from ep_moe.config import RouterConfig
from ep_moe.kernels import Backend
from ep_moe.kernels.types import accumulator_dtype
from ep_moe.routing import operators


def choose_experts(
    backend: Backend,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    selection_bias: Tensor | None,
    config: RouterConfig,
    top_k: int,
    mask: Tensor | None,
    given: Tensor | None,
    invariant: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns `ids [T, K]`, `weights [T, K]`, `logits [T, E]` and `load [E]`. Autocast does not apply."""
    with torch.autocast(x.device.type, enabled=False):
        if not (x.is_cuda and x.itemsize == 2 and x.dtype == weight.dtype):
            x, weight = (tensor.to(accumulator_dtype(x.dtype)) for tensor in (x, weight))
        logits = _Logits.apply(x, weight, backend, invariant) if invariant or x.itemsize == 2 else x @ weight.T
    if bias is not None:
        logits = logits + bias.to(logits.dtype)
    ids, weights, load = _TopK.apply(logits, top_k, selection_bias, mask, given, backend, config)
    return ids, weights, logits if mask is None else logits.masked_fill(~mask[:, None], -math.inf), load


class _Logits(torch.autograd.Function):
    """The GEMMs for which torch has no backward: an invariant one, and one from 16-bit operands to an fp32 result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, backend: Backend, invariant: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        if invariant:
            return operators.invariant_linear(x.detach(), weight.detach(), backend)
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (x, weight), (needs_x, needs_weight, _, _) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.to(x.dtype)
        return grad @ weight if needs_x else None, grad.T @ x if needs_weight else None, None, None


class _TopK(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, top_k: int, selection_bias: Tensor | None, mask: Tensor | None, given: Tensor | None,
        backend: Backend, config: RouterConfig,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        settings = operators.settings(config)
        ids, weights, load = operators.top_k(logits.detach(), top_k, selection_bias, mask, given, backend, *settings)
        ctx.save_for_backward(logits, ids, weights)
        ctx.backend, ctx.config = backend, config
        return ids, weights, load

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[Tensor], _ids: Tensor, grad: Tensor, _load: Tensor) -> Gradients:
        logits, ids, weights = (tensor.detach() for tensor in saved)
        found = operators.top_k_backward(logits, ids, weights, grad, ctx.backend, *operators.settings(ctx.config))
        return found, *[None] * 6
