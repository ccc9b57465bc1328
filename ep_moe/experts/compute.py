"""What the pipeline needs from a way of computing one rank's experts. A part holds settings, and never a tensor."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from torch import Tensor

from ep_moe.experts.weights import ExpertWeights, Needs
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import Grouping, Rows, UnreducedRows

Sent = TypeVar("Sent")


class Saved(NamedTuple):
    """What a fused forward saves for its backward: never the gathered input, or the experts' outputs."""

    rows: Tensor  # [R, H] the input, for the weights' gradient; no rows unless `ExpertWeights.needs_rows`
    pre: Tensor  # [A, 2I] the pre-activation
    shrunk: Tensor | None = None  # [A, r] the input times the first adapter's `a`, if there is one


class ExpertCompute(ABC):
    """Autograd differentiates this forward, unless the part is a `FusedCompute`."""

    def takes_fp8(self, experts: ExpertWeights) -> bool:
        """Whether rows that arrive in fp8 go to `forward` as they are."""
        return False

    @abstractmethod
    def forward(
        self, ops: Kernels, experts: ExpertWeights, rows: Rows, grouping: Grouping, weights: Tensor, save: bool
    ) -> tuple[UnreducedRows | Tensor, Saved | None]:
        """For each of `rows [R, H]`, its experts' outputs times `weights [R, K]`: still to be summed, or their sum."""


class FusedCompute(ExpertCompute):
    """A part with a backward of its own. The whole layer is then one autograd node, and one custom operator."""

    @abstractmethod
    def backward(
        self,
        ops: Kernels,
        experts: ExpertWeights,
        saved: Saved,
        grouping: Grouping,
        weights: Tensor,
        grad: Tensor,
        needs: Needs,
        send: Callable[[UnreducedRows], Sent],
    ) -> tuple[Sent | None, Tensor | None, list[Tensor | None]]:
        """The gradients that `needs` asks for: of the rows, of the routing weights, and of the experts' tensors.

        The first goes through `send` as soon as it is ready, so that its transfer overlaps the GEMMs that remain.
        """
