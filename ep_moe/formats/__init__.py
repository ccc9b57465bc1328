"""Expert weights in the packed formats that models are published in. They are frozen: no gradient reaches them."""

import torch
from torch import Tensor

from ep_moe.formats.base import WHOLE, Block, Format, Matrices, PackedWeight, Transposed
from ep_moe.formats.fp4 import MXFP4_BLOCK, NVFP4_BLOCK, Mxfp4Weight, Nvfp4Weight
from ep_moe.formats.fp8 import BLOCK_FP8, FP8_BLOCK, FP8_MAX, Fp8Weight
from ep_moe.formats.int4 import Int4Weight

__all__ = [
    "BLOCK_FP8",
    "FORMATS",
    "FP8_BLOCK",
    "FP8_MAX",
    "MXFP4_BLOCK",
    "NVFP4_BLOCK",
    "WHOLE",
    "Block",
    "Format",
    "Fp8Weight",
    "Int4Weight",
    "Matrices",
    "Mxfp4Weight",
    "Nvfp4Weight",
    "PackedWeight",
    "Transposed",
    "packed",
]

# These are the names that `quantize=` takes.
FORMATS: dict[str, type[PackedWeight]] = {
    "fp8": Fp8Weight,
    "mxfp4": Mxfp4Weight,
    "nvfp4": Nvfp4Weight,
    "int4": Int4Weight,
}


def packed(block: Block, codes: Tensor, scales: Tensor, *others: Tensor) -> PackedWeight:
    """The weight that has this `block` and these `tensors`."""
    if codes.dtype == torch.float8_e4m3fn:
        return Fp8Weight(codes, scales, block)
    if scales.dtype == torch.uint8:
        return Mxfp4Weight(codes, scales)
    if scales.dtype == torch.float8_e4m3fn:
        return Nvfp4Weight(codes, scales, *others)
    return Int4Weight(codes, scales, *others, group_size=block[1])
