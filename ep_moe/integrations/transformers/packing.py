"""Experts that stay packed inside a transformers model.

Their codes and scales are frozen parameters of integer types, so that they move with the model, count as this rank's
experts, and survive a cast such as `model.bfloat16()`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ep_moe.formats import Fp8Weight, Mxfp4Weight, PackedWeight
from ep_moe.layer.shard import local_weight

FORMATS: dict[str, type[PackedWeight]] = {"fp8": Fp8Weight, "mxfp4": Mxfp4Weight}
_RECORD = "_ep_moe_packed"


def matrix_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def is_packed(module: nn.Module) -> bool:
    return hasattr(module, _RECORD)


def quantize_experts(module: Any, kind: type[PackedWeight]) -> None:
    for name in matrix_names(module):
        weight = getattr(module, name)
        install(module, name, [kind.quantize(weight.mT if module.is_transposed else weight)])


def install(module: nn.Module, name: str, parts: Sequence[PackedWeight]) -> None:
    """Replace the parameter `name` by one packed weight `[E, out, in]`, or by a gate and an up."""
    delattr(module, name)
    for number, part in enumerate(parts):
        codes, scales = part.tensors
        if isinstance(part, Fp8Weight):
            codes, scales = codes.view(torch.uint8), scales.float().view(torch.int32)
        for role, tensor in (("codes", codes), ("scales", scales)):
            setattr(module, f"{name}_{role}_{number}", nn.Parameter(tensor, requires_grad=False))
    vars(module).setdefault(_RECORD, {})[name] = len(parts)


def packed_weight(module: nn.Module, name: str) -> Any:
    """What `install` was given, as `fused_experts` takes it."""
    parts: list[PackedWeight] = []
    for number in range(getattr(module, _RECORD)[name]):
        codes, scales = (local_weight(module, f"{name}_{role}_{number}") for role in ("codes", "scales"))
        if scales.dtype == torch.uint8:
            parts.append(Mxfp4Weight(codes, scales))
        else:
            parts.append(Fp8Weight(codes.view(torch.float8_e4m3fn), scales.view(torch.float32)))
    return parts[0] if len(parts) == 1 else tuple(parts)
