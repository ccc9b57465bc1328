"""The experts' forward and backward, written once for both backends."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ep_moe.experts.unfused import run_unfused
from ep_moe.experts.weights import Experts, gradient_buffer
from ep_moe.kernels.types import Grouping


def run_experts(ops: ModuleType, x: Tensor, experts: Experts, grouping: Grouping, weights: Tensor) -> Tensor:
    """For each row of `x [T, H]`, the sum of its experts' outputs times `weights [T, K]`."""
    if not experts.is_fusable:
        return run_unfused(ops, x, experts, grouping, weights)
    if needs_backward(x, experts, weights):
        tensors = (x, weights, experts.w2, experts.b13, experts.b2, *experts.w13)
        return _Experts.apply(ops, grouping, experts, *tensors)
    return _forward(ops, x, experts, grouping, weights, keep_pre=False)[0]


def needs_backward(x: Tensor, experts: Experts, weights: Tensor) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad or experts.requires_grad)


def _forward(
    ops: ModuleType, x: Tensor, experts: Experts, grouping: Grouping, weights: Tensor, keep_pre: bool
) -> tuple[Tensor, Tensor | None]:
    plan = ops.plan_tiles(grouping, x.dtype)
    act, pre = ops.swiglu_matmul(plan, x, experts.w13, experts.b13, experts.activation, experts.interleaved, keep_pre)
    outputs = ops.matmul(plan, act, (experts.w2,), experts.b2)
    return ops.sum_rows(outputs, grouping.positions, weights), pre


class _Experts(torch.autograd.Function):
    """Keeps the input, the pre-activation and the indices; never the gathered input or the experts' outputs."""

    @staticmethod
    def forward(ctx: Any, ops: ModuleType, grouping: Grouping, experts: Experts, *tensors: Tensor) -> Tensor:
        x, weights = tensors[:2]
        out, pre = _forward(ops, x, experts, grouping, weights, keep_pre=True)
        ctx.save_for_backward(pre, *grouping, *tensors)
        ctx.ops, ctx.activation, ctx.interleaved = ops, experts.activation, experts.interleaved
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pre, slots, positions, offsets, x, weights, w2, b13, b2, *w13 = ctx.saved_tensors
        needs_x, needs_weights, needs_w2, needs_b13, needs_b2, *needs_w13 = ctx.needs_input_grad[3:]
        ops, grouping, grad = ctx.ops, Grouping(slots, positions, offsets), grad.contiguous()
        plan = ops.plan_tiles(grouping, x.dtype)

        def weight_gradient(w: Tensor, sorted_rows: Tensor, token_rows: Tensor) -> Tensor:
            out = gradient_buffer(w)
            ops.weight_gradient(plan, sorted_rows, token_rows, out)
            return out

        def bias_gradient(bias: Tensor, rows: Tensor, row_weights: Tensor | None) -> Tensor:
            out = torch.empty_like(bias)
            ops.bias_gradient(plan, rows, row_weights, out)
            return out

        grad_pre, weighted_act, grad_weights = ops.swiglu_backward_matmul(
            plan, grad, w2, pre, weights, ctx.activation, ctx.interleaved
        )
        grad_w2 = weight_gradient(w2.mT, weighted_act, grad).mT if needs_w2 else None
        del weighted_act
        if needs_weights and b2 is not None and len(b2):
            grad_weights += _down_bias_share(grad, b2, grouping)
        return (
            None,
            None,
            None,
            ops.sum_rows(ops.matmul(plan, grad_pre, [w.mT for w in w13]), positions) if needs_x else None,
            grad_weights.to(weights.dtype) if needs_weights else None,
            grad_w2,
            bias_gradient(b13, grad_pre, None) if needs_b13 else None,
            bias_gradient(b2, grad, weights) if needs_b2 else None,
            *(
                weight_gradient(w, rows, x) if needed else None
                for w, rows, needed in zip(w13, grad_pre.chunk(len(w13), dim=1), needs_w13, strict=True)
            ),
        )


def _down_bias_share(grad: Tensor, b2: Tensor, grouping: Grouping) -> Tensor:
    """`<grad[t], b2[expert]>` for each slot: the down bias is weighted too."""
    expert = torch.bucketize(grouping.positions, grouping.offsets[1:], right=True)
    return (grad @ b2.to(grad.dtype).T).gather(1, expert).masked_fill(grouping.positions < 0, 0)
