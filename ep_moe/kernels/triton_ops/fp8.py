"""e4m3 inside kernels, and rows in `fp8_row_layout`. Pointers to either are to bytes.

From compute capability 8.9 on these are single instructions, and GEMMs run on the fp8 tensor cores. Older GPUs and
the interpreter get the same values from integer arithmetic, and multiply them in fp16.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from ep_moe import formats
from ep_moe.kernels.triton_ops import runtime
from ep_moe.kernels.triton_ops.runtime import COMPILED
from ep_moe.kernels.types import FP8_MIN_PEAK

BLOCK = tl.constexpr(formats.FP8_BLOCK)
_MAX = tl.constexpr(formats.FP8_MAX)
_MIN_PEAK = tl.constexpr(FP8_MIN_PEAK)


def as_loaded(values: Tensor) -> Tensor:
    """A view of e4m3 `values` that this GPU's kernels can take."""
    native = COMPILED and runtime.hardware(values.device).capability >= (8, 9)
    return values if native else values.view(torch.uint8)


@triton.jit
def as_values(values: tl.tensor) -> tl.tensor:
    """What was loaded, in a type that `tl.dot` takes."""
    if values.dtype == tl.uint8:  # fp16 has the same fields, with one more bit of exponent
        bits = values.to(tl.uint16)
        bits = tl.where(bits & 0x7F == 0x7F, 0x7E00, (bits & 0x7F) << 7) | (bits & 0x80) << 8
        values = (bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256).to(tl.float16)
    return values


@triton.jit
def rounded(values: tl.tensor) -> tl.tensor:
    """The nearest e4m3, in the type that `as_loaded` has."""
    if COMPILED and cuda_capability_geq(8, 9):
        codes = values.to(tl.float8e4nv)
    else:  # adding a number 2**20 times as large rounds off all but three bits of the fraction
        size = tl.abs(values)
        exponent = tl.maximum(size, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000
        large = exponent.to(tl.float32, bitcast=True) * 2.0**20
        half = ((size + large - large) * (1 / 256)).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
        sign = values.to(tl.int32, bitcast=True) >> 24 & 0x80
        codes = tl.where(values == values, half >> 7 | sign, 0x7F).to(tl.uint8)
    return codes


@triton.jit
def store_values(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    codes = rounded(values)
    tl.store(pointers.to(tl.pointer_type(codes.dtype)), codes, mask)


@triton.jit
def scale_pointers(rows: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return (rows + (WIDTH + 15) // 16 * 16).to(tl.pointer_type(tl.float32)) + first // BLOCK


@triton.jit
def load_block(rows: tl.tensor, present: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Of `rows [M, 1]`, the block that starts at column `first`: its values `[M, 128]` and scales `[M, 1]`."""
    column = first + tl.arange(0, BLOCK)[None, :]
    pointers = rows + column
    if COMPILED and cuda_capability_geq(8, 9):
        pointers = pointers.to(tl.pointer_type(tl.float8e4nv))
    values = as_values(tl.load(pointers, present & (column < WIDTH), 0.0))
    return values, tl.load(scale_pointers(rows, first, WIDTH), present, 0.0)


@triton.jit
def scale_for(peak: tl.tensor) -> tl.tensor:
    return tl.maximum(peak, _MIN_PEAK) * (1 / _MAX)


@triton.jit
def split_scale(exact: tl.tensor) -> tl.tuple:
    """`exact [M, 128]` as values within e4m3's range, and scales `[M, 1]`."""
    scale = scale_for(tl.max(tl.abs(exact), 1)[:, None])
    return exact * tl.div_rn(1.0, scale), scale


@triton.jit
def store_block(rows: tl.tensor, present: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, exact: tl.tensor) -> None:
    """Round `exact [M, 128]`, which is zero past `WIDTH`, into the block that `load_block` reads."""
    column = first + tl.arange(0, BLOCK)[None, :]
    values, scale = split_scale(exact)
    store_values(rows + column, values, present & (column < WIDTH))
    tl.store(scale_pointers(rows, first, WIDTH), scale, present)
