"""Experts that stay packed inside a transformers model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe.formats import Fp8Weight, PackedWeight
from ep_moe.layer.packed import Reader, is_packed, packed_shape, remove_packed, store_packed, stored_packed
from ep_moe.layer.shard import local_weight


def matrix_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def quantize_experts(module: Any, kind: type[PackedWeight]) -> None:
    for name in matrix_names(module):
        weight = getattr(module, name)
        _install(module, name, [kind.quantize(weight.mT if module.is_transposed else weight)])


def unpack_experts(module: Any, dtype: torch.dtype) -> None:
    for name in matrix_names(module):
        weight = decoded_matrix(module, name, dtype)
        remove_packed(module, name)
        setattr(module, name, nn.Parameter(weight, requires_grad=False))


def decoded_matrix(module: Any, name: str, dtype: torch.dtype, read: Reader = local_weight) -> Tensor:
    """This rank's packed experts, as plain transformers would hold them."""
    parts = stored_packed(module, name, read)
    weight = torch.empty(len(parts[0]), *matrix_shape(module, name), dtype=dtype, device=parts[0].device)
    for e, expert in enumerate(weight.mT if module.is_transposed else weight):
        expert.copy_(torch.cat([part[e : e + 1].decode(dtype)[0] for part in parts]))
    return weight


def matrix_shape(module: Any, name: str) -> tuple[int, int]:
    """Of one expert, as plain transformers holds it."""
    if not is_packed(module):
        weight = getattr(module, name)
        return getattr(weight, "ds_shape", weight.shape)[1:]  # ZeRO 3 leaves an empty tensor between calls.
    rows, columns = packed_shape(module, name)
    return (columns, rows) if module.is_transposed else (rows, columns)


def install_stored(module: Any, prefix: str, packed: Mapping[str, list[PackedWeight]]) -> None:
    """Put a checkpoint's weights, if it has them packed, in place of the module's placeholders."""
    stored = {name: packed[key] for name in matrix_names(module) if (key := f"{prefix}.{name}") in packed}
    if len(stored) == 1:
        raise ValueError(f"only one of the two projections of {prefix} is packed")

    def misfit() -> str | None:
        for name, parts in stored.items():
            placeholder = getattr(module, name)
            _, rows, columns = (placeholder.mT if module.is_transposed else placeholder).shape
            want = [module.layout.slots.local_count, rows // len(parts), columns]
            if found := [list(part.shape) for part in parts if list(part.shape) != want]:
                return f"the packed weights for {prefix}.{name} make {found[0]} on this rank, not {want}"
        return None

    if problem := misfit():  # Qwen3-VL stores [E, in, out]. One projection may be square, so both decide together
        stored = {name: [_transposed(part) for part in parts] for name, parts in stored.items()}
        if misfit():
            raise ValueError(problem)
    for name, parts in stored.items():
        _install(module, name, parts)


def _transposed(weight: PackedWeight) -> PackedWeight:
    """4-bit codes run along the input alone, so they have no other layout."""
    if not isinstance(weight, Fp8Weight):
        return weight
    rows, columns = weight.block
    return Fp8Weight(weight.data.mT.contiguous(), weight.scale.mT.contiguous(), (columns, rows))


def _install(module: nn.Module, name: str, parts: Sequence[PackedWeight]) -> None:
    """Replace the parameter `name` by one packed weight `[E, out, in]`, or by a gate and an up."""
    if getattr(module, name).is_meta:
        raise NotImplementedError("packed experts cannot be offloaded; keep their layers on a device in device_map")
    store_packed(module, name, parts)


def packed_weight(module: nn.Module, name: str) -> Any:
    """What `_install` was given, as `fused_experts` takes it."""
    parts = stored_packed(module, name)
    return parts[0] if len(parts) == 1 else tuple(parts)
