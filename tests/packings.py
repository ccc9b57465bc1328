"""The packed formats that `quantize` does not make. Each stands in for a class of weights, and has its `quantize`."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ep_moe import Fp8Weight, Int4Weight, Nvfp4Weight
from ep_moe.formats.base import scales_shape


class Variant(NamedTuple):
    name: str
    blank: Callable  # It makes a weight in this format that has the shape of a tensor.

    def quantize(self, weight):
        return self.blank(weight.detach()).requantize(weight.detach())


def name_of(kind):
    return kind.name if isinstance(kind, Variant) else getattr(kind, "__name__", kind)


def fp8(block, dtype=torch.float32):
    def blank(weight):
        scale = weight.new_ones(scales_shape(block, weight.shape), dtype=dtype)
        return Fp8Weight(weight.to(torch.float8_e4m3fn).contiguous(), scale, block)

    return blank


def int4(group_size, dtype, zero_points=False, reordered=False):
    def blank(weight):
        experts, rows, columns = weight.shape
        groups = scales_shape((1, group_size), weight.shape)
        others = [torch.randint(7, 10, groups, dtype=torch.uint8, device=weight.device)] if zero_points else []
        if reordered:
            others.append((torch.rand(experts, columns, device=weight.device).argsort() // group_size).int())
        codes = weight.new_zeros(experts, rows, columns // 2, dtype=torch.uint8)
        return Int4Weight(codes, weight.new_ones(groups, dtype=dtype), *others, group_size=group_size)

    return blank


def nvfp4_with_two_global_scales(weight):
    codes, scales, global_scale = Nvfp4Weight.quantize(weight).tensors
    return Nvfp4Weight(codes, scales, torch.stack([1.5 * global_scale, 4.7 * global_scale], 1))


VARIANTS = [
    Variant("int4 reordered", int4(32, torch.float16, zero_points=True, reordered=True)),
    Variant("int4 symmetric", int4(32, torch.bfloat16)),
    Variant("int4 in 24s", int4(24, torch.float32, zero_points=True)),
    Variant("int4 channels", int4(-1, torch.float16)),
    Variant("fp8 channels", fp8((1, -1), torch.bfloat16)),
    Variant("fp8 tensor", fp8((-1, -1))),
    Variant("fp8 32 by 32", fp8((32, 32))),
    Variant("fp8 20 by 48", fp8((20, 48))),
    Variant("mxfp8", fp8((1, 32), torch.uint8)),
    Variant("nvfp4 gate and up", nvfp4_with_two_global_scales),
]
