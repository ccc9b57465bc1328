"""Making sense of the tensors of a block fp8 or MXFP4 checkpoint.

Each packed matrix is two tensors on disk. The experts' stay packed. Any other is decoded, so that the rest of the model
is plain transformers.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_moe.formats import FP8_BLOCK, Fp8Weight, Mxfp4Weight, PackedWeight
from ep_moe.integrations.transformers.files import Stored
from ep_moe.integrations.transformers.packing import FORMATS

Experts = dict[str, list[PackedWeight]]  # by parameter: one weight, or a gate and an up


class Suffixes(NamedTuple):
    """What the two tensors add to the name that the matrix would have if it were not packed."""

    codes: str
    scales: str


SUFFIXES = {Fp8Weight: Suffixes("", "_scale_inv"), Mxfp4Weight: Suffixes("_blocks", "_scales")}


def stored_format(config: Any, name: str) -> Any:
    """The class of the checkpoint's packed weights, or None."""
    if not (settings := getattr(config, "quantization_config", None)):
        return None
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    method = getattr(settings.get("quant_method"), "value", settings.get("quant_method"))
    if method not in FORMATS:
        raise NotImplementedError(f"{name} is quantized with {method}; only block fp8 and MXFP4 are read")
    if method == "fp8" and list(block := settings.get("weight_block_size") or ()) != [FP8_BLOCK] * 2:
        raise NotImplementedError(f"{name} is quantized in fp8 with weight_block_size {list(block)}, not [128, 128]")
    return FORMATS[method]


def unpack(stored: dict[str, Stored], kind: Any, dtype: torch.dtype) -> tuple[dict[str, Tensor], Experts]:
    """The state for transformers to load, and the experts that stay packed. Empties `stored`."""
    suffixes, state = SUFFIXES[kind], {}
    pieces: dict[str, dict[int, dict[int, PackedWeight]]] = defaultdict(lambda: defaultdict(dict))
    for key in [key for key, (tensor, _) in stored.items() if _holds_codes(key, tensor, kind)]:
        plain_key, (codes, place) = key.removesuffix(suffixes.codes), stored.pop(key)
        if (scales_key := plain_key + suffixes.scales) not in stored:
            raise ValueError(f"the checkpoint has {key}, but not its scales, {scales_key}")
        weight = _weight(kind, key, codes, scales_key, stored.pop(scales_key).tensor)
        if place is None:
            state[plain_key] = weight.decode(dtype)[0 if codes.dim() == 2 else ...]
        else:
            pieces[place.parameter][place.part][place.expert or 0] = weight
    for key, (tensor, place) in stored.items():
        if place is not None and key.endswith(suffixes.scales):
            codes_key = key.removesuffix(suffixes.scales) + suffixes.codes
            raise ValueError(f"the checkpoint has {key}, but {codes_key} is missing or is not packed")
        state[place.key if place else key] = tensor
    stored.clear()
    return state, {name: [_stack(kind, parts.pop(part)) for part in sorted(parts)] for name, parts in pieces.items()}


def _holds_codes(key: str, tensor: Tensor, kind: Any) -> bool:
    return tensor.dtype == torch.float8_e4m3fn if kind is Fp8Weight else key.endswith(SUFFIXES[kind].codes)


def _weight(kind: Any, key: str, codes: Tensor, scales_key: str, scales: Tensor) -> PackedWeight:
    single = codes.dim() == 2
    try:
        return kind(*(tensor[None] if single else tensor for tensor in (codes, scales)))
    except (TypeError, ValueError) as error:
        shapes = f"{scales_key} is {list(scales.shape)} and {key} is {list(codes.shape)}"
        raise ValueError(f"{shapes}, which do not make an {kind.__name__}: {error}") from error


def _stack(kind: Any, by_expert: dict[int, PackedWeight]) -> PackedWeight:
    """A copy, even of one, which lets go of the mapped file."""
    return kind(*map(torch.cat, zip(*(by_expert[expert].tensors for expert in sorted(by_expert)), strict=True)))
