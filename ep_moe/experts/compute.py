"""The fused experts' forward and backward, written once for all backends."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ep_moe.experts.weights import Experts, Inputs, gradient_buffer
from ep_moe.formats import Fp8Weight
from ep_moe.kernels.types import Grouping, Rows, Terms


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
    needs: Inputs,
    add_up: Callable[[Terms], Any],
) -> Inputs:
    """The gradients that `needs` asks for. That of `x` is what `add_up` makes of its terms."""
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
    grad_w2 = weight_gradient(w2.mT, weighted_act, grad).mT if needs.w2 else None
    del weighted_act
    if needs.weights and b2 is not None and len(b2):
        grad_weights += _down_bias_share(grad, b2, grouping)
    # Before the last products, so that a transfer can overlap them.
    grad_x = add_up(Terms(ops.matmul(plan, grad_pre, [w.mT for w in w13]), grouping.positions)) if needs.x else None
    grad_parts = grad_pre.chunk(len(w13), dim=1)
    return Inputs(
        x=grad_x,
        weights=grad_weights.to(weights.dtype) if needs.weights else None,
        w13=weight_gradient(w13[0], grad_parts[0], x) if needs.w13 else None,
        up=weight_gradient(w13[1], grad_parts[1], x) if needs.up else None,
        w2=grad_w2,
        b13=bias_gradient(b13, grad_pre, None) if needs.b13 else None,
        b2=bias_gradient(b2, grad, weights) if needs.b2 else None,
    )


def _down_bias_share(grad: Tensor, b2: Tensor, grouping: Grouping) -> Tensor:
    """`<grad[t], b2[expert]>` for each slot: the down bias is weighted too."""
    expert = torch.bucketize(grouping.positions, grouping.offsets[1:], right=True)
    return (grad @ b2.to(grad.dtype).T).gather(1, expert).masked_fill(grouping.positions < 0, 0)
