"""Experts with the caller's own code in them: it runs between the same grouped GEMMs, under autograd.

Unlike the fused part, this one keeps the experts' outputs for the backward, and for trained weights the gathered input.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_moe.activation import FusedActivation
from ep_moe.autograd import Gradients, first_order
from ep_moe.experts.adapters import Adapter
from ep_moe.experts.compute import ExpertCompute, Results
from ep_moe.experts.fused import bias_gradient, weight_gradient
from ep_moe.experts.weights import ExpertWeights
from ep_moe.kernels import Kernels
from ep_moe.kernels.torch_ops.activation import split_parts
from ep_moe.kernels.types import Rows, TilePlan, Weight
from ep_moe.options import Activation, PostExpert


class CustomActivation(ExpertCompute):
    def __init__(self, activation: Activation, interleaved: bool, post_expert: PostExpert | None) -> None:
        self.activation = activation
        self.interleaved = interleaved
        self.post_expert = post_expert

    def forward(
        self,
        ops: Kernels,
        experts: ExpertWeights,
        tiles: TilePlan,
        rows: Rows,
        weights: Tensor,
        save: bool,
        earlier: Results,
    ) -> Results:
        assert isinstance(rows, Tensor)
        positions = tiles.grouping.positions
        offsets = tiles.grouping.offsets
        in_order = tiles.grouping.of_sorted_rows()
        unused = (in_order.assignments >= offsets[-1])[:, None]
        groups = _Groups(ops, tiles._replace(grouping=in_order), unused)

        inputs = _spread(rows, positions, groups)
        pre = _project_up(inputs, experts, groups)
        act = self._activate(pre, width=experts.w2.shape[2]).to(rows.dtype)
        outputs = _linear(act, experts.w2, experts.b2, groups)
        outputs = _add_adapter(outputs, act, experts.lora2, groups)
        if self.post_expert is not None:
            expert = torch.bucketize(in_order.assignments, offsets[1:], right=True).clamp(max=len(experts.w2) - 1)
            outputs = _checked("post_expert", self.post_expert(outputs, expert), outputs.shape)
        sorted_weights = _spread(weights.reshape(-1, 1), positions.reshape(-1, 1), groups)
        weighted = (outputs * sorted_weights).to(rows.dtype)
        return Results(reduced=_sum(weighted, positions, groups))

    def _activate(self, pre: Tensor, width: int) -> Tensor:
        if isinstance(self.activation, FusedActivation):
            return self.activation(*split_parts(pre, self.activation, self.interleaved))
        return _checked("activation", self.activation(pre), (len(pre), width))


class _Groups(NamedTuple):
    """The sorted rows of one call."""

    ops: Kernels
    tiles: TilePlan
    unused: Tensor  # [A, 1] The rows in no group are kept at zero, so that no garbage reaches the caller's code.

    def matmul(self, a: Tensor, w: Weight, bias: Tensor | None = None) -> Tensor:
        return self.ops.matmul(self.tiles, a.contiguous(), (w,), bias).masked_fill_(self.unused, 0)


def _project_up(inputs: Tensor, experts: ExpertWeights, groups: _Groups) -> Tensor:
    w13 = experts.w13
    biases = [None] * len(w13) if experts.b13 is None else experts.b13.chunk(len(w13), 1)
    parts = [_linear(inputs, w, bias, groups) for w, bias in zip(w13, biases, strict=True)]
    pre = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
    return _add_adapter(pre, inputs, experts.lora13, groups)


def _add_adapter(product: Tensor, rows: Tensor, adapter: Adapter | None, groups: _Groups) -> Tensor:
    if adapter is None:
        return product
    shrunk = _linear(rows, adapter.a, None, groups)
    return product + _linear(shrunk, adapter.b, None, groups)


def _checked(name: str, result: Tensor, shape: tuple[int, ...]) -> Tensor:
    if result.shape != shape:
        raise ValueError(f"{name} returned {tuple(result.shape)}, but w2 calls for {tuple(shape)}")
    return result


def _spread(rows: Tensor, positions: Tensor, groups: _Groups) -> Tensor:
    return _Spread.apply(rows, positions, groups)


def _sum(sorted_rows: Tensor, positions: Tensor, groups: _Groups) -> Tensor:
    return _Sum.apply(sorted_rows, positions, groups)


def _linear(a: Tensor, w: Weight, bias: Tensor | None, groups: _Groups) -> Tensor:
    product, _ = _Linear.apply(a, w, bias, groups)
    return product


class _Spread(torch.autograd.Function):
    """Copies each row to its sorted positions. It is the adjoint of `_Sum`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, positions: Tensor, groups: _Groups) -> Tensor:
        ctx.positions = positions
        ctx.groups = groups
        return groups.ops.spread_rows(rows, positions, len(groups.unused)).masked_fill_(groups.unused, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _sum(grad, ctx.positions, ctx.groups), None, None


class _Sum(torch.autograd.Function):
    """Adds up each token's sorted rows."""

    @staticmethod
    def forward(ctx: Any, sorted_rows: Tensor, positions: Tensor, groups: _Groups) -> Tensor:
        ctx.positions = positions
        ctx.groups = groups
        return groups.ops.sum_rows(sorted_rows, positions)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _spread(grad, ctx.positions, ctx.groups), None, None


class _Linear(torch.autograd.Function):
    """Sorted rows times their experts' weights, which may be packed."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, w: Weight, bias: Tensor | None, groups: _Groups) -> tuple[Tensor, Tensor]:
        # A frozen weight does not keep `a`, so `first_order` reaches `a` through this output.
        link = a.new_empty(0)
        needs_w = ctx.needs_input_grad[1]
        is_packed = not isinstance(w, Tensor)
        ctx.save_for_backward(a if needs_w else link, None if is_packed else w, bias)
        ctx.packed_w = w if is_packed else None
        ctx.groups = groups
        if bias is not None:
            bias = bias.contiguous()
        return groups.matmul(a, w, bias), link

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[Tensor], grad: Tensor, _link: Tensor) -> Gradients:
        a, plain_w, bias = saved
        w = ctx.packed_w if plain_w is None else plain_w
        groups: _Groups = ctx.groups
        grad = grad.contiguous()
        needs_a, needs_w, needs_bias, _ = ctx.needs_input_grad
        grad_w = weight_gradient(groups.ops, groups.tiles, w, grad, a) if needs_w else None
        grad_bias = bias_gradient(groups.ops, groups.tiles, bias, grad, None) if needs_bias else None
        grad_a = groups.matmul(grad, w.mT) if needs_a else None
        return grad_a, grad_w, grad_bias, None
