"""Training in fp8 by DeepSeek-V3's recipe: a scale for each 128 by 128 weights, and for each 128 values of a row.

All six GEMMs run in fp8. Each pass rounds the weights anew, so no copy can be stale.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ep_moe.experts.compute import Backward, Saved
from ep_moe.experts.fused import FusedSwiGLU, SwiGLUBackward
from ep_moe.experts.weights import ExpertWeights, Needs
from ep_moe.formats import Matrices
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import Fp8Rows, Rows, TilePlan, UnreducedRows


class FrozenFp8(FusedSwiGLU):
    """For packed weights, which stay as they are. Only the forward's activations are rounded."""

    precision = "fp8"

    def takes_fp8(self, experts: ExpertWeights) -> bool:
        return True


class FusedFp8(FrozenFp8):
    takes_fp8_gradient = True

    def for_forward(self, ops: Kernels, experts: ExpertWeights) -> ExpertWeights:
        return experts._replace(w13=(ops.quantize_weight(_joined(experts.w13)),))

    def preparing_w2(
        self, ops: Kernels, w2: Matrices, tiles: TilePlan
    ) -> AbstractContextManager[tuple[Matrices, TilePlan]]:
        if isinstance(w2, Tensor):
            return ops.quantize_weight_beside(w2.detach(), tiles, 2 * w2.shape[1] * w2.shape[2])
        return super().preparing_w2(ops, w2, tiles)

    def backward(self, ops: Kernels, experts: ExpertWeights, saved: Saved, weights: Tensor, needs: Needs) -> Backward:
        return _Fp8Backward(self, ops, experts, saved, weights, needs)

    def unsorted(self, ops: Kernels, experts: ExpertWeights, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
        return None


class _Fp8Backward(SwiGLUBackward):
    """The fp8 tensor cores cannot transpose an operand, so the weights are rounded into their transposes."""

    inputs: Fp8Rows

    def __init__(
        self, part: FusedSwiGLU, ops: Kernels, experts: ExpertWeights, saved: Saved, weights: Tensor, needs: Needs
    ) -> None:
        super().__init__(part, ops, experts, saved, weights, needs)
        self.down_weight, (length, width) = ops.quantize_weight(_joined([experts.w2]).mT).mT, saved.pre.shape
        self.inputs = Fp8Rows(saved.rows, experts.w2.shape[1], saved.pre.dtype)
        self.up_weights = []  # until the first GEMM that needs them, or has room for their rounding
        self.rounded = Fp8Rows.empty(saved.pre, length, width, saved.pre.dtype)
        self._products = experts.w2.shape[1] * experts.w2.shape[2]  # a row, through `w2`. Through `w13`, twice as many

    def down_gradients(self, tiles: TilePlan, grad: Rows) -> Tensor | None:
        del self.down_weight
        return super().down_gradients(tiles, grad)

    def w2_gradient(self, tiles: TilePlan, grad: Rows) -> Tensor:
        if self.up_weights or not self.needs.x:
            return super().w2_gradient(tiles, grad)
        with self.ops.quantize_weight_beside(_joined(self.experts.w13).mT, tiles, self._products) as (w, plan):
            self.up_weights = [w]
            return super().w2_gradient(plan, grad)

    def input_gradient(self, tiles: TilePlan, earlier: UnreducedRows | None) -> UnreducedRows:
        self.up_weights = self.up_weights or [self.ops.quantize_weight(_joined(self.experts.w13).mT)]
        if not (self.needs.w13 or self.needs.up):
            return super().input_gradient(tiles, earlier)
        with self.ops.quantize_columns_beside(self.inputs, tiles, 2 * self._products) as (self.inputs, plan):
            return super().input_gradient(plan, earlier)

    def up_gradients(self, tiles: TilePlan, grad: Rows) -> list[Tensor | None]:
        del self.up_weights
        return super().up_gradients(tiles, grad)


def _joined(parts: Sequence[Matrices]) -> Tensor:
    """A `(gate, up)` pair becomes one weight."""
    plain = [part.detach() for part in parts if isinstance(part, Tensor)]
    return plain[0] if len(plain) == 1 else torch.cat(plain, dim=1)
