"""Packed weights as parameters of a module.

Their tensors are frozen parameters of integer types, so that they move with the model, count as this rank's experts,
and survive a cast such as `model.bfloat16()`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ep_moe.formats import Block, Fp8Weight, Nvfp4Weight, PackedWeight, packed
from ep_moe.layer.shard import local_weight

Reader = Callable[[nn.Module, str], Tensor]  # It gives one of a module's tensors.
_ROLES = ("codes", "scales", "extra", "group_index")
_ATTRIBUTE = "packed_storage"


class _Storage(NamedTuple):
    """How one packed weight is made from a module's parameters."""

    shape: tuple[int, ...]  # This is one expert's.
    block: Block
    parameters: tuple[tuple[str, torch.dtype], ...]  # Each has its name, and the dtype that its bytes stand for.


def store_packed(module: nn.Module, name: str, parts: Sequence[PackedWeight]) -> None:
    """Replace the parameter `name` by one packed weight `[E, out, in]`, or by a gate and an up."""
    device = getattr(module, name).device
    delattr(module, name)
    storages = []
    for number, part in enumerate(parts):
        parameters = []
        for role, tensor in zip(_ROLES, _tensors_to_store(part.to(device)), strict=False):
            key = f"{name}_{role}_{number}"
            # NCCL and gloo send no 16-bit integers.
            integers = tensor.view(torch.int32 if tensor.itemsize == 4 else torch.uint8)
            setattr(module, key, nn.Parameter(integers, requires_grad=False))
            parameters.append((key, tensor.dtype))
        storages.append(_Storage(tuple(part.shape[1:]), part.format.block, tuple(parameters)))
    vars(module).setdefault(_ATTRIBUTE, {})[name] = tuple(storages)


def _tensors_to_store(weight: PackedWeight) -> tuple[Tensor, ...]:
    if isinstance(weight, Fp8Weight) and weight.scale.is_floating_point():
        return weight.data, weight.scale.float()  # The Hopper kernels read fp32.
    if isinstance(weight, Nvfp4Weight):
        return weight.codes, weight.scales, weight.row_scales  # FSDP2 needs a dimension that it can cut.
    return weight.tensors


def stored_packed(module: nn.Module, name: str, read: Reader = local_weight) -> list[PackedWeight]:
    """The parts that `store_packed` was given."""
    return [
        packed(block, *[_viewed(read(module, key), dtype) for key, dtype in parameters])
        for _, block, parameters in getattr(module, _ATTRIBUTE)[name]
    ]


def _viewed(integers: Tensor, dtype: torch.dtype) -> Tensor:
    return integers if integers.dtype == dtype else integers.view(dtype)


def packed_shape(module: nn.Module, name: str) -> tuple[int, int]:
    """One expert's rows, in all parts together, and its columns."""
    storages = getattr(module, _ATTRIBUTE)[name]
    return sum(storage.shape[0] for storage in storages), storages[0].shape[1]


def packed_keys(module: nn.Module, name: str) -> list[str]:
    """The names of the parameters that hold it."""
    return [key for storage in getattr(module, _ATTRIBUTE)[name] for key, _ in storage.parameters]


def remove_packed(module: nn.Module, name: str) -> None:
    for key in packed_keys(module, name):
        delattr(module, key)
    del getattr(module, _ATTRIBUTE)[name]


def is_packed(module: nn.Module) -> bool:
    """Takes any module. Every forward calls this, so it avoids `getattr`, which is slow for a name that is missing."""
    return bool(module.__dict__.get(_ATTRIBUTE))
