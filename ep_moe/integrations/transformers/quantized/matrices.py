"""Finding the packed matrices among a checkpoint's tensors. Each is several of them, and none is read until asked."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_moe.formats import PackedWeight
from ep_moe.integrations.quantization import schemes
from ep_moe.integrations.quantization.schemes import Parts, Scheme
from ep_moe.integrations.quantization.settings import READABLE, Quantization

_FP4 = torch.int8, torch.uint8, torch.float4_e2m1fn_x2  # These may hold two values in a byte.
_EXPONENTS = torch.uint8, torch.float8_e8m0fnu
_SCALE = re.compile(r"[._]q?scale(_inv|_weight)?$")
_BITS_IN_A_WORD = 32


class _Keys(NamedTuple):
    """Those of a packed matrix."""

    plain: str  # The matrix would have this one if it were not packed.
    parts: tuple[str | None, ...]  # These are in the order of `Parts`.
    shape: str | None = None  # compressed-tensors stores the matrix's shape too.


class PackedMatrix:
    """One matrix, or a stack of experts, as the files hold it. Building one checks the shapes, and reads no code."""

    def __init__(self, scheme: Scheme, keys: _Keys, tensors: Mapping[str, Tensor], quantization: Quantization) -> None:
        self.scheme = scheme
        self.tensors = {key: tensors[key] for key in (*keys.parts, keys.shape) if key is not None}
        self._part_keys = keys.parts
        self._quantization = quantization
        codes = self.tensors[str(keys.parts[0])]
        self.is_stacked = codes.dim() > 2
        self._count = len(codes) if self.is_stacked else 1
        self.no_experts = self.read(slice(0))
        self.shape = torch.Size((self._count, *self.no_experts.shape[1:]))

    def read(self, experts: slice = slice(None)) -> PackedWeight:
        """It may still be a view of the mapped files."""
        parts: list[Any] = [key and self._by_expert(self.tensors[key])[experts] for key in self._part_keys]
        try:
            return self.scheme.read(Parts(*parts), self._quantization)
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            shapes = " and ".join(f"{key} is {list(tensor.shape)}" for key, tensor in self.tensors.items())
            raise ValueError(f"{shapes}, which is no matrix in {self.scheme.name}: {error}") from error

    def _by_expert(self, tensor: Tensor) -> Tensor:
        if not self.is_stacked:
            return tensor[None]
        return tensor.reshape(1).expand(self._count) if tensor.numel() == 1 else tensor

    def decode(self, dtype: torch.dtype) -> Tensor:
        """As it would be stored if it were not packed."""
        decoded = torch.empty(self.shape, dtype=dtype)
        for expert in range(self._count):
            decoded[expert] = self.read(slice(expert, expert + 1)).decode(dtype)[0]
        return decoded if self.is_stacked else decoded[0]

    def with_values(self, values: Tensor) -> dict[str, Tensor]:
        """The same tensors for other `values`, rounded to nearest."""
        weight = self.read().requantize(values.reshape(self.shape))
        written = dict(self.tensors)
        for key, tensor in zip(map(str, self._part_keys), self.scheme.write(weight), strict=False):
            like = written[key]
            if self.is_stacked and like.numel() == 1 < tensor.numel():
                raise NotImplementedError(f"{key} is one scale for all experts, so it cannot be packed again")
            written[key] = tensor.contiguous().view(like.dtype).reshape(like.shape)
        return written


Weights = dict[str, Tensor | PackedMatrix]


def pair_with_scales(tensors: Mapping[str, Tensor], quantization: Quantization) -> Weights:
    """Each packed matrix as one value, under the key that it would have if it were not packed.

    This goes by the tensors, since a config may say nothing, or name one format where there are two.
    """
    paired: Weights = dict(tensors)
    for key in tensors:
        found = _identify(key, tensors)
        if found is None:
            continue
        scheme, keys = found
        matrix = PackedMatrix(scheme, keys, tensors, quantization)
        for part in matrix.tensors:
            del paired[part]
        paired[keys.plain] = matrix
    for key in paired:
        if ".experts." in key and key.endswith("_scale_inv"):
            raise ValueError(f"the checkpoint has {key}, but {key.removesuffix('_scale_inv')} is missing or not packed")
    return paired


def _identify(key: str, tensors: Mapping[str, Tensor]) -> tuple[Scheme, _Keys] | None:
    """The matrix whose codes have this key, if it is one."""
    dtype = tensors[key].dtype
    if key.endswith("_blocks") and dtype == torch.uint8:
        plain = key.removesuffix("_blocks")
        return schemes.MXFP4, _Keys(plain, (key, _required(key, tensors, f"{plain}_scales")))
    if key.endswith(".weight_packed"):
        return _identify_compressed(key, tensors)
    if key.endswith(".qweight"):
        return _identify_gptq_or_awq(key, tensors)
    if _SCALE.search(key) or (dtype != torch.float8_e4m3fn and dtype not in _FP4):
        return None

    stem = key.removesuffix(".weight")
    names = f"{key}_scale_inv", f"{key}_scale", f"{stem}.scale", f"{stem}.qscale_weight"
    if dtype == torch.float8_e4m3fn:
        return schemes.FP8, _Keys(key, (key, _required(key, tensors, *names)))
    scales = _optional(tensors, *names)
    if scales is not None and tensors[scales].dtype in _EXPONENTS:
        return schemes.MXFP4, _Keys(key, (key, scales))
    if scales is not None and tensors[scales].dtype == torch.float8_e4m3fn:
        return schemes.MODELOPT_NVFP4, _Keys(key, (key, scales, _required(key, tensors, f"{scales}_2")))
    return None


def _identify_compressed(key: str, tensors: Mapping[str, Tensor]) -> tuple[Scheme, _Keys]:
    plain = key.removesuffix("_packed")
    scales = _required(key, tensors, f"{plain}_scale")
    if tensors[key].dtype != torch.int32:
        if tensors[scales].dtype in _EXPONENTS:
            return schemes.MXFP4, _Keys(plain, (key, scales))
        return schemes.COMPRESSED_NVFP4, _Keys(plain, (key, scales, _required(key, tensors, f"{plain}_global_scale")))
    shape = _optional(tensors, f"{plain}_shape")
    if shape is not None and tensors[shape].numel():
        _require_four_bits(key, words=tensors[key].shape[-1], values=int(tensors[shape].flatten()[-1]))
    others = _optional(tensors, f"{plain}_zero_point"), _optional(tensors, f"{plain}_g_idx")
    return schemes.COMPRESSED_INT4, _Keys(plain, (key, scales, *others), shape)


def _identify_gptq_or_awq(key: str, tensors: Mapping[str, Tensor]) -> tuple[Scheme, _Keys]:
    """Both name their tensors alike, but AWQ's words run along the output."""
    stem = key.removesuffix(".qweight")
    scales = _required(key, tensors, f"{stem}.scales")
    zero_points = _required(key, tensors, f"{stem}.qzeros")
    outputs = tensors[scales].shape[-1]
    _require_four_bits(key, words=tensors[zero_points].shape[-1], values=outputs)
    scheme = schemes.GPTQ if tensors[key].shape[-1] == outputs else schemes.AWQ
    return scheme, _Keys(f"{stem}.weight", (key, scales, zero_points, _optional(tensors, f"{stem}.g_idx")))


def _require_four_bits(key: str, words: int, values: int) -> None:
    if words * _BITS_IN_A_WORD != 4 * values:
        bits = words * _BITS_IN_A_WORD / max(values, 1)
        raise NotImplementedError(f"{key} is quantized in integers of {bits:.3g} bits; {READABLE}")


def _optional(tensors: Mapping[str, Tensor], *names: str) -> str | None:
    return next((name for name in names if name in tensors), None)


def _required(key: str, tensors: Mapping[str, Tensor], *names: str) -> str:
    found = _optional(tensors, *names)
    if found is None:
        wanted = " or ".join(names[:2])
        raise ValueError(f"the checkpoint has {key} in {tensors[key].dtype}, but not its scales, {wanted}")
    return found
