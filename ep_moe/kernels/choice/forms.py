"""The form of a GEMM is all that the choice of its kernel depends on. It has no tensor, address or token count."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ep_moe.formats import Format, Transposed
from ep_moe.kernels.types import Hardware, Weight

Operation = Literal[
    "swiglu_matmul",
    "matmul",
    "swiglu_backward_matmul",
    "weight_gradient",
    "four_bit_mlp",
    "swiglu_matvec",
    "matvec_sum",
]
TMA_ALIGNMENT = 16  # TMA needs addresses and strides that are multiples of this many bytes.
CODES_IN_A_WORD = 8  # The Hopper kernels decode 4-bit weights by words of 32 bits.


class WeightForm(NamedTuple):
    format: str  # "plain", or the name of its `packing`
    shape: tuple[int, ...]  # [E, N, K]
    strides: tuple[int, ...]  # A packed weight has none, since it is always contiguous.
    itemsize: int
    aligned: bool = True  # whether its address suits TMA
    transposed: bool = False  # whether it is the transpose of a packed weight
    packing: Format | None = None

    @property
    def mT(self) -> "WeightForm":
        if self.format == "plain":
            return self._replace(shape=_swapped(self.shape), strides=_swapped(self.strides))
        return self._replace(shape=_swapped(self.shape), transposed=not self.transposed)


class GemmForm(NamedTuple):
    operation: Operation
    gpu: Hardware
    has_hopper_kernels: bool
    weights: tuple[WeightForm, ...]  # as the operation takes them; for `weight_gradient`, its output
    dtype: torch.dtype  # the dtype of the rows, or the one that fp8 rows stand for
    block_m: int  # the plan's rows per tile
    fp8_rows: bool = False
    aligned: bool = True  # whether the operands other than the weights suit TMA
    invariant: bool = False
    # Only packed weights look at the rows per expert. The number is rounded down to one of `ROW_THRESHOLDS`.
    rows_per_expert: float = 0
    low_rank: bool = False
    interleaved: bool = False
    keep_pre: bool = False
    quantize_result: bool = False  # whether `swiglu_backward_matmul` also gives its result in fp8
    parts: int = 2  # The pre-activation has a gate and an up part, or with 1 no gate.
    top_k: int = 0  # Only the operations with no sort look at this.

    @property
    def width(self) -> int:
        """The columns of the product, before any activation."""
        first = self.weights[0]
        if self.operation in ("swiglu_matmul", "swiglu_matvec"):
            return first.shape[1] * len(self.weights)
        return first.shape[2] if self.operation == "swiglu_backward_matmul" else first.shape[1]

    @property
    def intermediate(self) -> int:
        """The activation's columns, for an operation that has one."""
        return self.width if self.operation == "swiglu_backward_matmul" else self.width // self.parts

    @property
    def is_one_run(self) -> bool:
        """Whether a tile's columns of the pre-activation lie side by side, and not in two parts."""
        return self.interleaved or self.parts == 1

    def __str__(self) -> str:
        weights = " and ".join(f"{w.format} {list(w.shape)}" for w in self.weights)
        rows = "fp8" if self.fp8_rows else str(self.dtype).removeprefix("torch.")
        return f"{self.operation} of {rows} rows with {weights}"


class TmaView(NamedTuple):
    """A tensor as TMA addresses it. The last stride is 1."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    transposed: bool = False  # whether that took swapping the last two dimensions


def weight_fields(w: Weight) -> tuple:
    """The fields of the `WeightForm` of `w`. Every call makes these, and a plain tuple is cheaper than a named one."""
    if isinstance(w, Tensor):
        return "plain", w.shape, w.stride(), w.itemsize, w.data_ptr() % TMA_ALIGNMENT == 0, False, None
    stored = w.mT if isinstance(w, Transposed) else w
    packing = stored.format
    is_aligned = stored.tensors[0].data_ptr() % TMA_ALIGNMENT == 0
    return packing.name, w.shape, (), 1, is_aligned, stored is not w, packing


def strides_suit_tma(strides: tuple[int, ...], itemsize: int) -> bool:
    *outer, inner = strides
    return (
        itemsize <= 2 and inner == 1 and all(stride > 0 and stride * itemsize % TMA_ALIGNMENT == 0 for stride in outer)
    )


def tma_view(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> TmaView | None:
    """How TMA can address aligned matrices `[E, N, K]`: as they are, or transposed. None if it cannot."""
    transposed = strides[2] != 1
    if transposed:
        shape = _swapped(shape)
        strides = _swapped(strides)
    if 0 in shape or not strides_suit_tma(strides, itemsize):
        return None
    return TmaView(tuple(shape), strides, transposed)


def _swapped(sizes: tuple[int, ...]) -> tuple[int, int, int]:
    return sizes[0], sizes[2], sizes[1]
