"""What the pipeline needs from a way of computing one rank's experts. A part holds settings, and never a tensor."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from ep_moe.experts.weights import ExpertWeights, Needs
from ep_moe.formats import Matrices
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import Rows, TilePlan, UnreducedRows


class Saved(NamedTuple):
    """What a fused forward saves for its backward. That is never the gathered input."""

    rows: Tensor  # [R, H] the input, or its bytes in fp8. It has no rows unless `Needs.rows`.
    pre: Tensor  # [A, 2I] the pre-activation
    shrunk: Tensor | None = None  # [A, r] the input times the first adapter's `a`, if there is one
    shrunk_act: Tensor | None = None  # [A, r] the activation times the second adapter's `a`
    table: Tensor | None = None  # the forward's table of tiles, if the backward can use it too
    loans: Tensor | None = None  # [ranks, scratch] from `plan_loans`, if the plan has scratch slots
    outputs: Tensor | None = None  # [A, H] the experts' outputs, only if a norm follows


class Results(NamedTuple):
    """The results of the waves so far. The next wave fills in its own rows of the same tensors.

    A fused part gives `unreduced`, and the transport weights and sums those rows. Any other part gives `reduced`.
    """

    unreduced: Tensor | None = None  # [A, H] each assignment's output, in sorted order
    pre: Tensor | None = None  # This and the next two are as in `Saved`.
    shrunk: Tensor | None = None
    shrunk_act: Tensor | None = None
    w2: Matrices | None = None  # The first wave may leave its quantized `w2` here for the others.
    reduced: Tensor | None = None  # [R, H] each row's weighted sum
    outputs: Tensor | None = None  # This is as in `Saved`, and then `unreduced` has been normed.


class ExpertCompute(ABC):
    """Autograd differentiates this forward, which is then one wave, unless the part is a `FusedCompute`."""

    takes_fp8_gradient = False  # If so, its backward wants the outputs' gradient and the saved rows in fp8.
    waits_per_tile = False  # If so, each pass reads its rows first in a GEMM that may start while they still arrive.

    def for_forward(self, ops: Kernels, experts: ExpertWeights) -> ExpertWeights:
        """A part that `takes_fp8` may quantize its weights here, once for all waves."""
        return experts

    def takes_fp8(self, experts: ExpertWeights) -> bool:
        """Whether `forward` wants its rows in fp8."""
        return False

    @abstractmethod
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
        """Run the experts of `tiles` on `rows [R, H]`, whose routing weights are `weights [R, K]`."""


class Backward(ABC):
    """One chunk's backward, in steps, between which the pipeline moves rows."""

    @abstractmethod
    def through_activation(self, tiles: TilePlan, grad: Rows) -> None:
        """For some waves: from the outputs' gradient `[R, H]` to that of the pre-activation."""

    @abstractmethod
    def down_gradients(self, tiles: TilePlan, grad: Rows) -> Tensor | None:
        """After all of those: the down projection's gradients. Returns that of the routing weights, if needed."""

    @abstractmethod
    def input_gradient(self, tiles: TilePlan, earlier: UnreducedRows | None) -> UnreducedRows:
        """For the waves of an earlier `through_activation`, if it is needed."""

    @abstractmethod
    def up_gradients(self, tiles: TilePlan, grad: Rows) -> list[Tensor | None]:
        """Last: the remaining gradients. Returns one for each trainable tensor of `ExpertWeights`."""


class FusedCompute(ExpertCompute):
    """A part with a backward of its own. The whole layer is then one autograd node, and one custom operator."""

    @abstractmethod
    def backward(
        self, ops: Kernels, experts: ExpertWeights, saved: Saved, weights: Tensor, needs: Needs
    ) -> Backward: ...
