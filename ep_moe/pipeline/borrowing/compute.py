"""Running a rank's own experts and then its borrowed ones, as one part.

The borrowed experts' weights are other tensors than the rank's own, so they get GEMMs of their own. Those come last,
which hides the copy. Both sets write their rows of the same results.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe.experts.compute import Backward, FusedCompute, Results, Saved
from ep_moe.experts.weights import ExpertWeights, Needs
from ep_moe.formats import Matrices
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import Grouping, Rows, TilePlan, UnreducedRows
from ep_moe.transport.borrowing.courier import Courier
from ep_moe.transport.borrowing.rule import ExpertSize


def size_of(experts: ExpertWeights, needs: Needs) -> ExpertSize:
    _, hidden, intermediate = experts.w2.shape
    has_backward = any(needs)
    # Each of these multiplies a row by an `H` by `I` matrix: the forward, the rows' gradients, and the weights'.
    parts = max(round(sum(part.shape[1] for part in experts.w13) / intermediate), 1)
    products = parts * (1 + needs.x + (needs.w13 or needs.up)) + 1 + has_backward + needs.w2
    flops = 2 * products * hidden * intermediate
    return ExpertSize(flops, 1 + has_backward, experts.present_tensors(), experts.trained_tensors(needs))


class WithLoans(FusedCompute):
    """One pass of `part` over a chunk whose plan has scratch slots. Building it starts to lend the `experts`.

    The `courier` is None if no rank lends anything.
    """

    def __init__(self, part: FusedCompute, courier: Courier | None, experts: ExpertWeights, dtype: torch.dtype) -> None:
        self.part = part
        self.courier = courier
        self.dtype = dtype
        self.own_count = experts.w2.shape[0]
        self.borrowed_count = 0 if courier is None else courier.borrowed_count
        self._experts = experts
        self._arrival = None if courier is None else courier.lend(experts.present_tensors())
        self._borrowed: ExpertWeights | None = None
        self._borrowed_w2: Matrices | None = None  # This is the borrowed experts' `Results.w2`.
        self._groupings: dict[int, Grouping] = {}
        self._plans: dict[tuple[int, int, int], _Share] = {}

    def for_forward(self, ops: Kernels, experts: ExpertWeights) -> ExpertWeights:
        return self.part.for_forward(ops, experts)

    def tiled_part(self, grouping: Grouping) -> Grouping:
        """The groups that need tiles. A rank that borrows nothing leaves out its scratch slots."""
        if self.borrowed_count:
            return grouping
        return grouping._replace(offsets=grouping.offsets[: self.own_count + 1])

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
        own = self.part.forward(ops, experts, self.own_tiles(ops, tiles), rows, weights, save, earlier)
        if self._borrowed is None and (arrived := self.await_borrowed()) is not None:
            self._borrowed = self.part.for_forward(ops, arrived)
        if self._borrowed is None:
            return own
        so_far = own._replace(w2=self._borrowed_w2)
        both = self.part.forward(ops, self._borrowed, self.borrowed_tiles(ops, tiles), rows, weights, save, so_far)
        self._borrowed_w2 = both.w2
        return both._replace(w2=own.w2)

    def backward(self, ops: Kernels, experts: ExpertWeights, saved: Saved, weights: Tensor, needs: Needs) -> Backward:
        return _BackwardWithLoans(self, ops, experts, saved, weights, needs)

    def await_borrowed(self) -> ExpertWeights | None:
        """The borrowed experts, once. A rank that only lends waits too, which frees its copies."""
        if self._arrival is None:
            return None
        arrived = self._arrival.wait()
        self._arrival = None
        if not self.borrowed_count:
            return None
        return self._experts.with_tensors(arrived)

    def own_tiles(self, ops: Kernels, tiles: TilePlan) -> TilePlan:
        if not self.borrowed_count:
            return tiles
        return self._tiles_of(ops, tiles, 0, self.own_count)._replace(signals=tiles.signals)

    def borrowed_tiles(self, ops: Kernels, tiles: TilePlan) -> TilePlan:
        """The kernels count a streamed transfer's sections from the first expert, so these tiles take no signals."""
        signals = tiles.signals
        if signals is not None:
            signals.has_uncounted_results = True
            if signals.rows_are_arriving:
                signals.await_all()
                signals.rows_are_arriving = False
        return self._tiles_of(ops, tiles, self.own_count, self.borrowed_count)

    def _tiles_of(self, ops: Kernels, tiles: TilePlan, first: int, count: int) -> TilePlan:
        """The share of `tiles` that belongs to `count` slots from `first` on."""
        key = first, id(tiles.table), tiles.spare_sms
        if key not in self._plans:
            bounds = None if tiles.bounds is None else (tiles.bounds - first).clamp(0, count)
            invariant_for = self._experts.w2 if tiles.invariant else None
            grouping = self._grouping_of(tiles.grouping, first, count)
            plan = ops.plan_tiles(grouping, self.dtype, bounds, tiles.spare_sms, invariant_for)
            self._plans[key] = _Share(tiles, plan)
        return self._plans[key].plan

    def _grouping_of(self, whole: Grouping, first: int, count: int) -> Grouping:
        """The rows keep their positions. To either set of experts, the other's assignments look like another rank's."""
        if first not in self._groupings:
            offsets = whole.offsets[first : first + count + 1]
            positions = whole.positions
            headroom = whole.headroom
            if first:
                positions = positions.masked_fill(positions < offsets[0], -1)
                headroom *= self.own_count / count  # A borrowed expert has about as many rows as any other.
            else:
                positions = positions.masked_fill(positions >= offsets[-1], -1)
            self._groupings[first] = Grouping(whole.assignments, positions, offsets, headroom)
        return self._groupings[first]


class _Share(NamedTuple):
    whole: TilePlan  # Holding this keeps the id of its table from being reused.
    plan: TilePlan


class _BackwardWithLoans(Backward):
    def __init__(
        self, loans: WithLoans, ops: Kernels, experts: ExpertWeights, saved: Saved, weights: Tensor, needs: Needs
    ) -> None:
        self.loans = loans
        self.ops = ops
        self.saved = saved
        self.weights = weights
        self.needs = needs
        self.trained = experts.trained_tensors(needs)
        self.own = loans.part.backward(ops, experts, saved, weights, needs)
        self.borrowed: Backward | None = None

    def through_activation(self, tiles: TilePlan, grad: Rows) -> None:
        loans = self.loans
        self.own.through_activation(loans.own_tiles(self.ops, tiles), grad)
        arrived = loans.await_borrowed()
        if arrived is not None:
            self.borrowed = loans.part.backward(self.ops, arrived, self.saved, self.weights, self.needs)
        if self.borrowed is not None:
            self.borrowed.through_activation(loans.borrowed_tiles(self.ops, tiles), grad)

    def down_gradients(self, tiles: TilePlan, grad: Rows) -> Tensor | None:
        own = self.own.down_gradients(self.loans.own_tiles(self.ops, tiles), grad)
        if self.borrowed is None:
            return own
        borrowed = self.borrowed.down_gradients(self.loans.borrowed_tiles(self.ops, tiles), grad)
        return None if own is None or borrowed is None else own + borrowed

    def input_gradient(self, tiles: TilePlan, earlier: UnreducedRows | None) -> UnreducedRows:
        grad_rows = self.own.input_gradient(self.loans.own_tiles(self.ops, tiles), earlier)
        if self.borrowed is not None:
            grad_rows = self.borrowed.input_gradient(self.loans.borrowed_tiles(self.ops, tiles), grad_rows)
        return UnreducedRows(grad_rows.rows, tiles.grouping.positions)

    def up_gradients(self, tiles: TilePlan, grad: Rows) -> list[Tensor | None]:
        """Here the borrowed experts come first, so that the rank's own hide the return of their gradients."""
        courier = self.loans.courier
        own_tiles = self.loans.own_tiles(self.ops, tiles)
        if courier is None or not self.trained:
            return self.own.up_gradients(own_tiles, grad)
        repayment = courier.repay(self.trained, self._borrowed_gradients(tiles, grad))
        gradients = self.own.up_gradients(own_tiles, grad)
        add_repayment = repayment.wait()
        add_repayment(not_none(gradients))
        return gradients

    def _borrowed_gradients(self, tiles: TilePlan, grad: Rows) -> list[Tensor]:
        borrowed = self.borrowed
        self.borrowed = None
        if borrowed is None:
            return []
        return not_none(borrowed.up_gradients(self.loans.borrowed_tiles(self.ops, tiles), grad))


def not_none(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]
