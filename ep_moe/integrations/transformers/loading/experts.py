"""Reading a rank's packed experts from the files, or packing them on the way. One expert is in work at a time."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ep_moe.formats import BLOCK_FP8, FP8_BLOCK, WHOLE, Fp8Weight, PackedWeight
from ep_moe.formats.base import block_within, from_e8m0, scales_shape
from ep_moe.integrations.transformers.loading.files import PACKED_OPERATIONS, Checkpoint, Stored
from ep_moe.integrations.transformers.packing import matrix_names
from ep_moe.integrations.transformers.quantized.matrices import PackedMatrix

Packed = dict[str, list[PackedWeight]]  # Each parameter has one weight, or a gate and an up.
Part = dict[int | None, Stored]  # This has each expert's matrix, or under None the stack of them all.


def read_packed(
    checkpoint: Checkpoint,
    outline: Any,
    shares: Mapping[str, Sequence[int]],
    kind: type[PackedWeight] | None,
    dtype: torch.dtype,
) -> Packed:
    """The experts that `shares` lists for each module, if they are packed in the files or `kind` is to pack them.

    Plain experts that only transformers can convert are left out, and so are packed after it has loaded them.
    """
    stored = _by_parameter(checkpoint, outline, shares)
    packed = {}
    for prefix, mine in shares.items():
        module = outline.get_submodule(prefix)
        keys = [f"{prefix}.{name}" for name in matrix_names(module) if f"{prefix}.{name}" in stored]
        packed_keys = [key for key in keys if any(map(_is_packed, stored[key]))]
        for key in packed_keys:
            packed[key] = [_read_part(key, part, mine) for part in stored[key]]
        if kind is None or packed_keys or len(keys) < 2:
            continue
        flips = [_is_stored_transposed(stored[key], outline.get_parameter(key), module.is_transposed) for key in keys]
        if None not in flips:
            for key, flip in zip(keys, flips, strict=True):
                experts = [kind.quantize(_plain_expert(stored[key], e, bool(flip)).to(dtype)) for e in mine or [0]]
                packed[key] = [kind.concatenate(experts)[: len(mine)]]
    return packed


def _by_parameter(checkpoint: Checkpoint, outline: Any, shares: Mapping[str, object]) -> dict[str, list[Part]]:
    parts: dict[str, dict[int, Part]] = defaultdict(lambda: defaultdict(dict))
    for stored in checkpoint.tensors.values():
        parameter, part, expert, _ = stored.place
        if parameter is not None and parameter.rpartition(".")[0] in shares:
            count = len(outline.get_parameter_or_buffer(parameter))
            parts[parameter][part][None if expert is None else expert % count] = stored
    return {parameter: [found[part] for part in sorted(found)] for parameter, found in parts.items()}


def _first(part: Part) -> Stored:
    return next(iter(part.values()))


def _is_packed(part: Part) -> bool:
    return isinstance(_first(part).weight, PackedMatrix)


def _read_part(key: str, part: Part, mine: Sequence[int]) -> PackedWeight:
    """A copy, which lets go of the mapped files."""
    matrices = {expert: weight for expert, (weight, _) in part.items() if isinstance(weight, PackedMatrix)}
    if not matrices:
        raise ValueError(f"only one of the gate and the up projection of {key} is packed")
    stack = matrices.get(None)
    experts = [matrices[e].read() if stack is None else stack.read(slice(e, e + 1)) for e in mine]
    no_experts = next(iter(matrices.values())).no_experts
    return _for_the_tensor_cores(no_experts.concatenate([no_experts, *experts]))


def _for_the_tensor_cores(weight: PackedWeight) -> PackedWeight:
    """The same values in block fp8, if each of its blocks lies within one of the weight's own."""
    if not isinstance(weight, Fp8Weight) or any(side != WHOLE and side % FP8_BLOCK for side in weight.block):
        return weight
    scale = from_e8m0(weight.scale) if weight.scale.dtype == torch.uint8 else weight.scale
    _, block_rows, block_columns = scales_shape(BLOCK_FP8.block, weight.shape)
    rows, columns = block_within(weight.block, weight.shape)
    scale = scale[:, torch.arange(block_rows) * FP8_BLOCK // rows]
    return Fp8Weight(weight.data, scale[..., torch.arange(block_columns) * FP8_BLOCK // columns].contiguous())


def _is_stored_transposed(parts: list[Part], parameter: Tensor, is_transposed: bool) -> bool | None:
    """Whether the files have each expert as `[in, out]`. None if neither the rules nor the shapes tell."""
    weight, place = _first(parts[0])
    _, outputs, inputs = (parameter.mT if is_transposed else parameter).shape
    upright = outputs // len(parts), inputs
    fitting = [flip for flip in (False, True) if weight.shape[-2:] == (upright[::-1] if flip else upright)]
    if place.operations - PACKED_OPERATIONS:
        return None
    if "Transpose" in place.operations:
        return fitting[0] if len(fitting) == 1 else None
    return is_transposed if is_transposed in fitting else None


def _plain_expert(parts: list[Part], expert: int, is_stored_transposed: bool) -> Tensor:
    """`[1, out, in]`."""
    matrices = []
    for part in parts:
        weight = _first(part).weight if None in part else part[expert].weight
        assert isinstance(weight, Tensor)
        matrix = weight[expert] if None in part else weight
        matrices.append(matrix.T if is_stored_transposed else matrix)
    return torch.cat(matrices)[None]
