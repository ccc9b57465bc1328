"""Running a rank's own experts and its borrowed ones in the same GEMMs, on a copy that has both.

That halves a borrower's launches, which take longer than copying small experts does.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ep_moe.experts.compute import Backward, FusedCompute, Results, Saved
from ep_moe.experts.weights import ExpertWeights, Needs
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import Rows, TilePlan, UnreducedRows
from ep_moe.pipeline.borrowing.compute import not_none
from ep_moe.transport.borrowing.borrower import Borrower
from ep_moe.transport.borrowing.courier import Courier
from ep_moe.transport.borrowing.rule import Terms


def is_cheap_to_join(borrower: Borrower, terms: Terms, device: torch.device) -> bool:
    """On a CPU, a launch costs next to nothing."""
    return device.type == "cuda" and borrower.has_small_experts(terms)


class Joined(FusedCompute):
    """One pass of `part` on a borrower. Building it starts to lend the `experts`."""

    def __init__(self, part: FusedCompute, courier: Courier, experts: ExpertWeights) -> None:
        self.part = part
        self.courier = courier
        self._arrival = courier.lend_and_join(experts.present_tensors())
        self._for_forward: ExpertWeights | None = None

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
        if self._for_forward is None:
            self._for_forward = self.part.for_forward(ops, self._join(experts))
        return self.part.forward(ops, self._for_forward, tiles, rows, weights, save, earlier)

    def backward(self, ops: Kernels, experts: ExpertWeights, saved: Saved, weights: Tensor, needs: Needs) -> Backward:
        steps = self.part.backward(ops, self._join(experts), saved, weights, needs)
        return _JoinedBackward(steps, self.courier, experts.trained_tensors(needs))

    def _join(self, experts: ExpertWeights) -> ExpertWeights:
        return experts.with_tensors(self._arrival.wait())


class _JoinedBackward(Backward):
    def __init__(self, steps: Backward, courier: Courier, trained: Sequence[Tensor]) -> None:
        self.steps = steps
        self.courier = courier
        self.trained = trained

    def through_activation(self, tiles: TilePlan, grad: Rows) -> None:
        self.steps.through_activation(tiles, grad)

    def down_gradients(self, tiles: TilePlan, grad: Rows) -> Tensor | None:
        return self.steps.down_gradients(tiles, grad)

    def input_gradient(self, tiles: TilePlan, earlier: UnreducedRows | None) -> UnreducedRows:
        return self.steps.input_gradient(tiles, earlier)

    def up_gradients(self, tiles: TilePlan, grad: Rows) -> list[Tensor | None]:
        joined = self.steps.up_gradients(tiles, grad)
        if not self.trained:
            return joined
        own_count = self.trained[0].shape[0]
        repayment = self.courier.repay(self.trained, [gradient[own_count:] for gradient in not_none(joined)])
        gradients = [None if gradient is None else gradient[:own_count] for gradient in joined]
        add_repayment = repayment.wait()
        add_repayment(not_none(gradients))
        return gradients
