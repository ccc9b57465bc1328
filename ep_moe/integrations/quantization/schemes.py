"""Each library's way to store a packed matrix: reading its tensors as a weight, and writing a weight as them.

A scheme's tensors have the experts as their first dimension here, even those of a single matrix.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe.formats import (
    BLOCK_FP8,
    MXFP4_BLOCK,
    WHOLE,
    Block,
    Fp8Weight,
    Int4Weight,
    Mxfp4Weight,
    Nvfp4Weight,
    PackedWeight,
)
from ep_moe.formats.base import pack_nibbles, scales_shape, unpack_nibbles
from ep_moe.formats.int4 import MIDDLE
from ep_moe.integrations.quantization.settings import Quantization

_IN_A_WORD = 8  # An int32 holds this many 4-bit codes.
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # These are the outputs in a word, from its low bits up.
_ONE_IN_EACH_CODE = 0x11111111


class Parts(NamedTuple):
    codes: Tensor
    scales: Tensor
    extra: Tensor | None = None  # This is the global scale, or the zero points.
    group_index: Tensor | None = None


class Scheme(NamedTuple):
    """`write` gives the codes and the scales alone, since `requantize` changes nothing else."""

    name: str
    read: Callable[[Parts, Quantization], PackedWeight]
    write: Callable[[PackedWeight], Sequence[Tensor]]


def _as_they_are(weight: PackedWeight) -> Sequence[Tensor]:
    return weight.tensors[:2]


def _bytes(tensor: Tensor) -> Tensor:
    """An empty tensor counts as contiguous whatever its strides, and only a flat one can then be viewed."""
    return tensor.reshape(-1).view(torch.uint8).view(*tensor.shape[:-1], tensor.shape[-1] * tensor.itemsize)


def _matching_block(candidates: Sequence[Block], shape: Sequence[int], scales: Tensor) -> Block:
    """A scale of the wrong shape would fit some block, so only those that the config names, or usual ones, count."""
    for block in candidates:
        if scales_shape(block, shape) == scales.shape:
            return block
    raise ValueError(f"the scales fit none of the blocks {[list(block) for block in dict.fromkeys(candidates)]}")


def _read_fp8(parts: Parts, quantization: Quantization) -> PackedWeight:
    scales = _bytes(parts.scales) if parts.scales.dtype == torch.float8_e8m0fnu else parts.scales
    if scales.dim() == 5:  # ModelOpt keeps a dimension of 1 for each side of a block.
        scales = scales.squeeze((2, 4))
    while scales.dim() < 3:
        scales = scales[..., None]
    usual = [BLOCK_FP8.block, (WHOLE, WHOLE), (1, WHOLE)]
    if scales.dtype == torch.uint8:
        usual.append((1, MXFP4_BLOCK))
    block = _matching_block([*quantization.blocks, *usual], parts.codes.shape, scales)
    return Fp8Weight(parts.codes, scales.contiguous(), block)


def _read_mxfp4(parts: Parts, quantization: Quantization) -> PackedWeight:
    codes = _bytes(parts.codes)
    blocks = codes if codes.dim() == 4 else codes.unflatten(2, (-1, MXFP4_BLOCK // 2))
    return Mxfp4Weight(blocks, _bytes(parts.scales) if parts.scales.itemsize == 1 else parts.scales)


def _read_modelopt_nvfp4(parts: Parts, quantization: Quantization) -> PackedWeight:
    return Nvfp4Weight(_bytes(parts.codes), parts.scales, _global_scale(parts))


def _read_compressed_nvfp4(parts: Parts, quantization: Quantization) -> PackedWeight:
    """compressed-tensors divides by its global scale."""
    return Nvfp4Weight(parts.codes, parts.scales, 1 / _global_scale(parts))


def _global_scale(parts: Parts) -> Tensor:
    assert parts.extra is not None
    return parts.extra[..., None].flatten(1).float().contiguous()


def _read_compressed_int4(parts: Parts, quantization: Quantization) -> PackedWeight:
    """Words run along the input, and those of the zero points along the output. Both have 8 added, as ours do."""
    zero_points = parts.extra
    if zero_points is not None and zero_points.dtype == torch.int32:
        zero_points = unpack_nibbles(_bytes(zero_points.mT)).mT[:, : parts.codes.shape[1]]
    elif zero_points is not None:  # Its first releases did not pack them.
        zero_points = (zero_points + MIDDLE).to(torch.uint8)
    elif parts.group_index is not None:
        zero_points = torch.full(parts.scales.shape, MIDDLE, dtype=torch.uint8)
    return _int4(Parts(_bytes(parts.codes), parts.scales, zero_points, parts.group_index), quantization)


def _read_gptq(parts: Parts, quantization: Quantization) -> PackedWeight:
    """`qweight` is `[in / 8, out]`, `scales` `[groups, out]`, and `qzeros` `[groups, out / 8]`."""
    zero_points = None
    if parts.extra is not None:
        words = parts.extra + _ONE_IN_EACH_CODE if quantization.zero_points_are_one_less else parts.extra
        zero_points = unpack_nibbles(_bytes(words)).mT
    index = parts.group_index if quantization.may_reorder else None
    weight = _int4(Parts(_bytes(parts.codes.mT), parts.scales.mT, zero_points, index), quantization)
    if index is None and parts.group_index is not None and (parts.group_index.diff() < 0).any():
        raise ValueError("g_idx reorders the columns, but the config has no desc_act")
    return weight


def _write_gptq(weight: PackedWeight) -> Sequence[Tensor]:
    codes, scales, *_ = weight.tensors
    return codes.view(torch.int32).mT, scales.mT


def _read_awq(parts: Parts, quantization: Quantization) -> PackedWeight:
    """`qweight` is `[in, out / 8]`, `scales` `[groups, out]`, and `qzeros` `[groups, out / 8]`."""
    assert parts.extra is not None
    codes = pack_nibbles(_from_awq_words(parts.codes).mT)
    return _int4(Parts(codes, parts.scales.mT, _from_awq_words(parts.extra).mT), quantization)


def _from_awq_words(words: Tensor) -> Tensor:
    places = [_AWQ_ORDER.index(output) for output in range(_IN_A_WORD)]
    return unpack_nibbles(_bytes(words)).unflatten(2, (-1, _IN_A_WORD))[..., places].flatten(2)


def _write_awq(weight: PackedWeight) -> Sequence[Tensor]:
    codes, scales, *_ = weight.tensors
    by_input = unpack_nibbles(codes).mT.unflatten(2, (-1, _IN_A_WORD))[..., _AWQ_ORDER].flatten(2)
    return pack_nibbles(by_input).view(torch.int32), scales.mT


def _int4(parts: Parts, quantization: Quantization) -> PackedWeight:
    """The `parts` are in our order already."""
    experts, rows, pairs = parts.codes.shape
    groups = parts.scales.shape[-1]
    named = [block for block in quantization.blocks if block[0] == 1]
    candidates = [*named, (1, WHOLE)] if named else [(1, -(-2 * pairs // groups))]
    _, group_size = _matching_block(candidates, (experts, rows, 2 * pairs), parts.scales)
    index = parts.group_index
    if index is not None and ((index < 0) | (index >= groups)).any():
        raise ValueError(f"its index of groups has a value outside 0 to {groups - 1}")
    others = [tensor.contiguous() for tensor in (parts.scales, parts.extra) if tensor is not None]
    if index is not None:
        others.append(index.int())
    return Int4Weight(parts.codes, *others, group_size=group_size)


FP8 = Scheme("fp8", _read_fp8, _as_they_are)
MXFP4 = Scheme("MXFP4", _read_mxfp4, _as_they_are)
MODELOPT_NVFP4 = Scheme("ModelOpt's NVFP4", _read_modelopt_nvfp4, _as_they_are)
COMPRESSED_NVFP4 = Scheme("compressed-tensors' NVFP4", _read_compressed_nvfp4, _as_they_are)
COMPRESSED_INT4 = Scheme("compressed-tensors' int4", _read_compressed_int4, _as_they_are)
GPTQ = Scheme("GPTQ's int4", _read_gptq, _write_gptq)
AWQ = Scheme("AWQ's int4", _read_awq, _write_awq)
