"""What a config says of its checkpoint's quantization. Anything that we cannot run is refused before a download."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ep_moe.formats import MXFP4_BLOCK, WHOLE, Block

READABLE = "only fp8, MXFP8, MXFP4, NVFP4 and int4 are read"
_MODELOPT_ALGORITHMS = {
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"),
    *("NVFP4", "W4A16_NVFP4", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"),
}
_COMPRESSED_FORMATS = {
    *("dense", "mixed-precision", "naive-quantized", "float-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
}
_INT4_PACKINGS = {
    "gptq": (None, "gptq", "gptq_v2"),
    "awq": (None, "gemm"),
    "auto-round": ("auto_round:auto_gptq", "auto_round:auto_awq"),
}
Settings = dict[str, Any]


@dataclass(frozen=True)
class Quantization:
    """What the tensors alone do not tell. The defaults serve a config that says nothing."""

    blocks: tuple[Block, ...] = ()  # These are the blocks and the groups that the config names.
    zero_points_are_one_less: bool = True  # GPTQ's first format stores them so.
    may_reorder: bool = True  # If not, GPTQ's `g_idx` says nothing new, and takes no memory.
    # An export writes these back. Each is the `quantization_config` of the whole config, or of its text part.
    settings: Settings = field(default_factory=dict)
    text_settings: Settings = field(default_factory=dict)

    @property
    def narrowest_format(self) -> str | None:
        """As `quantize=` would name it. Where a checkpoint mixes formats, its experts have the fewest bits."""
        settings = self.settings or self.text_settings
        named = " ".join(_format_words(settings)) if settings else ""
        return next((name for name in ("int4", "mxfp4", "nvfp4", "fp8") if name in named), None)


def take_quantization(config: Any, name: str) -> Quantization:
    """Check the config's settings, and remove them, or transformers would bring its own kernels."""
    whole = _take_settings(config)
    text = _take_settings(config.get_text_config())
    for part in (whole, text):
        if part and (reason := _unreadable(part)):
            raise NotImplementedError(f"{name} is quantized with {reason}; {READABLE}")
    settings = whole or text
    return Quantization(
        blocks=tuple(_blocks(settings)),
        zero_points_are_one_less=_packing(settings) != "gptq_v2",
        may_reorder=not settings or any(part.get("desc_act") for part in (settings, *_overrides(settings))),
        settings=whole,
        text_settings=text,
    )


def _take_settings(config: Any) -> Settings:
    settings = vars(config).pop("quantization_config", None) or {}
    return settings if isinstance(settings, dict) else settings.to_dict()


def _word(value: object) -> str:
    """transformers' config classes hold enums where a file has strings."""
    return str(getattr(value, "value", value)).lower()


def _packing(settings: Settings) -> str | None:
    """The order of the bits, under any of its names."""
    keys = "packing_format", "checkpoint_format", "format", "version"
    return next((_word(settings[key]) for key in keys if settings.get(key)), None)


def _method(settings: Settings) -> str:
    return _word(settings.get("quant_method", "modelopt" if "quant_algo" in settings else None))


def _format_words(settings: Settings) -> Iterator[str]:
    """Each contains the name of a format that the checkpoint has."""
    method = _method(settings)
    if method.startswith("modelopt"):
        yield from map(_word, _algorithms(settings))
    elif method == "compressed-tensors":
        for weights in _schemes(settings):
            float4 = "mxfp4" if weights.get("group_size") == MXFP4_BLOCK else "nvfp4"
            yield {"int4": "int4", "float4": float4, "float8": "fp8"}[_element(weights)]
    else:
        yield "int4" if method in _INT4_PACKINGS else method


def _algorithms(settings: Settings) -> set[str]:
    layers = (settings.get("quantized_layers") or {}).values()
    return {part["quant_algo"] for part in (settings, *layers) if part.get("quant_algo")}


def _element(weights: Settings) -> str:
    return f"{_word(weights.get('type', 'int'))}{weights.get('num_bits', 8)}"


def _unreadable(settings: Settings) -> str | None:
    """What we cannot read in them, by its name."""
    method = _method(settings)
    if method in ("fp8", "mxfp8", "mxfp4"):
        return None
    if method.startswith("modelopt"):
        return _unreadable_modelopt(settings)
    if method == "compressed-tensors":
        return _unreadable_compressed(settings)
    if method not in _INT4_PACKINGS:
        return method
    bits = settings.get("bits", settings.get("w_bit", 4))
    if bits != 4:
        return f"{method} in {bits} bits"
    if _packing(settings) not in _INT4_PACKINGS[method]:
        return f"{method} in the format {_packing(settings)}"
    if settings.get("rotation") or settings.get("rotation_config"):
        return f"{method} and rotations"
    return None


def _unreadable_modelopt(settings: Settings) -> str | None:
    others = _algorithms(settings) - {"MIXED_PRECISION", *_MODELOPT_ALGORITHMS}
    return f"ModelOpt's {min(others)}" if others else None


def _unreadable_compressed(settings: Settings) -> str | None:
    for weights in _schemes(settings):
        element = _element(weights)
        if element not in ("int4", "float4", "float8"):
            return f"compressed-tensors in {element}"
        if element != "int4" and not weights.get("symmetric", True):
            return f"compressed-tensors in {element} with zero points"
    sparsity = settings.get("sparsity_config") or {}
    for part in (settings, sparsity, *_groups(settings)):
        if _word(part.get("format") or "dense") not in _COMPRESSED_FORMATS:
            return f"compressed-tensors in the format {_word(part['format'])}"
    transforms = ((settings.get("transform_config") or {}).get("config_groups") or {}).values()
    places = {_word(use.get("location")) for transform in transforms for use in transform.get("apply", ())}
    if places - {"weight_input", "weight_output"}:  # Those two are already in the weights.
        return "compressed-tensors and transforms of the activations"
    return None


def _groups(settings: Settings) -> list[Settings]:
    return [group for group in (settings.get("config_groups") or {}).values() if isinstance(group, dict)]


def _schemes(settings: Settings) -> list[Settings]:
    return [group["weights"] for group in _groups(settings) if group.get("weights")]


def _overrides(settings: Settings) -> list[Settings]:
    """GPTQModel's `dynamic` and AutoRound's `extra_config` give some matrices other settings."""
    return [part for key in ("dynamic", "extra_config") for part in (settings.get(key) or {}).values() if part]


def _blocks(settings: Settings) -> Iterator[Block]:
    for part in (settings, *_schemes(settings), *_overrides(settings)):
        block = part.get("weight_block_size") or part.get("block_structure")
        group_size = part.get("group_size") or part.get("q_group_size")
        if block:
            rows, columns = map(int, block.split("x")) if isinstance(block, str) else block
            yield rows, columns
        elif group_size:
            yield 1, max(group_size, WHOLE)
