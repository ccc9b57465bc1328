"""Writing a model in the quantized format that it came in. A weight that has not changed keeps its source's bytes."""

import functools
import logging
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ep_moe.distributed.ranks import Ranks
from ep_moe.integrations.transformers.exporting.origin import Layout
from ep_moe.integrations.transformers.exporting.plain import Source, layer_of, outline_of, plain_sources
from ep_moe.integrations.transformers.quantized.linears import unstacked
from ep_moe.integrations.transformers.quantized.matrices import PackedMatrix, pair_with_scales
from ep_moe.integrations.transformers.quantized.source import PackedSource
from ep_moe.integrations.transformers.records import origin_of
from ep_moe.layer.packed import is_packed
from ep_moe.training.state import plain_name


class Repacker:
    """Turns a model's plain tensors into those of the quantized source."""

    def __init__(self, source: PackedSource) -> None:
        tensors = source.tensors()
        self.quantization = source.quantization
        weights = pair_with_scales(tensors, source.quantization)
        self._matrices = {key: weight for key, weight in weights.items() if isinstance(weight, PackedMatrix)}
        self._plain = {key: weight for key, weight in weights.items() if isinstance(weight, Tensor)}
        self._linears = source.linears
        self._accessories = {key: tensors[key] for key in source.accessories}

    def pack(self, state: dict[str, Tensor], layout: Layout, outline: Any) -> dict[str, Tensor]:
        """Takes the tensors by their names in `outline`."""
        arranged = layout.arrange(outline, {name: state[name] for name in state if name not in self._linears})
        for name in state.keys() & self._linears.keys():
            arranged |= unstacked(state[name], self._linears[name], outline.get_submodule(name.rpartition(".")[0]))
        packed = {}
        for key, tensor in arranged.items():
            matrix = self._matrices.get(key)
            if matrix is None:
                packed[key] = _original_if_unchanged(tensor, self._plain.get(key))
            else:
                changed = _changed_values(key, tensor, matrix)
                packed |= matrix.tensors if changed is None else matrix.with_values(changed)
        return packed

    def first_changed(self, state: dict[str, Tensor]) -> str | None:
        packed = [key for key in state if key in self._matrices]
        return next((key for key in packed if _changed_values(key, state[key], self._matrices[key]) is not None), None)

    def accessories_for(self, keys: Collection[str]) -> dict[str, Tensor]:
        """Those of the layers that have these `keys`, since a model may have been cut short."""
        layers = set(map(layer_of, keys))
        return {key: tensor for key, tensor in self._accessories.items() if layer_of(key) in layers}


def _original_if_unchanged(tensor: Tensor, original: Tensor | None) -> Tensor:
    """Loading may have given it another dtype."""
    if original is not None and torch.equal(original.to(tensor.dtype), tensor.cpu()):
        return original
    return tensor


def _changed_values(key: str, tensor: Tensor, matrix: PackedMatrix) -> Tensor | None:
    """`tensor`, the way round that `matrix` is stored, or None if it still has the values of `matrix`."""
    tensor = tensor.cpu()
    original = matrix.decode(tensor.dtype)
    # A family may store its plain stacks as `[E, in, out]`, which the shape of a square one does not show.
    candidates = [each for each in (tensor, tensor.mT) if each.shape == original.shape]
    if not candidates:
        raise ValueError(f"{key} is now {list(tensor.shape)}, so it does not fit its source's {list(original.shape)}")
    if any(torch.equal(each, original) for each in candidates):
        return None
    if not matrix.is_stacked:
        return candidates[0]
    return min(candidates, key=lambda each: float((each[0].float() - original[0]).abs().sum()))


def choose_repacker(model: Any, repack: bool, ranks: Ranks) -> Repacker | None:
    """A collective. None means plain weights, which the model gets unless that would round none of its changes."""
    source = origin_of(model).packed
    if source is None:
        if repack:
            raise ValueError("repack=True needs a model that from_pretrained has loaded from a quantized checkpoint")
        return None
    still_packed = {plain_name(prefix) for prefix, module in model.named_modules() if is_packed(module)}
    if not (repack or still_packed):
        return None
    repacker = Repacker(source)
    changed = None if repack else _first_changed(model, source.parameters, still_packed, repacker, ranks)
    if changed is None:
        return repacker
    if ranks.is_first:
        message = "The export is not quantized, because %s has changed. To quantize it again, pass repack=True"
        logging.getLogger("ep_moe").warning(message, changed)
    return None


def _first_changed(
    model: Any, parameters: Collection[str], still_packed: Collection[str], repacker: Repacker, ranks: Ranks
) -> str | None:
    """One of the `parameters` that were packed and now differ. Experts that were unpacked count as changed."""
    outline = outline_of(model)
    layout = origin_of(model).layout
    layers: dict[str, dict[str, Source]] = defaultdict(dict)
    for name, source in plain_sources(model, outline).items():
        if name in parameters and name.rpartition(".")[0] not in still_packed:
            if source.layout is not None:
                return name
            layers[layer_of(name)][name] = source

    def compare(state: dict[str, Tensor]) -> str | None:
        return repacker.first_changed(layout.arrange(outline, state))

    for sources in layers.values():
        state = {name: source.read() for name, source in sources.items()}
        changed = ranks.on_first(functools.partial(compare, state))
        if changed is not None:
            return changed
    return None
