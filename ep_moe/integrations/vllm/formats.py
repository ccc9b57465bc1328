"""vLLM's formats of experts as ours.

vLLM loads a checkpoint's tensors into parameters of the same layout. So the schemes that read a checkpoint read those.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from vllm.model_executor.utils import replace_parameter

from ep_moe.formats import MXFP4_BLOCK, WHOLE, Block, Int4Weight, Matrices, PackedWeight, packed
from ep_moe.formats.base import unpack_nibbles
from ep_moe.integrations.quantization import schemes
from ep_moe.integrations.quantization.settings import Quantization

_SCALED = ("weight", "weight_scale")
_PACKED = ("weight_packed", "weight_scale")
_QUANTIZED = ("qweight", "scales")


class Format(NamedTuple):
    """How to serve the layers of one of vLLM's methods.

    Attributes:
        name: The format, as the log names it.
        parameters: A projection's codes, scales and any third tensor. "weight" is `w13_weight` or `w2_weight`.
        read: Makes a packed weight of those parameters as they were loaded. It is None if they are not packed.
        blocks: What may share a scale. The first that fits the scales' shape counts.
        width_multiple: A rank's part of the intermediate size is padded with zeros to a multiple of this.
    """

    name: str
    parameters: tuple[str, ...]
    read: Callable[[schemes.Parts, Quantization], PackedWeight] | None = None
    blocks: tuple[Block, ...] = ()
    width_multiple: int = 1

    def convert(self, layer: Any, projection: str) -> Block | None:
        """Give the loaded parameters our layout. They keep their names, so EPLB and a reload find them."""
        if self.read is None:
            return None
        weight = self.read(schemes.Parts(*self._tensors(layer, projection)), Quantization(self.blocks))
        for name, tensor in zip(self._names(projection), weight.tensors, strict=True):
            replace_parameter(layer, name, tensor.clone())  # It may be a view of the parameter.
        return weight.format.block

    def view(self, layer: Any, projection: str, block: Block | None) -> Matrices:
        """Of the converted parameters."""
        tensors = self._tensors(layer, projection)
        return tensors[0] if block is None else packed(block, *tensors)

    def _tensors(self, layer: Any, projection: str) -> list[Tensor]:
        return [getattr(layer, name).data for name in self._names(projection)]

    def _names(self, projection: str) -> list[str]:
        return [f"{projection}_{name}" for name in self.parameters]


class UnservedFormat(Exception):
    """Its message says why."""


def format_of(method: Any) -> Format:
    """Raises `UnservedFormat` if we cannot read the weights that this method of vLLM's creates."""
    name = type(method).__name__
    if name not in _METHODS:
        raise UnservedFormat(f"ep_moe does not read the weights of {name}")
    return _METHODS[name](method)


def _fp8(method: Any) -> Format:
    width = method.moe.intermediate_size_per_partition
    block = getattr(method, "weight_block_size", None)
    if block is None:  # The gate and the up part each have their own scale.
        return Format("fp8", _SCALED, schemes.FP8.read, ((1, WHOLE), (WHOLE, WHOLE), (width, WHOLE)))
    rows, columns = block
    if width % rows or width % columns:
        raise UnservedFormat(
            f"a rank's intermediate size of {width} cuts through its fp8 blocks; try --enable-expert-parallel"
        )
    scale = getattr(method, "weight_scale_name", "weight_scale")
    return Format("fp8", ("weight", scale), schemes.FP8.read, ((rows, columns),))


def _mxfp4(parameters: tuple[str, ...]) -> Format:
    return Format("MXFP4", parameters, schemes.MXFP4.read, width_multiple=MXFP4_BLOCK)


def _compressed_int4(method: Any) -> Format:
    parameters = _PACKED if method.symmetric else (*_PACKED, "weight_zero_point")
    return _int4(parameters, schemes.COMPRESSED_INT4.read, method.num_bits, method.group_size)


def _gptq(method: Any) -> Format:
    """vLLM takes only symmetric GPTQ with no reordering."""
    config = method.quant_config
    return _int4(_QUANTIZED, schemes.GPTQ.read, config.weight_bits, config.group_size)


def _awq(method: Any) -> Format:
    config = method.quant_config
    return _int4((*_QUANTIZED, "qzeros"), schemes.AWQ.read, config.weight_bits, config.group_size)


def _repacked(method: Any) -> Format:
    """For the sizes that Marlin refuses, vLLM repacks GPTQ and AWQ as it loads them, and may cut the groups smaller."""
    config = method.quant_config
    parameters = (*_QUANTIZED, "qzeros") if config.has_zp else _QUANTIZED
    return _int4(parameters, _read_repacked, config.weight_bits, config.group_size)


def _read_repacked(parts: schemes.Parts, quantization: Quantization) -> PackedWeight:
    """The codes are in our order. Each byte of the zero points has those of two rows."""
    zero_points = None if parts.extra is None else unpack_nibbles(parts.extra.mT).mT.contiguous()
    group_size = 2 * parts.codes.shape[2] // parts.scales.shape[2]
    return Int4Weight(parts.codes, parts.scales, zero_points, group_size=group_size)


def _int4(parameters: tuple[str, ...], read: Any, bits: int, group_size: int) -> Format:
    if bits != 4:
        raise UnservedFormat(f"its weights are integers of {bits} bits, and ep_moe reads only 4")
    return Format("int4", parameters, read, ((1, group_size),))


# The keys are the names of vLLM's classes. A subclass may hold other parameters, so it needs an entry of its own.
_METHODS: dict[str, Callable[[Any], Format]] = {
    "UnquantizedFusedMoEMethod": lambda method: Format("unquantized", ("weight",)),
    "Fp8MoEMethod": _fp8,
    "ModelOptFp8MoEMethod": _fp8,
    "ModelOptMxFp8FusedMoE": _fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Mxfp8MoEMethod": _fp8,
    "GptOssMxfp4MoEMethod": lambda method: _mxfp4(_SCALED),
    "Mxfp4MoEMethod": lambda method: _mxfp4(_SCALED),
    "PackedMxfp4MoEMethod": lambda method: _mxfp4(_PACKED),
    "CompressedTensorsW4A4Mxfp4MoEMethod": lambda method: _mxfp4(_PACKED),
    "CompressedTensorsW4A8Mxfp4MoEMethod": lambda method: _mxfp4(_PACKED),
    "ModelOptNvFp4FusedMoE": lambda method: Format("NVFP4", (*_SCALED, "weight_scale_2"), schemes.MODELOPT_NVFP4.read),
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda method: Format(
        "NVFP4", (*_PACKED, "weight_global_scale"), schemes.COMPRESSED_NVFP4.read
    ),
    "CompressedTensorsWNA16MoEMethod": _compressed_int4,
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
    "MoeWNA16Method": _repacked,
}
