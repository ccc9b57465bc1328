"""Experts with the gather and the activation fused into the GEMMs. The weights may be packed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ep_moe.activation import FusedActivation
from ep_moe.experts.compute import Backward, FusedCompute, Results, Saved
from ep_moe.experts.weights import TRAINABLE, ExpertWeights, Needs, gradient_buffer
from ep_moe.formats import Fp8Weight
from ep_moe.kernels import Kernels, fusions
from ep_moe.kernels.choice import prefers_matvec
from ep_moe.kernels.types import Backpropagated, Fp8Rows, LowRank, Rows, SortedRows, TilePlan, UnreducedRows, Weight


class FusedSwiGLU(FusedCompute):
    waits_per_tile = True

    def __init__(self, activation: FusedActivation, interleaved: bool) -> None:
        self.activation = activation
        self.interleaved = interleaved

    def takes_fp8(self, experts: ExpertWeights) -> bool:
        return experts.is_block_fp8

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
        w13, w2, b13, b2, *_ = experts
        has_four_bits = not isinstance(w2, (Tensor, Fp8Weight))
        if has_four_bits and not save and isinstance(rows, Tensor):
            outputs = fusions.four_bit_mlp(
                ops, tiles, rows, w13, b13, self.activation, self.interleaved, w2, b2, earlier.unreduced
            )
            return Results(outputs)

        act, pre = ops.swiglu_matmul(tiles, rows, w13, b13, self.activation, self.interleaved, save, None, earlier.pre)
        if isinstance(rows, Fp8Rows) and isinstance(act, Tensor):  # An MXFP4 kernel leaves the quantizing to us.
            act = ops.quantize_rows(act)
        outputs = ops.matmul(tiles, act, (w2,), b2, None, earlier.unreduced)
        return Results(outputs, pre)

    def backward(self, ops: Kernels, experts: ExpertWeights, saved: Saved, weights: Tensor, needs: Needs) -> Backward:
        return SwiGLUBackward(self, ops, experts, saved, weights, needs)

    def unsorted(self, ops: Kernels, experts: ExpertWeights, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
        """The whole inference forward in two launches, or None if sorting the assignments pays."""
        w13, w2, b13, b2, *_ = experts
        tokens, top_k = ids.shape
        has_kernels = isinstance(w2, Tensor) or experts.is_block_fp8
        if not (has_kernels and prefers_matvec(tokens, top_k, w2.shape[0])):
            return None
        # Any copy is made now, because the second launch reads these without waiting for the kernel before it.
        ids = ids.contiguous()
        weights = weights.contiguous()
        act = ops.swiglu_matvec(x, ids, w13, b13, self.activation, self.interleaved)
        return ops.matvec_sum(act, ids, weights, w2, b2, x.dtype)


class SwiGLUBackward(Backward):
    """`through_activation` makes `grad_pre` and the operands of `down_gradients`, and the later steps read them."""

    def __init__(
        self, part: FusedSwiGLU, ops: Kernels, experts: ExpertWeights, saved: Saved, weights: Tensor, needs: Needs
    ) -> None:
        self.part = part
        self.ops = ops
        self.experts = experts
        self.saved = saved
        self.weights = weights
        self.needs = needs
        self.inputs: Rows = saved.rows
        # Each wave fills its rows of these. `down_gradients` drops them, which frees the weighted activation.
        self.backpropagated: Backpropagated | None = None
        self.grad_pre: SortedRows | None = None
        self.gradients: dict[str, Tensor] = {}  # The keys are the names in `Needs`.

    def through_activation(self, tiles: TilePlan, grad: Rows, low_rank: LowRank | None = None) -> None:
        self.backpropagated = self.ops.swiglu_backward_matmul(
            tiles,
            grad,
            self.experts.w2,
            self.saved.pre,
            self.weights,
            self.part.activation,
            self.part.interleaved,
            low_rank,
            self.backpropagated,
        )
        self.grad_pre = self.backpropagated.grad_pre

    def down_gradients(self, tiles: TilePlan, grad: Rows) -> Tensor | None:
        assert self.backpropagated is not None
        if self.needs.w2:
            self.w2_gradient(tiles, grad, self.backpropagated.weighted_act)
        shares = self.backpropagated.shares
        self.backpropagated = None
        if not self.needs.weights:
            return None
        grad_weights = shares[0] if shares.shape[0] == 1 else shares.sum(0)
        b2 = self.experts.b2
        if b2 is not None and len(b2):
            grad_weights += self._through_down_bias(tiles, grad, b2)
        if grad_weights.dtype != self.weights.dtype:
            grad_weights = grad_weights.to(self.weights.dtype)
        return grad_weights

    def w2_gradient(self, tiles: TilePlan, grad: Rows, weighted_act: SortedRows) -> None:
        w2 = self.experts.w2
        assert isinstance(w2, Tensor), "packed weights are frozen"
        grad_w2 = gradient_buffer(w2)
        self.ops.weight_gradient(tiles, weighted_act, grad, grad_w2.mT)
        self.gradients["w2"] = grad_w2

    def input_gradient(
        self, tiles: TilePlan, earlier: UnreducedRows | None, low_rank: LowRank | None = None
    ) -> UnreducedRows:
        assert isinstance(self.grad_pre, Tensor)
        w13 = self.experts.w13
        transposed = (w13[0].mT,) if len(w13) == 1 else (w13[0].mT, w13[1].mT)
        out = earlier.rows if earlier else None
        grad_rows = self.ops.matmul(tiles, self.grad_pre, transposed, None, low_rank, out)
        return UnreducedRows(grad_rows, tiles.grouping.positions)

    def up_gradients(self, tiles: TilePlan, grad: Rows) -> list[Tensor | None]:
        assert self.grad_pre is not None
        w13, _, b13, b2, *_ = self.experts
        parts: Sequence[SortedRows] = self.grad_pre.chunk(2, dim=1) if len(w13) == 2 else (self.grad_pre,)
        if self.needs.w13:
            self.gradients["w13"] = weight_gradient(self.ops, tiles, w13[0], parts[0], self.inputs)
        if self.needs.up:
            self.gradients["up"] = weight_gradient(self.ops, tiles, w13[1], parts[1], self.inputs)
        if b13 is not None and self.needs.b13:
            self.gradients["b13"] = bias_gradient(self.ops, tiles, b13, self.plain_grad_pre(tiles), None)
        if b2 is not None and self.needs.b2:
            self.gradients["b2"] = bias_gradient(self.ops, tiles, b2, self._dequantized(tiles, grad), self.weights)
        return list(map(self.gradients.get, TRAINABLE))

    def plain_grad_pre(self, tiles: TilePlan) -> Tensor:
        """The pre-activation's gradient in the tokens' dtype."""
        assert isinstance(self.grad_pre, Tensor)
        return self.grad_pre

    def _through_down_bias(self, tiles: TilePlan, grad: Rows, b2: Tensor) -> Tensor:
        """A routing weight multiplies its expert's down bias too, so its gradient has the term `<grad, b2>`."""
        positions = tiles.grouping.positions
        rows = self._dequantized(tiles, grad)
        expert = torch.bucketize(positions, tiles.grouping.offsets[1:], right=True)
        if rows.is_cpu:  # With AMX, torch's GEMM lets a NaN in an unwritten row spread to the row before.
            rows = rows.where((positions >= 0).any(1, keepdim=True), 0)
        products = rows @ b2.to(grad.dtype).T
        return products.gather(1, expert).masked_fill(positions < 0, 0)

    def _dequantized(self, tiles: TilePlan, grad: Rows) -> Tensor:
        if isinstance(grad, Fp8Rows):
            return self.ops.dequantize_rows(grad, tiles.grouping.positions)
        return grad


def weight_gradient(
    ops: Kernels, tiles: TilePlan, w: Weight, sorted_rows: SortedRows, token_rows: Rows, gather: bool = True
) -> Tensor:
    assert isinstance(w, Tensor), "packed weights are frozen"
    grad_w = gradient_buffer(w)
    ops.weight_gradient(tiles, sorted_rows, token_rows, grad_w, gather)
    return grad_w


def bias_gradient(ops: Kernels, tiles: TilePlan, bias: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    grad_bias = bias.new_empty(bias.shape)
    ops.bias_gradient(tiles, rows, weights, grad_bias)
    return grad_bias
