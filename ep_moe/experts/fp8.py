"""Training in fp8 by DeepSeek-V3's recipe: a scale for each 128 by 128 weights, and for each 128 values of a row.

All six GEMMs run in fp8. Each pass quantizes the weights anew, so no copy can be stale. Where it can, that quantizing
overlaps a GEMM that does not need its result:

    the up projection        overlaps quantizing `w2`
    the gradient of `w2`     overlaps quantizing the transpose of `w13`
    the input's gradient     overlaps transposing the input, for the gradient of `w13`
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ep_moe.experts.compute import Backward, Results, Saved
from ep_moe.experts.fused import FusedSwiGLU, SwiGLUBackward
from ep_moe.experts.weights import ExpertWeights, Needs
from ep_moe.formats import Fp8Weight, Matrices, Transposed
from ep_moe.kernels import Kernels, fusions
from ep_moe.kernels.types import Fp8Rows, LowRank, Rows, SortedRows, TilePlan, UnreducedRows


class FrozenFp8(FusedSwiGLU):
    """For packed weights, which stay as they are. Only the forward's activations are quantized."""

    def takes_fp8(self, experts: ExpertWeights) -> bool:
        return True


class FusedFp8(FrozenFp8):
    takes_fp8_gradient = True

    def for_forward(self, ops: Kernels, experts: ExpertWeights) -> ExpertWeights:
        return experts._replace(w13=(ops.quantize_weight(_joined(experts.w13)),))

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
        if earlier.w2 is not None:  # The first wave has quantized it.
            results = super().forward(ops, experts._replace(w2=earlier.w2), tiles, rows, weights, save, earlier)
            return results._replace(w2=earlier.w2)

        up_products = self.activation.parts * _down_products(experts)
        with fusions.quantize_weight_beside(ops, _joined([experts.w2]), tiles, up_products) as (w2, up_tiles):
            act, pre = ops.swiglu_matmul(
                up_tiles, rows, experts.w13, experts.b13, self.activation, self.interleaved, save, None, earlier.pre
            )
        outputs = ops.matmul(tiles, act, (w2,), experts.b2, None, earlier.unreduced)
        return Results(outputs, pre, w2=w2)

    def backward(self, ops: Kernels, experts: ExpertWeights, saved: Saved, weights: Tensor, needs: Needs) -> Backward:
        return _Fp8Backward(self, ops, experts, saved, weights, needs)

    def unsorted(self, ops: Kernels, experts: ExpertWeights, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
        return None


class _Fp8Backward(SwiGLUBackward):
    """The fp8 tensor cores cannot transpose an operand, so the weights' transposes are quantized.

    Each quantized weight is dropped after its last GEMM, which lowers the peak of memory.
    """

    inputs: Fp8Rows

    def __init__(
        self, part: FusedSwiGLU, ops: Kernels, experts: ExpertWeights, saved: Saved, weights: Tensor, needs: Needs
    ) -> None:
        super().__init__(part, ops, experts, saved, weights, needs)
        length, width = saved.pre.shape
        dtype = saved.pre.dtype
        self.inputs = Fp8Rows(saved.rows, experts.w2.shape[1], dtype)
        self.quantized_w2: Transposed | None = ops.quantize_weight(_joined([experts.w2]).mT).mT
        # This one waits for the first GEMM that needs it, or that its quantizing can overlap.
        self.transposed_w13: Fp8Weight | None = None
        # The input's gradient reads these rows, since `grad_pre` itself may come as columns.
        self.quantized_grad_pre = Fp8Rows.empty(saved.pre, length, width, dtype)

    def through_activation(self, tiles: TilePlan, grad: Rows, low_rank: LowRank | None = None) -> None:
        assert self.quantized_w2 is not None
        self.backpropagated = self.ops.swiglu_backward_matmul(
            tiles,
            grad,
            self.quantized_w2,
            self.saved.pre,
            self.weights,
            self.part.activation,
            self.part.interleaved,
            low_rank,
            self.backpropagated,
            self.quantized_grad_pre,
        )
        self.grad_pre = self.backpropagated.grad_pre

    def down_gradients(self, tiles: TilePlan, grad: Rows) -> Tensor | None:
        self.quantized_w2 = None
        return super().down_gradients(tiles, grad)

    def w2_gradient(self, tiles: TilePlan, grad: Rows, weighted_act: SortedRows) -> None:
        if self.transposed_w13 is not None or not self.needs.x:
            super().w2_gradient(tiles, grad, weighted_act)
            return
        products = _down_products(self.experts)
        with fusions.quantize_weight_beside(self.ops, _joined(self.experts.w13).mT, tiles, products) as (w13, plan):
            super().w2_gradient(plan, grad, weighted_act)
        self.transposed_w13 = w13

    def input_gradient(
        self, tiles: TilePlan, earlier: UnreducedRows | None, low_rank: LowRank | None = None
    ) -> UnreducedRows:
        if self.transposed_w13 is None:
            self.transposed_w13 = self.ops.quantize_weight(_joined(self.experts.w13).mT)
        w13 = (self.transposed_w13,)
        out = earlier.rows if earlier else None
        if self.needs.w13 or self.needs.up:
            up_products = self.part.activation.parts * _down_products(self.experts)
            with fusions.quantize_columns_beside(self.ops, self.inputs, tiles, up_products) as (inputs, plan):
                grad_rows = self.ops.matmul(plan, self.quantized_grad_pre, w13, None, low_rank, out)
            self.inputs = inputs
        else:
            grad_rows = self.ops.matmul(tiles, self.quantized_grad_pre, w13, None, low_rank, out)
        return UnreducedRows(grad_rows, tiles.grouping.positions)

    def up_gradients(self, tiles: TilePlan, grad: Rows) -> list[Tensor | None]:
        self.transposed_w13 = None
        return super().up_gradients(tiles, grad)

    def plain_grad_pre(self, tiles: TilePlan) -> Tensor:
        return self.ops.dequantize_rows(self.quantized_grad_pre, tiles.grouping.of_sorted_rows().positions)


def _down_products(experts: ExpertWeights) -> int:
    """The multiply-adds per row in the down projection. The up projection makes as many for each of its parts."""
    _, hidden, intermediate = experts.w2.shape
    return hidden * intermediate


def _joined(parts: Sequence[Matrices]) -> Tensor:
    """One weight with no gradient, also from a `(gate, up)` pair."""
    plain = [part.detach() for part in parts if isinstance(part, Tensor)]
    return plain[0] if len(plain) == 1 else torch.cat(plain, dim=1)
