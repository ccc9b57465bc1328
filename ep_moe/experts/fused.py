"""SwiGLU experts, with the gather and the activation fused into the GEMMs. The weights may be packed."""

from collections.abc import Callable

import torch
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.autograd import Gradients
from ep_moe.experts.compute import FusedCompute, Saved, Sent
from ep_moe.experts.weights import ExpertWeights, Needs, gradient_buffer
from ep_moe.formats import Fp8Weight
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import Grouping, Rows, TilePlan, UnreducedRows, Weight


class FusedSwiGLU(FusedCompute):
    def __init__(self, activation: SwiGLU, interleaved: bool) -> None:
        self.activation, self.interleaved = activation, interleaved

    def takes_fp8(self, experts: ExpertWeights) -> bool:
        return isinstance(experts.w2, Fp8Weight)

    def forward(
        self, ops: Kernels, experts: ExpertWeights, rows: Rows, grouping: Grouping, weights: Tensor, save: bool
    ) -> tuple[UnreducedRows, Saved | None]:
        w13, w2, b13, b2, _, _ = experts
        if isinstance(rows, Tensor) and self.takes_fp8(experts):
            rows = ops.quantize_rows(rows)
        tiles = ops.plan_tiles(grouping, rows.dtype)
        act, pre = ops.swiglu_matmul(tiles, rows, w13, b13, self.activation, self.interleaved, save)
        results = UnreducedRows(ops.matmul(tiles, act, (w2,), b2), grouping.positions, weights)
        if pre is None:
            return results, None
        kept = rows if isinstance(rows, Tensor) and experts.needs_rows else pre.new_empty(0, w2.shape[1])
        return results, Saved(kept, pre)

    def backward(
        self,
        ops: Kernels,
        experts: ExpertWeights,
        saved: Saved,
        grouping: Grouping,
        weights: Tensor,
        grad: Tensor,
        needs: Needs,
        send: Callable[[UnreducedRows], Sent],
    ) -> tuple[Sent | None, Tensor | None, list[Tensor | None]]:
        tiles, grad = ops.plan_tiles(grouping, grad.dtype), grad.contiguous()
        grad_pre, weighted_act, grad_weights = ops.swiglu_backward_matmul(
            tiles, grad, experts.w2, saved.pre, weights, self.activation, self.interleaved
        )
        of_w2 = weight_gradient(ops, tiles, experts.w2.mT, weighted_act, grad).mT if needs.w2 else None
        del weighted_act
        of_rows = of_weights = None
        if needs.weights:
            of_weights = routing_gradient(grad_weights, grad, experts.b2, grouping).to(weights.dtype)
        if needs.x:
            of_rows = send(UnreducedRows(ops.matmul(tiles, grad_pre, [w.mT for w in experts.w13]), grouping.positions))
        of_w13, of_up, of_b13, of_b2 = remaining_gradients(ops, tiles, experts, saved, weights, grad, grad_pre, needs)
        return of_rows, of_weights, [of_w13, of_up, of_w2, of_b13, of_b2, None, None, None, None]

    def unsorted(self, ops: Kernels, experts: ExpertWeights, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
        """The whole inference forward in two launches, if so few tokens share an expert that sorting would not pay."""
        w13, w2, b13, b2, _, _ = experts
        if not isinstance(w2, Tensor) or (x.shape[0] != 1 and 8 * ids.numel() > w2.shape[0]):
            return None
        ids, parts = ids.contiguous(), [part for part in w13 if isinstance(part, Tensor)]
        weights = weights.contiguous()  # before the first launch, since the second reads it without waiting
        act = ops.swiglu_matvec(x, ids, parts, b13, self.activation, self.interleaved)
        return ops.matvec_sum(act, ids, weights, w2, b2)


def routing_gradient(partial: Tensor, grad: Tensor, b2: Tensor | None, grouping: Grouping) -> Tensor:
    """Add `<grad[t], b2[expert]>` to what `swiglu_backward_matmul` gave: a routing weight multiplies that bias too."""
    if b2 is not None and len(b2):
        expert = torch.bucketize(grouping.positions, grouping.offsets[1:], right=True)
        partial += (grad @ b2.to(grad.dtype).T).gather(1, expert).masked_fill(grouping.positions < 0, 0)
    return partial


def remaining_gradients(
    ops: Kernels, tiles: TilePlan, experts: ExpertWeights, saved: Saved, weights: Tensor, grad: Tensor,
    grad_pre: Tensor, needs: Needs,
) -> Gradients:  # fmt: skip
    """Those of `w13`, `up`, `b13` and `b2`, which are computed while the rows' gradient travels."""
    w13, _, b13, b2, _, _ = experts
    parts = grad_pre.chunk(2, dim=1) if len(w13) == 2 else (grad_pre,)
    return (
        weight_gradient(ops, tiles, w13[0], parts[0], saved.rows) if needs.w13 else None,
        weight_gradient(ops, tiles, w13[1], parts[1], saved.rows) if needs.up else None,
        _bias_gradient(ops, tiles, b13, grad_pre, None) if b13 is not None and needs.b13 else None,
        _bias_gradient(ops, tiles, b2, grad, weights) if b2 is not None and needs.b2 else None,
    )


def weight_gradient(ops: Kernels, tiles: TilePlan, w: Weight, sorted_rows: Tensor, token_rows: Tensor) -> Tensor:
    assert isinstance(w, Tensor), "packed weights are frozen"
    ops.weight_gradient(tiles, sorted_rows, token_rows, out := gradient_buffer(w))
    return out


def _bias_gradient(ops: Kernels, tiles: TilePlan, bias: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    ops.bias_gradient(tiles, rows, weights, out := torch.empty_like(bias))
    return out
