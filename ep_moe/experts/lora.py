"""Fused experts with LoRA. `W + BA` is never built: rows shrink by `A`, and `B` expands them inside `W`'s own GEMM."""

from torch import Tensor

from ep_moe.experts.adapters import Adapter
from ep_moe.experts.compute import Backward, Results, Saved
from ep_moe.experts.fused import FusedSwiGLU, SwiGLUBackward, weight_gradient
from ep_moe.experts.weights import ExpertWeights, Needs
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import LowRank, Rows, TilePlan, UnreducedRows


class FusedLora(FusedSwiGLU):
    waits_per_tile = False  # The adapter reads all rows before the first GEMM starts.

    def takes_fp8(self, experts: ExpertWeights) -> bool:
        return False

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
        w13, w2, b13, b2, lora13, lora2, _ = experts
        # An fp8 base quantizes its inputs as it does alone, so that a fresh adapter leaves the model as it was.
        inputs = ops.quantize_rows(rows) if super().takes_fp8(experts) else rows
        up = _low_rank_term(ops, tiles, rows, lora13, gather=True, out=earlier.shrunk)
        act, pre = ops.swiglu_matmul(tiles, inputs, w13, b13, self.activation, self.interleaved, save, up, earlier.pre)
        down = _low_rank_term(ops, tiles, act, lora2, gather=False, out=earlier.shrunk_act)
        outputs = ops.matmul(tiles, act, (w2,), b2, down, earlier.unreduced)
        return Results(
            outputs,
            pre,
            shrunk=up.shrunk if up else None,
            shrunk_act=down.shrunk if down else None,
        )

    def backward(self, ops: Kernels, experts: ExpertWeights, saved: Saved, weights: Tensor, needs: Needs) -> Backward:
        return _LoraBackward(self, ops, experts, saved, weights, needs)

    def unsorted(self, ops: Kernels, experts: ExpertWeights, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
        return None


class _LoraBackward(SwiGLUBackward):
    """Each adapter's term has a gradient for its shrunk rows and one for `b`. The first flows on through `a`."""

    def __init__(
        self, part: FusedSwiGLU, ops: Kernels, experts: ExpertWeights, saved: Saved, weights: Tensor, needs: Needs
    ) -> None:
        super().__init__(part, ops, experts, saved, weights, needs)
        # Each wave fills its own rows and experts of these.
        self.grad_down_term: LowRank | None = None
        self.grad_up_term: LowRank | None = None

    def through_activation(self, tiles: TilePlan, grad: Rows, low_rank: LowRank | None = None) -> None:
        assert isinstance(grad, Tensor)
        lora2 = self.experts.lora2
        if lora2 and self.saved.shrunk_act is not None:
            term = LowRank(self.saved.shrunk_act, lora2.b)
            self.grad_down_term = self.ops.expansion_backward(tiles, grad, term, self.weights, self.grad_down_term)
            low_rank = LowRank(self.grad_down_term.shrunk, lora2.a.mT)
        super().through_activation(tiles, grad, low_rank)
        lora13 = self.experts.lora13
        if lora13 and self.saved.shrunk is not None:
            term = LowRank(self.saved.shrunk, lora13.b)
            grad_pre = self.plain_grad_pre(tiles)
            self.grad_up_term = self.ops.expansion_backward(tiles, grad_pre, term, None, self.grad_up_term)

    def down_gradients(self, tiles: TilePlan, grad: Rows) -> Tensor | None:
        lora2 = self.experts.lora2
        if lora2 and self.grad_down_term:
            if self.needs.lora_a2:
                self.gradients["lora_a2"] = self._a2_gradient(tiles, lora2.a, self.grad_down_term.shrunk)
            if self.needs.lora_b2:
                self.gradients["lora_b2"] = self.grad_down_term.expansion
        return super().down_gradients(tiles, grad)

    def _a2_gradient(self, tiles: TilePlan, a: Tensor, grad_shrunk: Tensor) -> Tensor:
        assert self.backpropagated is not None
        weighted_act = self.backpropagated.weighted_act
        assert isinstance(weighted_act, Tensor)
        return weight_gradient(self.ops, tiles, a, grad_shrunk, weighted_act, gather=False)

    def input_gradient(
        self, tiles: TilePlan, earlier: UnreducedRows | None, low_rank: LowRank | None = None
    ) -> UnreducedRows:
        lora13 = self.experts.lora13
        if lora13 and self.grad_up_term:
            low_rank = LowRank(self.grad_up_term.shrunk, lora13.a.mT)
        return super().input_gradient(tiles, earlier, low_rank)

    def up_gradients(self, tiles: TilePlan, grad: Rows) -> list[Tensor | None]:
        lora13 = self.experts.lora13
        if lora13 and self.grad_up_term:
            if self.needs.lora_a13:
                grad_shrunk = self.grad_up_term.shrunk
                self.gradients["lora_a13"] = weight_gradient(self.ops, tiles, lora13.a, grad_shrunk, self.inputs)
            if self.needs.lora_b13:
                self.gradients["lora_b13"] = self.grad_up_term.expansion
        return super().up_gradients(tiles, grad)


def _low_rank_term(
    ops: Kernels, tiles: TilePlan, rows: Rows, adapter: Adapter | None, gather: bool, out: Tensor | None
) -> LowRank | None:
    """What `adapter` adds to a projection of `rows`, which are in token order if `gather`."""
    if adapter is None:
        return None
    return LowRank(ops.shrink(tiles, rows, adapter.a, gather, out), adapter.b)
