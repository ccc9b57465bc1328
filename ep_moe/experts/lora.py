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
    _of_down: LowRank | None = None  # the gradients of each adapter's term
    _of_up: LowRank | None = None

    def through_activation(self, tiles: TilePlan, grad: Rows) -> None:
        assert isinstance(grad, Tensor)
        ops, (*_, lora13, lora2), (*_, shrunk, shrunk_act) = self.ops, self.experts, self.saved
        if lora2 and shrunk_act is not None:
            self._of_down = ops.expansion_backward(
                tiles, grad, LowRank(shrunk_act, lora2.b), self.weights, self._of_down
            )
            self.down_term = LowRank(self._of_down.shrunk, lora2.a.mT)
        super().through_activation(tiles, grad)
        if lora13 and shrunk is not None:
            assert isinstance(self.grad_pre, Tensor)
            self._of_up = ops.expansion_backward(tiles, self.grad_pre, LowRank(shrunk, lora13.b), None, self._of_up)
            self.up_term = LowRank(self._of_up.shrunk, lora13.a.mT)

    def down_gradients(self, tiles: TilePlan, grad: Rows) -> Tensor | None:
        lora2, of_down = self.experts.lora2, self._of_down
        if lora2 and of_down and self.needs.lora_a2:
            assert isinstance(self.weighted_act, Tensor)
            ungathered = tiles._replace(grouping=tiles.grouping.of_sorted_rows())
            self.gradients["lora_a2"] = weight_gradient(
                self.ops, ungathered, lora2.a, of_down.shrunk, self.weighted_act
            )
        if of_down and self.needs.lora_b2:
            self.gradients["lora_b2"] = of_down.expansion
        return super().down_gradients(tiles, grad)

    def up_gradients(self, tiles: TilePlan, grad: Rows) -> list[Tensor | None]:
        lora13, of_up = self.experts.lora13, self._of_up
        if lora13 and of_up and self.needs.lora_a13:
            self.gradients["lora_a13"] = weight_gradient(self.ops, tiles, lora13.a, of_up.shrunk, self.saved.rows)
        if of_up and self.needs.lora_b13:
            self.gradients["lora_b13"] = of_up.expansion
        return super().up_gradients(tiles, grad)


def _term(
    ops: Kernels, tiles: TilePlan, rows: Rows, adapter: Adapter | None, gather: bool, out: Tensor | None
) -> LowRank | None:
    if adapter is None:
        return None
    if isinstance(rows, Fp8Rows):
        rows = ops.dequantize_rows(rows, tiles.grouping.of_sorted_rows().positions)
    return LowRank(ops.shrink(tiles, rows, adapter.a, gather, out), adapter.b)


def _shrunk(term: LowRank | None) -> Tensor | None:
    return None if term is None else term.shrunk
