"""Which family of kernels runs a GEMM, and why."""

from dataclasses import dataclass
from typing import Literal

import torch

from ep_moe.formats import FP8_BLOCK
from ep_moe.formats.base import block_within
from ep_moe.kernels.choice import tilings
from ep_moe.kernels.choice.forms import CODES_IN_A_WORD, GemmForm, TmaView, WeightForm, tma_view
from ep_moe.kernels.choice.tilings import Tiling

Family = Literal[
    "matvec",  # streams each assignment's weights, with no sort and no tensor cores
    "triton",  # the plain grouped GEMMs, which take every form
    "hopper",  # the warp-specialised GEMMs
    "hopper 4-bit",  # decodes the weights on their way into the tensor cores
    "hopper 4-bit matvec",  # the same, in tiles small enough to fill the SMs with very few rows
    "unpack",  # copies packed weights into a faster format, and then chooses again
    "dequantize",  # copies fp8 rows into their own dtype, and then chooses again
    "unfused",  # leaves `four_bit_mlp` to two GEMMs, which each choose for themselves
]

# Unpacking pays once an expert has this many rows for each byte that a weight takes in the copy.
UNPACKING_ROWS_PER_BYTE = 192
# Below the first number of rows per expert, the 4-bit matvec is faster. From the second on, unpacking is as fast.
_FOUR_BIT_FEWEST_ROWS = 1
_FOUR_BIT_MOST_ROWS = 2560
# A form's rows per expert are rounded down to one of these, so every number that a rule compares them with is here.
ROW_THRESHOLDS = (
    0,
    _FOUR_BIT_FEWEST_ROWS,
    tilings.FOUR_BIT_LONGER_ROWS,
    UNPACKING_ROWS_PER_BYTE,
    2 * UNPACKING_ROWS_PER_BYTE,
    4 * UNPACKING_ROWS_PER_BYTE,
    _FOUR_BIT_MOST_ROWS,
)
_NO_TILES = Tiling(0, 0, 0, 0, 0)


@dataclass(frozen=True, eq=False)
class Choice:
    """There is one for each form. It hashes by identity, so a kernel's launcher can cheaply cache on it."""

    form: GemmForm
    family: Family
    reason: str
    tiling: Tiling = _NO_TILES  # The families that only lead to another choice have none.
    views: tuple[TmaView, ...] = ()  # how the family "hopper" addresses each weight

    def __str__(self) -> str:
        kernel = self.family if self.tiling is _NO_TILES else f"{self.family} ({self.tiling})"
        return f"{self.form}: {kernel}, because {self.reason}"


def prefers_matvec(tokens: int, top_k: int, experts: int) -> bool:
    """Whether so few tokens share an expert that inference should skip the sort."""
    return tokens == 1 or 8 * tokens * top_k <= experts


def choose(form: GemmForm) -> Choice:
    """The kernel for a GEMM. This needs neither a GPU nor Triton."""
    if form.operation in ("swiglu_matvec", "matvec_sum"):
        return Choice(form, "matvec", "too few tokens share an expert for a sort to pay", tilings.matvec_tiling(form))
    choice = _choose_four_bits(form) or _choose_conversion(form)
    if choice is not None:
        return choice
    obstacle = _hopper_obstacle(form)
    if obstacle is not None:
        return Choice(form, "triton", obstacle, tilings.plain_tiling(form))
    views = tuple(filter(None, _hopper_views(form)))
    return Choice(
        form, "hopper", "its tiles are large and TMA can read its operands", tilings.hopper_tiling(form), views
    )


def _choose_four_bits(form: GemmForm) -> Choice | None:
    is_mlp = form.operation == "four_bit_mlp"
    serves = (
        form.has_hopper_kernels
        and form.operation in ("swiglu_matmul", "matmul", "four_bit_mlp")
        and all(map(_decodes_in_registers, form.weights))
        and len({w.packing for w in (form.weights[:-1] if is_mlp else form.weights)}) == 1
        and form.dtype == torch.bfloat16
        and not (form.fp8_rows or form.keep_pre or form.low_rank)
        and not form.invariant  # Such a call must round as its training forward does, which these cannot serve.
        and form.rows_per_expert < _FOUR_BIT_MOST_ROWS
    )
    has_few_rows = form.rows_per_expert < _FOUR_BIT_FEWEST_ROWS
    if is_mlp and (has_few_rows or form.parts == 1 or not serves):
        return Choice(form, "unfused", "only a gated and a down GEMM of the family 'hopper 4-bit' can overlap")
    if not serves:
        return None
    if has_few_rows and form.aligned:
        return Choice(
            form, "hopper 4-bit matvec", "there are fewer rows than experts", tilings.four_bit_matvec_tiling(form)
        )
    return Choice(form, "hopper 4-bit", "decoding in registers beats unpacking", tilings.four_bit_tiling(form))


def _decodes_in_registers(w: WeightForm) -> bool:
    """A thread takes four words of a row at a time, and has the registers for two scales with them."""
    if w.packing is None or w.packing.values_per_byte != 2 or w.packing.is_reordered:
        return False
    _, group_size = block_within(w.packing.block, w.shape)
    has_whole_words = w.shape[2] % (4 * CODES_IN_A_WORD) == 0 and group_size % (2 * CODES_IN_A_WORD) == 0
    return has_whole_words and w.aligned and not w.transposed


def _choose_conversion(form: GemmForm) -> Choice | None:
    """A GEMM decodes packed weights again for every tile of rows. With many rows, it is cheaper to decode them once."""
    w = form.weights[0]
    if w.format == "plain" or (form.fp8_rows and w.format == "fp8"):
        return None
    if form.invariant:  # Such a call may not choose by its size.
        return Choice(form, "unpack", "no GEMM takes fp8 rows with MXFP4 weights") if form.fp8_rows else None
    enough_rows = UNPACKING_ROWS_PER_BYTE * (1 if form.fp8_rows else form.dtype.itemsize)
    if form.rows_per_expert >= enough_rows:
        return Choice(form, "unpack", f"an expert has at least {enough_rows} rows, which pay for a copy of its weights")
    if form.fp8_rows:
        return Choice(form, "dequantize", "no GEMM takes fp8 rows with MXFP4 weights, and the rows are few")
    return None


def _hopper_obstacle(form: GemmForm) -> str | None:
    """Why the family "hopper" should not run the GEMM, or None if it should."""
    if not form.has_hopper_kernels:
        return "the backend has no Hopper kernels"
    if not form.gpu.uses_tma:
        return "the GPU has no TMA"
    if form.dtype.itemsize != 2:
        return "the Hopper kernels take only 16-bit dtypes"
    if form.operation == "weight_gradient":
        if form.width <= tilings.NARROW:
            return "so narrow a gradient is bound by reading the tokens"
    elif form.block_m != tilings.TALL:
        return "the groups are short"
    if form.operation == "matmul" and form.weights[0].shape[2] * len(form.weights) <= 256:
        return "so shallow a GEMM is bound by its stores, and the plain kernel's are wider"
    if form.weights[0].format != "plain" and not form.fp8_rows:
        return "the Hopper kernels do not decode these weights"
    views = _hopper_views(form)
    if None in views or len({view.transposed for view in views if view}) > 1:
        return "TMA cannot address the weights"
    if not form.aligned:
        return "an operand is not aligned to 16 bytes"
    return _edge_obstacle(form)


def _edge_obstacle(form: GemmForm) -> str | None:
    """The gate and the up columns, and in fp8 the blocks of scales, must begin where a tile can cut them."""
    if form.operation == "swiglu_matmul":
        multiple = 8
        if form.fp8_rows:  # Each half of an fp8 tile has one scale per step.
            multiple = 16 if form.is_one_run else FP8_BLOCK
        if form.intermediate % multiple:
            return f"the intermediate size is no multiple of {multiple}"
    if form.quantize_result and form.parts == 1:
        return "the Hopper epilogue quantizes only a gate and an up part"
    if form.quantize_result and not form.interleaved and form.width % FP8_BLOCK:
        return "a block of scales would span two tiles"
    return None


def _hopper_views(form: GemmForm) -> list[TmaView | None]:
    is_backward = form.operation == "swiglu_backward_matmul"
    return [_hopper_view(w.mT if is_backward else w) for w in form.weights]


def _hopper_view(w: WeightForm) -> TmaView | None:
    experts, height, depth = w.shape
    view = None
    if w.format == "plain":
        view = tma_view(w.shape, w.strides, w.itemsize)
    elif w.format == "fp8" and not w.transposed and depth % 2 == 0:
        pairs = depth // 2  # The producer copies two e4m3 values as one 16-bit value.
        view = tma_view((experts, height, pairs), (height * pairs, pairs, 1), itemsize=2)
    if view is None or not w.aligned or view.shape[1] % 8 or view.shape[2] % 8:
        return None
    return view
