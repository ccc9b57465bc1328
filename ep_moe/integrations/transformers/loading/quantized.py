"""Making sense of the tensors of a block fp8 or MXFP4 checkpoint, in which each packed matrix is two tensors."""

from typing import Any

import torch
from torch import Tensor

from ep_moe.formats import FP8_BLOCK, MXFP4_BLOCK, Fp8Weight, Mxfp4Weight, PackedWeight
from ep_moe.integrations.transformers.packing import FORMATS

_FP4 = torch.int8, torch.float4_e2m1fn_x2  # These hold two values in a byte, as in DeepSeek-V4.


def take_quantization(config: Any, name: str) -> None:
    """Check the config's method, and remove it, or transformers would bring its own kernels."""
    for part in (config, config.get_text_config()):
        if not (settings := vars(part).pop("quantization_config", None)):
            continue
        settings = settings if isinstance(settings, dict) else settings.to_dict()
        method = getattr(settings.get("quant_method"), "value", settings.get("quant_method"))
        if method not in FORMATS:
            raise NotImplementedError(f"{name} is quantized with {method}; only block fp8 and MXFP4 are read")
        if method == "fp8" and (block := list(settings.get("weight_block_size") or ())) != [FP8_BLOCK] * 2:
            raise NotImplementedError(f"{name} is quantized in fp8 with weight_block_size {block}, not [128, 128]")


def pair_with_scales(tensors: dict[str, Tensor]) -> dict[str, Tensor | PackedWeight]:
    """Each packed matrix as one weight, under the key that it would have if it were not packed.

    This goes by the tensors, since a config may say nothing, or name one format where there are two.
    """
    paired: dict[str, Tensor | PackedWeight] = dict(tensors)
    for key, codes in tensors.items():
        if is_blocks := key.endswith("_blocks") and codes.dtype == torch.uint8:
            plain_key = key.removesuffix("_blocks")
            names = [f"{plain_key}_scales"]
        else:
            plain_key, names = key, [f"{key}_scale_inv", f"{key.removesuffix('.weight')}.scale"]
        scales_key = next((name for name in names if name in tensors), None)
        if is_blocks or codes.dtype == torch.float8_e4m3fn or (codes.dtype in _FP4 and scales_key):
            if scales_key is None:
                raise ValueError(f"the checkpoint has {key} in {codes.dtype}, but not its scales, {names[0]}")
            del paired[key], paired[scales_key]
            try:
                paired[plain_key] = _weight(codes, tensors[scales_key])
            except (TypeError, ValueError, RuntimeError) as error:
                shapes = f"{scales_key} is {list(tensors[scales_key].shape)} and {key} is {list(codes.shape)}"
                raise ValueError(f"{shapes}, which are neither block fp8 nor MXFP4: {error}") from error
    for key in paired:
        if ".experts." in key and key.endswith("_scale_inv"):
            raise ValueError(f"the checkpoint has {key}, but {key.removesuffix('_scale_inv')} is missing or not packed")
    return paired


def _weight(codes: Tensor, scales: Tensor) -> PackedWeight:
    if codes.dim() == 2:
        codes, scales = codes[None], scales[None]
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    if codes.dtype == torch.float8_e4m3fn:
        return Fp8Weight(codes, (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales)
    if codes.dtype in _FP4:
        codes = codes.view(torch.uint8).unflatten(2, (-1, MXFP4_BLOCK // 2))
    return Mxfp4Weight(codes, scales)
