"""The plan, the operands and the results of the grouped GEMMs."""

from typing import NamedTuple

from torch import Tensor

from ep_moe.formats import PackedWeight, Transposed
from ep_moe.kernels.types.fp8 import SortedRows
from ep_moe.kernels.types.grouping import Grouping
from ep_moe.kernels.types.hardware import Hardware
from ep_moe.kernels.types.streams import Signals

# An adapter's rank is padded to a multiple of the least depth of an MMA.
RANK_MULTIPLE = 16

Weight = Tensor | PackedWeight | Transposed


class LowRank(NamedTuple):
    """A term that a GEMM adds to its sum: sorted `shrunk` rows times each expert's `expansion` transposed."""

    shrunk: Tensor  # [A, r], contiguous
    expansion: Tensor  # [E, width, r]


class TilePlan(NamedTuple):
    """How the grouped GEMMs cut the sorted rows into tiles."""

    grouping: Grouping
    length: int  # A
    experts: int
    block_m: int  # the rows in a tile
    row_programs: int  # the number of row tiles, unless the grouping's headroom is in use
    table: Tensor  # where each tile is, in the backend's own form
    spare_sms: int = 0  # the SMs that the GEMMs leave to a transfer
    invariant: bool = False  # whether a row's bits must be the same in every batch
    bounds: Tensor | None = None  # The plan covers the experts from `bounds[0]` up to `bounds[-1]`. None means all.
    gpu: Hardware = Hardware(1, (0, 0))  # The torch backend does not look at this.
    signals: Signals | None = None  # A transfer streams this pass's rows while the GEMMs run.

    @property
    def usual_rows(self) -> float:
        """The rows per expert, under even routing."""
        return self.length / self.grouping.headroom / max(self.experts, 1)

    def of_sorted_rows(self) -> "TilePlan":
        """The same tiles, for sorted rows that stand in the tokens' place."""
        return self._replace(grouping=self.grouping.of_sorted_rows())


class Backpropagated(NamedTuple):
    """The results of `swiglu_backward_matmul`."""

    grad_pre: SortedRows  # [A, 2I] the gradient of the pre-activation
    weighted_act: SortedRows  # [A, I] the activation times its routing weight
    shares: Tensor  # [any, T, K] Their sum is the gradient of the routing weights, less the down bias's part.


def split_gate_up(tensor: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Views of the gate and up parts of the last dimension."""
    if interleaved:
        return tensor[..., 0::2], tensor[..., 1::2]
    half = tensor.shape[-1] // 2
    return tensor[..., :half], tensor[..., half:]
