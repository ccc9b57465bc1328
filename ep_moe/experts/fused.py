"""SwiGLU experts, with the gather and the activation fused into the GEMMs. The weights may be packed."""

from collections.abc import Callable

import torch
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.experts.compute import FusedCompute, Saved, Sent
from ep_moe.experts.weights import ExpertWeights, Matrices, Needs, gradient_buffer
from ep_moe.formats import Fp8Weight
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import Grouping, Rows, UnreducedRows


class FusedSwiGLU(FusedCompute):
    def __init__(self, activation: SwiGLU, interleaved: bool) -> None:
        self.activation, self.interleaved = activation, interleaved

    def takes_fp8(self, experts: ExpertWeights) -> bool:
        return isinstance(experts.w2, Fp8Weight)

    def forward(
        self, ops: Kernels, experts: ExpertWeights, rows: Rows, grouping: Grouping, weights: Tensor, save: bool
    ) -> tuple[UnreducedRows, Saved | None]:
        w13, w2, b13, b2 = experts
        if isinstance(rows, Tensor) and self.takes_fp8(experts):
            rows = ops.quantize_rows(rows)
        tiles = ops.plan_tiles(grouping, rows.dtype)
        act, pre = ops.swiglu_matmul(tiles, rows, w13, b13, self.activation, self.interleaved, save)
        results = UnreducedRows(ops.matmul(tiles, act, (w2,), b2), grouping.positions, weights)
        if pre is None:
            return results, None
        kept = rows if isinstance(rows, Tensor) and not experts.is_packed else pre.new_empty(0, w2.shape[1])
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
        (w13, w2, b13, b2), tiles, grad = experts, ops.plan_tiles(grouping, grad.dtype), grad.contiguous()

        def weight_gradient(w: Matrices, sorted_rows: Tensor, token_rows: Tensor, transposed: bool = False) -> Tensor:
            assert isinstance(w, Tensor), "packed weights are frozen"
            ops.weight_gradient(tiles, sorted_rows, token_rows, out := gradient_buffer(w.mT if transposed else w))
            return out.mT if transposed else out

        def bias_gradient(bias: Tensor, rows: Tensor, row_weights: Tensor | None) -> Tensor:
            ops.bias_gradient(tiles, rows, row_weights, out := torch.empty_like(bias))
            return out

        grad_pre, weighted_act, grad_weights = ops.swiglu_backward_matmul(
            tiles, grad, w2, saved.pre, weights, self.activation, self.interleaved
        )
        grad_w2 = weight_gradient(w2, weighted_act, grad, transposed=True) if needs.w2 else None
        del weighted_act
        if needs.weights and b2 is not None and len(b2):
            grad_weights += _down_bias_share(grad, b2, grouping)
        grad_rows = None
        if needs.x:
            grad_rows = send(UnreducedRows(ops.matmul(tiles, grad_pre, [w.mT for w in w13]), grouping.positions))
        grad_parts = grad_pre.chunk(2, dim=1) if len(w13) == 2 else (grad_pre,)
        of_experts = [
            weight_gradient(w13[0], grad_parts[0], saved.rows) if needs.w13 else None,
            weight_gradient(w13[1], grad_parts[1], saved.rows) if needs.up else None,
            grad_w2,
            bias_gradient(b13, grad_pre, None) if b13 is not None and needs.b13 else None,
            bias_gradient(b2, grad, weights) if b2 is not None and needs.b2 else None,
        ]
        return grad_rows, grad_weights.to(weights.dtype) if needs.weights else None, of_experts

    def unsorted(self, ops: Kernels, experts: ExpertWeights, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
        """The whole inference forward in two launches, if so few tokens share an expert that sorting would not pay."""
        w13, w2, b13, b2 = experts
        if not isinstance(w2, Tensor) or (x.shape[0] != 1 and 8 * ids.numel() > w2.shape[0]):
            return None
        ids, parts = ids.contiguous(), [part for part in w13 if isinstance(part, Tensor)]
        weights = weights.contiguous()  # before the first launch, since the second reads it without waiting
        act = ops.swiglu_matvec(x, ids, parts, b13, self.activation, self.interleaved)
        return ops.matvec_sum(act, ids, weights, w2, b2)


def _down_bias_share(grad: Tensor, b2: Tensor, grouping: Grouping) -> Tensor:
    """`<grad[t], b2[expert]>` for each assignment, since the routing weight multiplies the down bias too."""
    expert = torch.bucketize(grouping.positions, grouping.offsets[1:], right=True)
    return (grad @ b2.to(grad.dtype).T).gather(1, expert).masked_fill(grouping.positions < 0, 0)
