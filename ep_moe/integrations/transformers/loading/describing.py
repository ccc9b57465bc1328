"""Describing the checkpoint that a model is loaded from, so that an export can write the same keys."""

import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

from torch import Tensor

from ep_moe.formats import Mxfp4Weight, PackedWeight
from ep_moe.integrations.transformers.exporting.origin import Layout, Origin, whereabouts_of
from ep_moe.integrations.transformers.loading.files import Checkpoint, find_files, read_checkpoint
from ep_moe.integrations.transformers.records import model_record

_RUNTIME_SCALE = re.compile(r"\.(input|activation|[qkv])_scale$")


def layout_of(checkpoint: Checkpoint) -> Layout:
    keys = defaultdict(list)
    shapes = {}
    for key, (weight, place) in checkpoint.tensors.items():
        if place.parameter and not place.is_converted:
            keys[place.parameter].append(key)
        # MXFP4's blocks run along the input, so they do not say how the plain matrix would be stored.
        shapes[key] = () if isinstance(weight, Mxfp4Weight) else tuple(weight.shape)
    return Layout(dict(keys), shapes)


def note_origin(model: Any) -> None:
    """For a whole model that transformers has loaded. Its files only give the layout, since they may have changed."""
    if not model.name_or_path or getattr(model, "_weight_conversions", None) is None:
        return
    name, options = whereabouts_of(model)
    with suppress(OSError, ValueError, NotImplementedError):  # transformers' own rules then give the layout.
        checkpoint = read_checkpoint(find_files(name, None, options | {"local_files_only": True}), model)
        if _is_quantized(checkpoint):  # transformers has dequantized it, by rules that not every release can reverse.
            model._weight_conversions = checkpoint.conversions
        is_same_class = type(model).__name__ in (model.config.architectures or ())
        model_record(model).origin = Origin(name, options, layout_of(checkpoint) if is_same_class else Layout())


def unused_tensors(checkpoint: Checkpoint) -> dict[str, Tensor | PackedWeight]:
    """Without the scales for a quantized model's activations, which mean nothing in an export."""
    is_quantized = _is_quantized(checkpoint)
    return {
        key: weight
        for key, (weight, place) in checkpoint.tensors.items()
        if place.parameter is None and not (is_quantized and _RUNTIME_SCALE.search(key))
    }


def _is_quantized(checkpoint: Checkpoint) -> bool:
    return any(isinstance(weight, PackedWeight) for weight, _ in checkpoint.tensors.values())
