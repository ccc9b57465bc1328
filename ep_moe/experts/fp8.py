"""Training in fp8 by DeepSeek-V3's recipe: a scale for each 128 by 128 weights, and for each 128 values of a row.

All six GEMMs run in fp8. Each pass rounds the weights anew, so no copy can be stale.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ep_moe.experts.compute import Backward, Saved
from ep_moe.experts.fused import FusedSwiGLU, SwiGLUBackward
from ep_moe.experts.weights import ExpertWeights, Needs
from ep_moe.formats import Fp8Weight, Matrices
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import Fp8Rows


class FrozenFp8(FusedSwiGLU):
    """For packed weights, which stay as they are. Only the forward's activations are rounded."""

    precision = "fp8"

    def takes_fp8(self, experts: ExpertWeights) -> bool:
        return True


class FusedFp8(FrozenFp8):
    takes_fp8_gradient = True

    def for_forward(self, ops: Kernels, experts: ExpertWeights) -> ExpertWeights:
        return experts._replace(w13=(_rounded(ops, experts.w13),), w2=_rounded(ops, [experts.w2]))

    def backward(self, ops: Kernels, experts: ExpertWeights, saved: Saved, weights: Tensor, needs: Needs) -> Backward:
        return _Fp8Backward(self, ops, experts, saved, weights, needs)

    def unsorted(self, ops: Kernels, experts: ExpertWeights, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
        return None


class _Fp8Backward(SwiGLUBackward):
    """The fp8 tensor cores cannot transpose an operand, so the weights are rounded into their transposes."""

    def __init__(
        self, part: FusedSwiGLU, ops: Kernels, experts: ExpertWeights, saved: Saved, weights: Tensor, needs: Needs
    ) -> None:
        super().__init__(part, ops, experts, saved, weights, needs)
        self.down_weight, (length, width) = _rounded(ops, [experts.w2], transposed=True).mT, saved.pre.shape
        self.inputs = Fp8Rows(saved.rows, experts.w2.shape[1], saved.pre.dtype)
        if needs.x:
            self.up_weights = [_rounded(ops, experts.w13, transposed=True)]
        self.rounded = Fp8Rows.empty(saved.pre, length, width, saved.pre.dtype)


def _rounded(ops: Kernels, parts: Sequence[Matrices], transposed: bool = False) -> Fp8Weight:
    """A `(gate, up)` pair becomes one weight."""
    plain = [part for part in parts if isinstance(part, Tensor)]
    w = plain[0] if len(plain) == 1 else torch.cat(plain, dim=1)
    return ops.quantize_weight(w.detach().mT if transposed else w.detach())
