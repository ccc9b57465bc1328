"""From tokens to experts and weights, with the backward."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ep_moe import kernels
from ep_moe.autograd import Gradients, first_order
from ep_moe.config import RouterConfig
from ep_moe.kernels import Backend, Kernels
from ep_moe.kernels.types import accumulator_dtype
from ep_moe.routing.operators import TracedKernels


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
    """Returns `ids [T, K]`, `weights [T, K]`, `logits [T, E]` and `load [E]`, before any drop. No autocast applies."""
    device_type = x.device.type
    is_autocast = torch.is_autocast_enabled(device_type)
    with torch.autocast(device_type, enabled=False) if is_autocast else contextlib.nullcontext():
        if not (x.is_cuda and x.itemsize == 2 and x.dtype == weight.dtype):
            precise = accumulator_dtype(x.dtype)
            x = x.to(precise)
            weight = weight.to(precise)
        logits = _Logits.apply(x, weight, backend, invariant) if invariant or x.itemsize == 2 else x @ weight.T
    if bias is not None:
        logits = logits + bias.to(logits.dtype)
    if given is not None and config.capacity_factor is not None:
        own, _, _ = _TopK.apply(logits.detach(), top_k, selection_bias, mask, None, backend, config)
        given = _before_drops(given, own)
    ids, weights, load = _TopK.apply(logits, top_k, selection_bias, mask, given, backend, config)
    if mask is not None:
        logits = logits.masked_fill(~mask[:, None], -math.inf)
    return ids, weights, logits, load


def _kernels_for(backend: Backend, tensor: Tensor) -> Kernels | TracedKernels:
    if torch.compiler.is_compiling():
        return TracedKernels(backend)
    return kernels.select(backend, tensor.device, tensor.dtype)


def _before_drops(given: Tensor, own: Tensor) -> Tensor:
    """Put the router's `own` best choices that `given [T, K]` lacks in place of its ids of -1.

    Under a capacity, -1 stands for a choice that was dropped. It counted in the load and in normalizing the others.
    """
    is_given = (own[:, :, None] == given[:, None, :]).any(2)
    lacking = own.gather(1, is_given.byte().argsort(dim=1, stable=True))
    is_dropped = given == -1
    return torch.where(is_dropped, lacking.gather(1, (is_dropped.cumsum(1) - 1).clamp(min=0)), given)


class _Logits(torch.autograd.Function):
    """The GEMMs for which torch has no backward: an invariant one, and one from 16-bit operands to an fp32 result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, backend: Backend, invariant: bool) -> Tensor:
        needs_x, needs_weight, _, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        if invariant:
            return _kernels_for(backend, x).invariant_linear(x.detach(), weight.detach())
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        grad = grad.to(weight.dtype if x is None else x.dtype)
        grad_x = None if weight is None else grad @ weight
        grad_weight = None if x is None else grad.T @ x
        return grad_x, grad_weight, None, None


class _TopK(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        top_k: int,
        selection_bias: Tensor | None,
        mask: Tensor | None,
        given: Tensor | None,
        backend: Backend,
        config: RouterConfig,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ops = _kernels_for(backend, logits)
        ids, weights, load = ops.route(logits.detach(), selection_bias, config, top_k, mask, given)
        ctx.save_for_backward(logits, ids, weights)
        ctx.backend = backend
        ctx.config = config
        return ids, weights, load

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[Tensor], _ids: Tensor, grad: Tensor, _load: Tensor) -> Gradients:
        logits, ids, weights = saved
        ops = _kernels_for(ctx.backend, logits)
        grad_logits = ops.route_backward(logits.detach(), ids, weights.detach(), grad, ctx.config)
        return grad_logits, None, None, None, None, None, None
