"""SwiGLU experts with LoRA. `W + BA` is never built: rows shrink by `A`, and `B` expands them inside `W`'s own GEMM."""

from collections.abc import Callable

from torch import Tensor

from ep_moe.experts.adapters import Adapter
from ep_moe.experts.compute import Saved, Sent
from ep_moe.experts.fused import FusedSwiGLU, remaining_gradients, routing_gradient, weight_gradient
from ep_moe.experts.weights import ExpertWeights, Needs
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import Fp8Rows, Grouping, LowRank, Rows, TilePlan, UnreducedRows


class FusedLora(FusedSwiGLU):
    def takes_fp8(self, experts: ExpertWeights) -> bool:
        return False

    def forward(
        self, ops: Kernels, experts: ExpertWeights, rows: Rows, grouping: Grouping, weights: Tensor, save: bool
    ) -> tuple[UnreducedRows, Saved | None]:
        assert isinstance(rows, Tensor)
        w13, w2, b13, b2, lora13, lora2 = experts
        tiles = ops.plan_tiles(grouping, rows.dtype)
        # The base rounds its inputs as it does alone, so that a fresh adapter leaves the model as it was.
        inputs = ops.quantize_rows(rows) if super().takes_fp8(experts) else rows
        up = _term(ops, tiles, rows, lora13, gather=True)
        act, pre = ops.swiglu_matmul(tiles, inputs, w13, b13, self.activation, self.interleaved, save, up)
        down = _term(ops, tiles, act, lora2, gather=False)
        results = UnreducedRows(ops.matmul(tiles, act, (w2,), b2, down), grouping.positions, weights)
        if pre is None:
            return results, None
        kept = rows if experts.needs_rows else rows.new_empty(0, rows.shape[1])
        return results, Saved(kept, pre, up.shrunk if up else None)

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
        w13, w2, _, b2, lora13, lora2 = experts
        tiles, grad = ops.plan_tiles(grouping, grad.dtype), grad.contiguous()
        ungathered = tiles._replace(grouping=grouping.of_sorted_rows())
        of_lora13: list[Tensor | None] = [None, None]
        of_lora2: list[Tensor | None] = [None, None]

        down = _term(ops, tiles, grad, lora2 and lora2.transposed(), gather=True)
        grad_pre, weighted_act, grad_weights = ops.swiglu_backward_matmul(
            tiles, grad, w2, saved.pre, weights, self.activation, self.interleaved, down
        )
        if lora2 and down and needs.lora_a2:
            of_lora2[0] = weight_gradient(ops, ungathered, lora2.a, down.shrunk, weighted_act)
        if lora2 and needs.lora_b2:
            weighted = ops.shrink(tiles, weighted_act, lora2.a, False)
            of_lora2[1] = weight_gradient(ops, tiles, lora2.b.mT, weighted, grad).mT
        of_w2 = weight_gradient(ops, tiles, w2.mT, weighted_act, grad).mT if needs.w2 else None
        del weighted_act
        of_weights = routing_gradient(grad_weights, grad, b2, grouping).to(weights.dtype) if needs.weights else None

        up = _term(ops, tiles, grad_pre, lora13 and lora13.transposed(), gather=False)
        of_rows = None
        if needs.x:
            of_rows = send(
                UnreducedRows(ops.matmul(tiles, grad_pre, [w.mT for w in w13], None, up), grouping.positions)
            )
        if lora13 and up and needs.lora_a13:
            of_lora13[0] = weight_gradient(ops, tiles, lora13.a, up.shrunk, saved.rows)
        if lora13 and saved.shrunk is not None and needs.lora_b13:
            of_lora13[1] = weight_gradient(ops, ungathered, lora13.b.mT, saved.shrunk, grad_pre).mT
        of_w13, of_up, of_b13, of_b2 = remaining_gradients(ops, tiles, experts, saved, weights, grad, grad_pre, needs)
        return of_rows, of_weights, [of_w13, of_up, of_w2, of_b13, of_b2, *of_lora13, *of_lora2]

    def unsorted(self, ops: Kernels, experts: ExpertWeights, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
        return None


def _term(ops: Kernels, tiles: TilePlan, rows: Rows, adapter: Adapter | None, gather: bool) -> LowRank | None:
    if adapter is None:
        return None
    if isinstance(rows, Fp8Rows):
        rows = ops.dequantize_rows(rows, tiles.grouping.of_sorted_rows().positions)
    return LowRank(ops.shrink(tiles, rows, adapter.a, gather), adapter.b)
