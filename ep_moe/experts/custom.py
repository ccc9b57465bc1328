"""Experts with the caller's own code in them: it runs between the same grouped GEMMs, under autograd.

Unlike the fused part, this one keeps the experts' outputs for the backward, and for trained weights the gathered input.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.autograd import Gradients, first_order
from ep_moe.experts.adapters import Adapter
from ep_moe.experts.compute import ExpertCompute, Results
from ep_moe.experts.fused import weight_gradient
from ep_moe.experts.weights import ExpertWeights
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import Rows, TilePlan, Weight, split_gate_up
from ep_moe.options import Activation, PostExpert


class CustomActivation(ExpertCompute):
    def __init__(self, activation: Activation, interleaved: bool, post_expert: PostExpert | None) -> None:
        self.activation, self.interleaved, self.post_expert = activation, interleaved, post_expert

    def forward(
        self, ops: Kernels, experts: ExpertWeights, tiles: TilePlan, rows: Rows, weights: Tensor, save: bool,
        earlier: Results,
    ) -> Results:  # fmt: skip
        assert isinstance(rows, Tensor)
        (w13, w2, b13, b2, lora13, lora2), (_, positions, offsets, _) = experts, tiles.grouping
        tiles = tiles._replace(grouping=tiles.grouping.of_sorted_rows())
        order = tiles.grouping.assignments
        groups = _Groups(ops, tiles, (order >= offsets[-1])[:, None])

        gathered = _Move.apply(rows, positions, groups, True)
        biases = [None] * 2 if b13 is None else b13.chunk(len(w13), 1)
        parts = [_linear(gathered, w, bias, groups) for w, bias in zip(w13, biases, strict=False)]
        pre = _adapted(parts[0] if len(parts) == 1 else torch.cat(parts, dim=1), gathered, lora13, groups)
        if isinstance(self.activation, SwiGLU):
            act = self.activation(*split_gate_up(pre, self.interleaved))
        else:
            act = _checked("activation", self.activation(pre), (len(pre), w2.shape[2]))
        act = act.to(rows.dtype)
        outputs = _adapted(_linear(act, w2, b2, groups), act, lora2, groups)
        if self.post_expert is not None:
            expert = torch.bucketize(order, offsets[1:], right=True).clamp(max=len(w2) - 1)
            outputs = _checked("post_expert", self.post_expert(outputs, expert), outputs.shape)
        sorted_weights = _Move.apply(weights.reshape(-1, 1), positions.reshape(-1, 1), groups, True)
        return Results(_Move.apply((outputs * sorted_weights).to(rows.dtype), positions, groups, False))


class _Groups(NamedTuple):
    """The sorted rows of one call."""

    ops: Kernels
    tiles: TilePlan
    unused: Tensor  # [A, 1] rows in no group. Kept at zero, so that no garbage reaches the caller's code.

    def matmul(self, a: Tensor, w: Weight, bias: Tensor | None = None) -> Tensor:
        return self.ops.matmul(self.tiles, a.contiguous(), (w,), bias).masked_fill_(self.unused, 0)


def _adapted(product: Tensor, rows: Tensor, adapter: Adapter | None, groups: _Groups) -> Tensor:
    if adapter is None:
        return product
    return product + _linear(_linear(rows, adapter.a, None, groups), adapter.b, None, groups)


def _checked(name: str, result: Tensor, shape: tuple[int, ...]) -> Tensor:
    if result.shape != shape:
        raise ValueError(f"{name} returned {tuple(result.shape)}, but w2 calls for {tuple(shape)}")
    return result


class _Move(torch.autograd.Function):
    """Rows to their sorted `positions`, or their sums back. Each way is the other's backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, positions: Tensor, groups: _Groups, outward: bool) -> Tensor:
        ctx.adjoint = positions, groups, not outward
        if outward:
            return groups.ops.spread_rows(x, positions, len(groups.unused)).masked_fill_(groups.unused, 0)
        return groups.ops.sum_rows(x, positions)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Move.apply(grad, *ctx.adjoint), None, None, None


def _linear(a: Tensor, w: Weight, bias: Tensor | None, groups: _Groups) -> Tensor:
    product, _ = _Linear.apply(a, w, bias, groups)
    return product


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, w: Weight, bias: Tensor | None, groups: _Groups) -> tuple[Tensor, Tensor]:
        plain, ctx.packed = (w, None) if isinstance(w, Tensor) else (None, w)
        link = a.new_empty(0)  # A frozen weight does not keep `a`, so `first_order` reaches it through this output.
        ctx.save_for_backward(a if ctx.needs_input_grad[1] else link, plain, bias)
        ctx.groups = groups
        return groups.matmul(a, w, None if bias is None else bias.contiguous()), link

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[Tensor], grad: Tensor, _link: Tensor) -> Gradients:
        (a, w, bias), groups, grad = saved, ctx.groups, grad.contiguous()
        w = ctx.packed if w is None else w
        needs_a, needs_w, needs_bias, _ = ctx.needs_input_grad
        grad_w = grad_bias = None
        if needs_w:
            grad_w = weight_gradient(groups.ops, groups.tiles, w, grad, a)
        if needs_bias:
            groups.ops.bias_gradient(groups.tiles, grad, None, grad_bias := bias.new_empty(bias.shape))
        return groups.matmul(grad, w.mT) if needs_a else None, grad_w, grad_bias, None
