"""Experts with the caller's own code in them: it runs between the same grouped products, under autograd.

Unlike the fused path, this one keeps the gathered input and the experts' outputs for the backward.
"""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ep_moe.activation import SwiGLU
from ep_moe.experts.weights import Experts, gradient_buffer
from ep_moe.kernels.types import Grouping, Weight, split_gate_up


class _Rows(NamedTuple):
    """The sorted rows of one call."""

    ops: ModuleType
    plan: Any
    unused: Tensor  # [A, 1] rows in no group. Kept at zero, so that no garbage reaches the caller's code.

    def product(self, a: Tensor, w: Weight, bias: Tensor | None = None) -> Tensor:
        return self.ops.matmul(self.plan, a.contiguous(), (w,), bias).masked_fill_(self.unused, 0)


def run_unfused(ops: ModuleType, x: Tensor, experts: Experts, grouping: Grouping, weights: Tensor) -> Tensor:
    positions, offsets, (count, _, inter) = grouping.positions, grouping.offsets, experts.w2.shape
    order = torch.arange(len(grouping.slots), dtype=torch.int32, device=x.device)
    plan = ops.plan_tiles(Grouping(order, order[:, None], offsets, grouping.headroom), x.dtype)
    rows = _Rows(ops, plan, (order >= offsets[-1])[:, None])

    gathered, parts = _Spread.apply(x, positions, rows), experts.w13
    biases = [None] * len(parts) if experts.b13 is None else experts.b13.chunk(len(parts), dim=1)
    products = [_Linear.apply(gathered, w, bias, rows) for w, bias in zip(parts, biases, strict=True)]
    pre = products[0] if len(parts) == 1 else torch.cat(products, dim=1)
    if isinstance(experts.activation, SwiGLU):
        act = experts.activation(*split_gate_up(pre, experts.interleaved))
    else:
        act = _checked("activation", experts.activation(pre), (len(pre), inter))
    outputs = _Linear.apply(act.to(x.dtype), experts.w2, experts.b2, rows)
    if experts.post_expert is not None:
        expert = torch.bucketize(order, offsets[1:], right=True).clamp(max=count - 1)
        outputs = _checked("post_expert", experts.post_expert(outputs, expert), outputs.shape)
    sorted_weights = _Spread.apply(weights.reshape(-1, 1), positions.reshape(-1, 1), rows)
    return _Sum.apply((outputs * sorted_weights).to(x.dtype), positions, rows)


def _checked(name: str, result: Tensor, shape: tuple[int, ...]) -> Tensor:
    if result.shape != shape:
        raise ValueError(f"{name} returned {tuple(result.shape)}, but w2 calls for {tuple(shape)}")
    return result


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, positions: Tensor, rows: _Rows) -> Tensor:
        ctx.arguments = positions, rows
        return rows.ops.spread_rows(x, positions, len(rows.unused)).masked_fill_(rows.unused, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Sum.apply(grad, *ctx.arguments), None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sorted_rows: Tensor, positions: Tensor, rows: _Rows) -> Tensor:
        ctx.arguments = positions, rows
        return rows.ops.sum_rows(sorted_rows, positions)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Spread.apply(grad, *ctx.arguments), None, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, w: Weight, bias: Tensor | None, rows: _Rows) -> Tensor:
        plain, ctx.packed = (w, None) if isinstance(w, Tensor) else (None, w)
        ctx.save_for_backward(a, plain, bias)
        ctx.rows = rows
        return rows.product(a, w, None if bias is None else bias.contiguous())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, w, bias), rows, grad = ctx.saved_tensors, ctx.rows, grad.contiguous()
        w = ctx.packed if w is None else w
        needs_a, needs_w, needs_bias, _ = ctx.needs_input_grad
        grad_w = grad_bias = None
        if needs_w:
            rows.ops.weight_gradient(rows.plan, grad, a, grad_w := gradient_buffer(w))
        if needs_bias:
            rows.ops.bias_gradient(rows.plan, grad, None, grad_bias := bias.new_empty(bias.shape))
        return rows.product(grad, w.mT) if needs_a else None, grad_w, grad_bias, None
