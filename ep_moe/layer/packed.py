"""Packed weights as parameters of a module.

Their codes and scales are frozen parameters of integer types, so that they move with the model, count as this rank's
experts, and survive a cast such as `model.bfloat16()`.
"""

from collections.abc import Sequence

import torch
from torch import nn

from ep_moe.formats import Fp8Weight, Mxfp4Weight, PackedWeight
from ep_moe.layer.shard import local_weight


def store_packed(module: nn.Module, name: str, parts: Sequence[PackedWeight]) -> None:
    """Replace the parameter `name` by one packed weight `[E, out, in]`, or by a gate and an up."""
    device = getattr(module, name).device
    delattr(module, name)
    for number, part in enumerate(parts):
        codes, scales = part.to(device).tensors
        if isinstance(part, Fp8Weight):
            codes = codes.view(torch.uint8)
            scales = scales.float().view(torch.int32)
        setattr(module, f"{name}_codes_{number}", nn.Parameter(codes, requires_grad=False))
        setattr(module, f"{name}_scales_{number}", nn.Parameter(scales, requires_grad=False))


def stored_packed(module: nn.Module, name: str, number: int = 0) -> PackedWeight:
    """One of the parts that `store_packed` was given."""
    codes = local_weight(module, f"{name}_codes_{number}")
    scales = local_weight(module, f"{name}_scales_{number}")
    if scales.dtype == torch.uint8:
        return Mxfp4Weight(codes, scales)
    return Fp8Weight(codes.view(torch.float8_e4m3fn), scales.view(torch.float32))
