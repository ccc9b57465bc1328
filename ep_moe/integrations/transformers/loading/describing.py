"""Describing the checkpoint that a model is loaded from, so that an export can write the same keys."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

from torch import Tensor

from ep_moe.formats import Fp8Weight
from ep_moe.integrations.quantization.settings import Quantization
from ep_moe.integrations.transformers.exporting.origin import Layout, Origin, whereabouts_of
from ep_moe.integrations.transformers.loading.files import Checkpoint, find_files, read_checkpoint
from ep_moe.integrations.transformers.quantized.matrices import PackedMatrix
from ep_moe.integrations.transformers.quantized.source import PackedSource, open_files
from ep_moe.integrations.transformers.records import model_record


def layout_of(checkpoint: Checkpoint) -> Layout:
    keys = defaultdict(list)
    shapes = {}
    for key, (weight, place) in checkpoint.tensors.items():
        if place.parameter and not place.operations:
            keys[place.parameter].append(key)
        # 4-bit codes run along the input, so they do not say how the plain matrix would be stored.
        is_four_bits = isinstance(weight, PackedMatrix) and not isinstance(weight.no_experts, Fp8Weight)
        shapes[key] = () if is_four_bits else tuple(weight.shape)
    return Layout(dict(keys), shapes)


def note_origin(model: Any) -> None:
    """For a whole model that transformers has loaded. Its files only give the layout, since they may have changed."""
    if not model.name_or_path or getattr(model, "_weight_conversions", None) is None:
        return
    name, options = whereabouts_of(model)
    with suppress(OSError, ValueError, NotImplementedError):  # transformers' own rules then give the layout.
        checkpoint = read_checkpoint(find_files(name, None, options | {"local_files_only": True}), model)
        # transformers has dequantized it, by rules that not every release can reverse.
        if _packed_parameters(checkpoint):
            model._weight_conversions = checkpoint.conversions
        is_same_class = type(model).__name__ in (model.config.architectures or ())
        model_record(model).origin = Origin(name, options, layout_of(checkpoint) if is_same_class else Layout())


def unused_tensors(checkpoint: Checkpoint) -> dict[str, Tensor | PackedMatrix]:
    return {key: weight for key, (weight, place) in checkpoint.tensors.items() if place.parameter is None}


def packed_source(checkpoint: Checkpoint, paths: list[str], quantization: Quantization) -> PackedSource | None:
    """It maps the files anew, so the pages that loading has touched are not kept resident."""
    parameters = _packed_parameters(checkpoint)
    if not parameters:
        return None
    return PackedSource(
        paths, quantization, parameters, checkpoint.accessories, checkpoint.linears(), open_files(paths)
    )


def _packed_parameters(checkpoint: Checkpoint) -> frozenset[str]:
    places = [place for weight, place in checkpoint.tensors.values() if isinstance(weight, PackedMatrix)]
    return frozenset(place.parameter for place in places if place.parameter is not None)
