"""Fused experts with an RMS norm after each. The backward keeps the experts' outputs, which the norm needs."""

import torch
from torch import Tensor

from ep_moe.experts.compute import Backward, FusedCompute, Results, Saved
from ep_moe.experts.fused import bias_gradient
from ep_moe.experts.weights import TRAINABLE, ExpertWeights, Needs
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import Rows, ThroughNorm, TilePlan, UnreducedRows


class WithNorm(FusedCompute):
    """`part`, and then the norm. Its backward reads the rows before any GEMM does, so it overlaps in waves."""

    def __init__(self, part: FusedCompute) -> None:
        self.part = part

    def takes_fp8(self, experts: ExpertWeights) -> bool:
        return self.part.takes_fp8(experts)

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
        # The combine must follow the norm, so the GEMMs get no signals.
        before_norm = earlier._replace(unreduced=earlier.outputs)
        results = self.part.forward(ops, experts, tiles._replace(signals=None), rows, weights, save, before_norm)
        outputs = results.unreduced
        assert outputs is not None
        assert experts.norm is not None
        normed = earlier.unreduced
        if normed is None:
            normed = torch.empty_like(outputs) if save else outputs
        ops.normalize(tiles, outputs, experts.norm, normed)
        return results._replace(unreduced=normed, outputs=outputs)

    def backward(self, ops: Kernels, experts: ExpertWeights, saved: Saved, weights: Tensor, needs: Needs) -> Backward:
        return _NormBackward(self.part, ops, experts, saved, weights, needs)


class _NormBackward(Backward):
    """Past the norm, each assignment has a gradient of its own. The part takes those as tokens with a weight of 1."""

    def __init__(
        self, part: FusedCompute, ops: Kernels, experts: ExpertWeights, saved: Saved, weights: Tensor, needs: Needs
    ) -> None:
        assert experts.norm is not None
        assert saved.outputs is not None
        self.ops = ops
        self.b2 = experts.b2
        self.norm = experts.norm
        self.outputs = saved.outputs
        self.weights = weights
        self.needs = needs
        ones = weights.new_ones(saved.outputs.shape[0], 1)
        self.steps = part.backward(ops, experts, saved, ones, needs._replace(weights=False, b2=False))
        # Each wave fills its rows of these. `down_gradients` drops them.
        self.through_norm: ThroughNorm | None = ThroughNorm(
            torch.empty_like(saved.outputs),
            weights.new_zeros(weights.shape),
            torch.empty_like(saved.outputs) if needs.scale_before or needs.scale_after else None,
        )
        self.gradients: dict[str, Tensor] = {}

    def through_activation(self, tiles: TilePlan, grad: Rows) -> None:
        assert isinstance(grad, Tensor)
        assert self.through_norm is not None
        self.ops.normalize_backward(tiles, grad, self.outputs, self.weights, self.norm, self.through_norm)
        self.steps.through_activation(tiles.of_sorted_rows(), self.through_norm.grad_outputs)

    def down_gradients(self, tiles: TilePlan, grad: Rows) -> Tensor | None:
        assert self.through_norm is not None
        grad_outputs, grad_weights, scale_terms = self.through_norm
        self.through_norm = None
        self.steps.down_gradients(tiles.of_sorted_rows(), grad_outputs)
        if self.b2 is not None and self.needs.b2:
            self.gradients["b2"] = bias_gradient(self.ops, tiles, self.b2, grad_outputs, None)
        if scale_terms is not None:
            name = "scale_before" if self.needs.scale_before else "scale_after"
            self.gradients[name] = bias_gradient(self.ops, tiles, self.norm.scale, scale_terms, None)
        return grad_weights if self.needs.weights else None

    def input_gradient(self, tiles: TilePlan, earlier: UnreducedRows | None) -> UnreducedRows:
        return self.steps.input_gradient(tiles, earlier)

    def up_gradients(self, tiles: TilePlan, grad: Rows) -> list[Tensor | None]:
        return list(map(self.gradients.get, TRAINABLE, self.steps.up_gradients(tiles, grad)))
