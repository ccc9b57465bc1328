"""SwiGLU experts with LoRA. `W + BA` is never built: rows shrink by `A`, and `B` expands them inside `W`'s own GEMM."""

from torch import Tensor

from ep_moe.experts.adapters import Adapter
from ep_moe.experts.compute import Backward, Results, Saved
from ep_moe.experts.fused import FusedSwiGLU, SwiGLUBackward, weight_gradient
from ep_moe.experts.weights import ExpertWeights, Needs
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import Fp8Rows, LowRank, Rows, TilePlan, UnreducedRows


class FusedLora(FusedSwiGLU):
    def takes_fp8(self, experts: ExpertWeights) -> bool:
        return False

    def forward(
        self, ops: Kernels, experts: ExpertWeights, tiles: TilePlan, rows: Rows, weights: Tensor, save: bool,
        earlier: Results,
    ) -> Results:  # fmt: skip
        assert isinstance(rows, Tensor)
        w13, w2, b13, b2, lora13, lora2 = experts
        # The base rounds its inputs as it does alone, so that a fresh adapter leaves the model as it was.
        inputs = ops.quantize_rows(rows) if super().takes_fp8(experts) else rows
        up = _term(ops, tiles, rows, lora13, gather=True, out=earlier.shrunk)
        act, pre = ops.swiglu_matmul(tiles, inputs, w13, b13, self.activation, self.interleaved, save, up, earlier.pre)
        down = _term(ops, tiles, act, lora2, gather=False, out=earlier.shrunk_act)
        outputs = UnreducedRows(
            ops.matmul(tiles, act, (w2,), b2, down, earlier.unreduced), tiles.grouping.positions, weights
        )
        return Results(outputs, pre, _shrunk(up), _shrunk(down))

    def backward(self, ops: Kernels, experts: ExpertWeights, saved: Saved, weights: Tensor, needs: Needs) -> Backward:
        return _LoraBackward(self, ops, experts, saved, weights, needs)

    def unsorted(self, ops: Kernels, experts: ExpertWeights, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
        return None


class _LoraBackward(SwiGLUBackward):
    def through_activation(self, tiles: TilePlan, grad: Tensor) -> None:
        ops, (*_, lora13, lora2) = self.ops, self.experts
        up, down = lora13 and lora13.transposed(), lora2 and lora2.transposed()
        self.down_term = _term(ops, tiles, grad, down, gather=True, out=_shrunk(self.down_term))
        super().through_activation(tiles, grad)
        self.up_term = _term(ops, tiles, self.grad_pre, up, gather=False, out=_shrunk(self.up_term))

    def down_gradients(self, tiles: TilePlan, grad: Tensor) -> Tensor | None:
        ops, lora2, down, shrunk_act = self.ops, self.experts.lora2, self.down_term, self.saved.shrunk_act
        self._ungathered = tiles.grouping.of_sorted_rows()
        if lora2 and down and self.needs.lora_a2:
            ungathered = tiles._replace(grouping=self._ungathered)
            self.gradients["lora_a2"] = weight_gradient(ops, ungathered, lora2.a, down.shrunk, self.weighted_act)
        if lora2 and shrunk_act is not None and self.needs.lora_b2:
            assignments = tiles.grouping.assignments.clamp(0, self.weights.numel() - 1)  # the unused ones are undefined
            weighted = (shrunk_act * self.weights.reshape(-1, 1).index_select(0, assignments)).to(grad.dtype)
            self.gradients["lora_b2"] = weight_gradient(ops, tiles, lora2.b.mT, weighted, grad).mT
        return super().down_gradients(tiles, grad)

    def up_gradients(self, tiles: TilePlan, grad: Tensor) -> list[Tensor | None]:
        ops, lora13, up, (rows, _, shrunk, _) = self.ops, self.experts.lora13, self.up_term, self.saved
        if lora13 and up and self.needs.lora_a13:
            self.gradients["lora_a13"] = weight_gradient(ops, tiles, lora13.a, up.shrunk, rows)
        if lora13 and shrunk is not None and self.needs.lora_b13:
            ungathered = tiles._replace(grouping=self._ungathered)
            self.gradients["lora_b13"] = weight_gradient(ops, ungathered, lora13.b.mT, shrunk, self.grad_pre).mT
        return super().up_gradients(tiles, grad)


def _term(
    ops: Kernels, tiles: TilePlan, rows: Rows, adapter: Adapter | None, gather: bool, out: Tensor | None = None
) -> LowRank | None:
    if adapter is None:
        return None
    if isinstance(rows, Fp8Rows):
        rows = ops.dequantize_rows(rows, tiles.grouping.of_sorted_rows().positions)
    return LowRank(ops.shrink(tiles, rows, adapter.a, gather, out), adapter.b)


def _shrunk(term: LowRank | None) -> Tensor | None:
    return None if term is None else term.shrunk
