"""SwiGLU experts, with the gather and the activation fused into the GEMMs. The weights may be packed."""

from contextlib import AbstractContextManager, nullcontext
from typing import cast

import torch
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.experts.compute import Backward, FusedCompute, Results, Saved
from ep_moe.experts.weights import ExpertWeights, Needs, gradient_buffer
from ep_moe.formats import Fp8Weight, Matrices, Mxfp4Weight
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import Backpropagated, Fp8Rows, LowRank, Rows, SortedRows, TilePlan, UnreducedRows, Weight


class FusedSwiGLU(FusedCompute):
    def __init__(self, activation: SwiGLU, interleaved: bool) -> None:
        self.activation, self.interleaved = activation, interleaved

    def takes_fp8(self, experts: ExpertWeights) -> bool:
        return isinstance(experts.w2, Fp8Weight)

    def forward(
        self, ops: Kernels, experts: ExpertWeights, tiles: TilePlan, rows: Rows, weights: Tensor, save: bool,
        earlier: Results,
    ) -> Results:  # fmt: skip
        (w13, w2, b13, b2, _, _), form = experts, (self.activation, self.interleaved)
        if isinstance(w2, Mxfp4Weight) and isinstance(rows, Tensor) and not save:
            outputs = ops.mxfp4_mlp(tiles, rows, w13, b13, *form, w2, b2, earlier.unreduced)
            return Results(UnreducedRows(outputs, tiles.grouping.positions, weights))
        with self.preparing_w2(ops, w2 if earlier.w2 is None else earlier.w2, tiles) as (w2, plan):
            act, pre = ops.swiglu_matmul(plan, rows, w13, b13, *form, save, None, earlier.pre)
        if isinstance(rows, Fp8Rows) and isinstance(act, Tensor):
            act = ops.quantize_rows(act)
        outputs = ops.matmul(tiles, act, (w2,), b2, None, earlier.unreduced)
        return Results(UnreducedRows(outputs, tiles.grouping.positions, weights), pre, w2=w2)

    def preparing_w2(
        self, ops: Kernels, w2: Matrices, tiles: TilePlan
    ) -> AbstractContextManager[tuple[Matrices, TilePlan]]:
        """Around the up projection: `w2` as the down projection will take it, and the tiles to use meanwhile."""
        return nullcontext((w2, tiles))

    def backward(self, ops: Kernels, experts: ExpertWeights, saved: Saved, weights: Tensor, needs: Needs) -> Backward:
        return SwiGLUBackward(self, ops, experts, saved, weights, needs)

    def unsorted(self, ops: Kernels, experts: ExpertWeights, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
        """The whole inference forward in two launches, if so few tokens share an expert that sorting would not pay."""
        w13, w2, b13, b2, _, _ = experts
        if isinstance(w2, Mxfp4Weight) or (x.shape[0] != 1 and 8 * ids.numel() > w2.shape[0]):
            return None
        ids, weights = ids.contiguous(), weights.contiguous()  # now, since the second launch reads them without waiting
        act = ops.swiglu_matvec(x, ids, w13, b13, self.activation, self.interleaved)
        return ops.matvec_sum(act, ids, weights, w2, b2, x.dtype)


class SwiGLUBackward(Backward):
    down_term: LowRank | None = None  # what adapters add to the GEMMs through `w2` and `w13`
    up_term: LowRank | None = None
    rounded: Fp8Rows | None = None  # room for the pre-activation's gradient in fp8

    def __init__(
        self, part: FusedSwiGLU, ops: Kernels, experts: ExpertWeights, saved: Saved, weights: Tensor, needs: Needs
    ) -> None:
        self.part, self.ops, self.experts = part, ops, experts
        self.saved, self.weights, self.needs = saved, weights, needs
        self.down_weight: Weight = experts.w2
        self.up_weights: list[Weight] = [w.mT for w in experts.w13]
        self.inputs: Rows = saved.rows
        self.gradients: dict[str, Tensor] = {}  # by their names in `Needs`
        self._filled: Backpropagated | None = None

    def through_activation(self, tiles: TilePlan, grad: Rows) -> None:
        self._filled = self.grad_pre, self.weighted_act, self._shares = self.ops.swiglu_backward_matmul(
            tiles, grad, self.down_weight, self.saved.pre, self.weights, self.part.activation, self.part.interleaved,
            self.down_term, self._filled, self.rounded,
        )  # fmt: skip

    def down_gradients(self, tiles: TilePlan, grad: Rows) -> Tensor | None:
        if self.needs.w2:
            self.gradients["w2"] = self.w2_gradient(tiles, grad)
        del self._filled, self.weighted_act
        if not self.needs.weights:
            return None
        total, b2, (_, positions, offsets, _) = self._shares.sum(0), self.experts.b2, tiles.grouping
        if b2 is not None and len(b2):  # a routing weight multiplies this bias too
            rows, expert = self._decoded(tiles, grad), torch.bucketize(positions, offsets[1:], right=True)
            if rows.is_cpu:  # with AMX, torch's GEMM lets a NaN in an unwritten row spread to the row before
                rows = rows.where((positions >= 0).any(1, keepdim=True), 0)
            total += (rows @ b2.to(grad.dtype).T).gather(1, expert).masked_fill(positions < 0, 0)
        return total.to(self.weights.dtype)

    def w2_gradient(self, tiles: TilePlan, grad: Rows) -> Tensor:
        return weight_gradient(self.ops, tiles, self.experts.w2.mT, self.weighted_act, grad).mT

    def input_gradient(self, tiles: TilePlan, earlier: UnreducedRows | None) -> UnreducedRows:
        rows, out = self._grad_pre_rows(), earlier.rows if earlier else None
        return UnreducedRows(
            self.ops.matmul(tiles, rows, self.up_weights, None, self.up_term, out), tiles.grouping.positions
        )

    def up_gradients(self, tiles: TilePlan, grad: Rows) -> list[Tensor | None]:
        ops, (w13, _, b13, b2, _, _), needs, found = self.ops, self.experts, self.needs, self.gradients
        parts = self.grad_pre.chunk(2, dim=1) if len(w13) == 2 else [self.grad_pre]
        if needs.w13:
            found["w13"] = weight_gradient(ops, tiles, w13[0], parts[0], self.inputs)
        if needs.up:
            found["up"] = weight_gradient(ops, tiles, w13[1], parts[1], self.inputs)
        if b13 is not None and needs.b13:
            if isinstance(rows := self._grad_pre_rows(), Fp8Rows):
                rows = ops.dequantize_rows(rows, tiles.grouping.of_sorted_rows().positions)
            found["b13"] = _bias_gradient(ops, tiles, b13, rows, None)
        if b2 is not None and needs.b2:
            found["b2"] = _bias_gradient(ops, tiles, b2, self._decoded(tiles, grad), self.weights)
        return [found.get(name) for name in Needs._fields[2:]]

    def _grad_pre_rows(self) -> Rows:
        """In fp8, `grad_pre` itself may have come as columns."""
        return self.rounded or cast(Tensor, self.grad_pre)

    def _decoded(self, tiles: TilePlan, grad: Rows) -> Tensor:
        return self.ops.dequantize_rows(grad, tiles.grouping.positions) if isinstance(grad, Fp8Rows) else grad


def weight_gradient(ops: Kernels, tiles: TilePlan, w: Weight, sorted_rows: SortedRows, token_rows: Rows) -> Tensor:
    assert isinstance(w, Tensor), "packed weights are frozen"
    ops.weight_gradient(tiles, sorted_rows, token_rows, out := gradient_buffer(w))
    return out


def _bias_gradient(ops: Kernels, tiles: TilePlan, bias: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    ops.bias_gradient(tiles, rows, weights, out := torch.empty_like(bias))
    return out
