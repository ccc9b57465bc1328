"""The fused experts' forward and backward, written once for all backends."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ep_moe.experts.unfused import run_unfused
from ep_moe.experts.weights import Experts, gradient_buffer
from ep_moe.formats import Fp8Weight
from ep_moe.kernels.types import Grouping, Rows, Terms

Sum = TypeVar("Sum")
Gradients = list[Tensor | None]


def run_experts(ops: ModuleType, x: Tensor, experts: Experts, grouping: Grouping, weights: Tensor) -> Tensor:
    """For each row of `x [T, H]`, the sum of its experts' outputs times `weights [T, K]`. Differentiable."""
    if not experts.is_fusable:
        return run_unfused(ops, x, experts, grouping, weights)
    if any(needed_gradients(x, experts, weights)):
        return _Experts.apply(ops, grouping, experts, x, weights, *experts.tensors)
    return ops.sum_rows(*forward(ops, x, experts, grouping, weights, keep_pre=False)[0])


def needed_gradients(x: Tensor, experts: Experts, weights: Tensor) -> list[bool]:
    """For `x`, `weights` and each of `experts.tensors`, in that order."""
    enabled = torch.is_grad_enabled()
    return [enabled and t is not None and t.requires_grad for t in (x, weights, *experts.tensors)]


def takes_fp8(experts: Experts) -> bool:
    return isinstance(experts.w2, Fp8Weight)


def forward(
    ops: ModuleType, x: Rows, experts: Experts, grouping: Grouping, weights: Tensor, keep_pre: bool
) -> tuple[Terms, Any]:
    """The terms of the output, and if asked the pre-activation, which `backward` needs."""
    if takes_fp8(experts) and isinstance(x, Tensor):
        x = ops.quantize_rows(x)
    plan = ops.plan_tiles(grouping, x.dtype)
    act, pre = ops.swiglu_matmul(plan, x, experts.w13, experts.b13, experts.activation, experts.interleaved, keep_pre)
    return Terms(ops.matmul(plan, act, (experts.w2,), experts.b2), grouping.positions, weights), pre


def backward(
    ops: ModuleType,
    x: Tensor,
    experts: Experts,
    grouping: Grouping,
    weights: Tensor,
    pre: Tensor,
    grad: Tensor,
    needs: Sequence[bool],
    add_up: Callable[[Terms], Sum],
) -> tuple[Sum | None, Tensor | None, Gradients]:
    """The gradients that `needs` asks for: of `x`, whose terms go through `add_up`; of `weights`; of the experts."""
    needs_x, needs_weights, needs_w2, needs_b13, needs_b2, *needs_w13 = needs
    w13, w2, b13, b2 = experts[:4]
    plan, grad = ops.plan_tiles(grouping, grad.dtype), grad.contiguous()

    def weight_gradient(w: Tensor, sorted_rows: Tensor, token_rows: Tensor) -> Tensor:
        out = gradient_buffer(w)
        ops.weight_gradient(plan, sorted_rows, token_rows, out)
        return out

    def bias_gradient(bias: Any, rows: Tensor, row_weights: Tensor | None) -> Tensor:
        out = torch.empty_like(bias)
        ops.bias_gradient(plan, rows, row_weights, out)
        return out

    grad_pre, weighted_act, grad_weights = ops.swiglu_backward_matmul(
        plan, grad, w2, pre, weights, experts.activation, experts.interleaved
    )
    grad_w2 = weight_gradient(w2.mT, weighted_act, grad).mT if needs_w2 else None
    del weighted_act
    if needs_weights and b2 is not None and len(b2):
        grad_weights += _down_bias_share(grad, b2, grouping)
    # Before the last products, so that a transfer can overlap them.
    grad_x = add_up(Terms(ops.matmul(plan, grad_pre, [w.mT for w in w13]), grouping.positions)) if needs_x else None
    grad_experts = [
        grad_w2,
        bias_gradient(b13, grad_pre, None) if needs_b13 else None,
        bias_gradient(b2, grad, weights) if needs_b2 else None,
        *(
            weight_gradient(w, rows, x) if needed else None
            for w, rows, needed in zip(w13, grad_pre.chunk(len(w13), dim=1), needs_w13, strict=True)
        ),
    ]
    return grad_x, grad_weights.to(weights.dtype) if needs_weights else None, grad_experts


def local_backward(ops: ModuleType, *args: Any) -> Gradients:
    """`backward` with the sum made at once, in one list."""
    grad_x, grad_weights, grad_experts = backward(ops, *args, add_up=lambda terms: ops.sum_rows(*terms))  # type: ignore[misc]
    return [grad_x, grad_weights, *grad_experts]


def _down_bias_share(grad: Tensor, b2: Tensor, grouping: Grouping) -> Tensor:
    """`<grad[t], b2[expert]>` for each slot: the down bias is weighted too."""
    expert = torch.bucketize(grouping.positions, grouping.offsets[1:], right=True)
    return (grad @ b2.to(grad.dtype).T).gather(1, expert).masked_fill(grouping.positions < 0, 0)


class _Experts(torch.autograd.Function):
    """Keeps the input, the pre-activation and the indices; never the gathered input or the experts' outputs."""

    @staticmethod
    def forward(ctx: Any, ops: ModuleType, grouping: Grouping, experts: Experts, *tensors: Tensor) -> Tensor:
        terms, pre = forward(ops, tensors[0], experts, grouping, tensors[1], keep_pre=True)
        ctx.save_for_backward(pre, *grouping.tensors, *tensors)
        ctx.ops, ctx.form = ops, experts.form
        return ops.sum_rows(*terms)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pre, slots, positions, offsets, x, weights, *tensors = ctx.saved_tensors
        experts, grouping = Experts.of(tensors, *ctx.form), Grouping(slots, positions, offsets)
        needs = ctx.needs_input_grad[3:]
        return None, None, None, *local_backward(ctx.ops, x, experts, grouping, weights, pre, grad, needs)
