"""Finding a checkpoint's safetensors files, and reading one rank's share of them."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from ep_moe.integrations.quantization.settings import READABLE, Quantization
from ep_moe.integrations.transformers.interface import expert_modules
from ep_moe.integrations.transformers.quantized.linears import Linear, require_stackable, stacked
from ep_moe.integrations.transformers.quantized.matrices import PackedMatrix, pair_with_scales
from ep_moe.integrations.transformers.quantized.source import mapped_tensors, open_files

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
PACKED_OPERATIONS = frozenset({"MergeModulelist", "Concatenate", "Transpose"})  # We do just these in their place.
_AS_LINEARS = frozenset({"stacking linear layers"})  # This operation is ours alone.
_FOR_ACTIVATIONS = re.compile(r"[._]((input|output|activation|[qkv]|kv)_(global_scale|scale|zero_point)|qscale_act)$")


class Place(NamedTuple):
    """Where a tensor on disk belongs."""

    parameter: str | None  # None if the model has no use for it
    part: int = 0  # 1 for an up projection that is stored apart from its gate
    expert: int | None = None  # None for a stack of them all, or a dense tensor
    operations: frozenset[str] = frozenset()  # These of transformers convert it. With none, loading only renames it.


class Stored(NamedTuple):
    weight: Tensor | PackedMatrix
    place: Place


class Checkpoint(NamedTuple):
    tensors: dict[str, Stored]  # A packed matrix has the key that it would have if it were not packed.
    conversions: list[Any]  # Those of transformers' rules that the keys call for.
    accessories: frozenset[str]  # These keys serve only quantized GEMMs, and are not among the `tensors`.

    def linears(self) -> dict[str, list[list[str]]]:
        """For each parameter that is stored as `linears.py` describes, each part's keys in the order of the experts."""
        places = {key: place for key, (_, place) in self.tensors.items() if place.operations == _AS_LINEARS}
        parts: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for key in sorted(places, key=places.__getitem__):
            parts[str(places[key].parameter)][places[key].part].append(key)
        return {parameter: list(keys.values()) for parameter, keys in parts.items()}


def find_files(name_or_path: str, variant: str | None, hub_options: dict[str, Any]) -> list[str]:
    """Local paths of the weight files, downloaded if need be."""

    def fetch(filename: str) -> str | None:
        return cached_file(name_or_path, filename, _raise_exceptions_for_missing_entries=False, **hub_options)

    single, index = SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME
    if variant is not None:
        single, index = (f"{name.rpartition('.')[0]}.{variant}.{name.rpartition('.')[2]}" for name in (single, index))
    if path := fetch(single):
        return [path]
    if not (path := fetch(index)):
        raise FileNotFoundError(f"{name_or_path} has neither {single} nor {index}; only safetensors are read")
    shards = {name: fetch(name) for name in _listed_files(path)}
    if missing := [name for name, found in shards.items() if found is None]:
        raise FileNotFoundError(f"{name_or_path} lacks {', '.join(missing)}, which its {index} lists")
    return [found for found in shards.values() if found]


def _listed_files(index: str) -> list[str]:
    """Names are judged as they are written, since the Hub's cache links its files to another folder."""
    try:
        paths = {name: PureWindowsPath(name) for name in json.loads(Path(index).read_bytes())["weight_map"].values()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} has no weight_map from tensors to files: {error!r}") from error
    for name, path in paths.items():  # A Windows path knows both kinds of slash.
        if path.anchor or ".." in path.parts:
            raise ValueError(f"{index} names {name}, which is outside its folder")
    return sorted(paths)


def read_checkpoint(
    files: list[str],
    outline: Any,
    key_mapping: dict[str, str] | None = None,
    quantization: Quantization | None = None,
) -> Checkpoint:
    """Maps the files, and reads no weight. `outline` is the whole model, which may be on the meta device."""
    locate = Locator(outline, key_mapping)
    weights = pair_with_scales(mapped_tensors(open_files(files)), quantization or Quantization())
    tensors = {key: Stored(weight, locate(key, weight)) for key, weight in weights.items()}
    accessories = _find_accessories(tensors)
    tensors = {key: stored for key, stored in tensors.items() if key not in accessories}
    return Checkpoint(tensors, [rule for rule in locate.rules if rule.was_used()], accessories)


def _find_accessories(tensors: dict[str, Stored]) -> frozenset[str]:
    """Any other tensor beside a packed matrix, such as a scale that smooths its input, would change its product."""
    packed = {key: place for key, (weight, place) in tensors.items() if isinstance(weight, PackedMatrix)}
    accessories = set()
    for key, (weight, place) in tensors.items():
        if not packed or place.parameter is not None or isinstance(weight, PackedMatrix):
            continue
        matrix = f"{key.rpartition('.')[0]}.weight"
        if _FOR_ACTIVATIONS.search(key):
            accessories.add(key)
        elif matrix in packed and packed[matrix].parameter is not None:
            # GPTQ writes a bias of zeros for a layer that has none, and compressed-tensors may write such zero points.
            if not key.endswith((".bias", "_zero_point")) or weight.float().any():
                raise NotImplementedError(f"{matrix} is quantized with {key}, which ep_moe does not apply")
            accessories.add(key)
    return frozenset(accessories)


def check_experts(checkpoint: Checkpoint, outline: Any) -> None:
    """Every rank checks every expert, so all raise alike, but no weight is read."""
    modules = expert_modules(outline)
    found: dict[tuple[str, int], dict[int, object]] = defaultdict(dict)
    for key, (weight, place) in checkpoint.tensors.items():
        if place.parameter is None or place.parameter.rpartition(".")[0] not in modules:
            continue
        count = len(outline.get_parameter_or_buffer(place.parameter))
        if place.expert is not None:
            found[place.parameter, place.part][place.expert % count] = _form(weight)
        elif weight.shape[:1] != (count,):
            raise ValueError(f"{key} is {list(weight.shape)}, not a stack of {count} experts")
    for (parameter, _), forms in found.items():
        if odd := [e for e in range(len(outline.get_parameter(parameter))) if forms.get(e, ()) != forms.get(0)]:
            raise ValueError(
                f"the checkpoint's expert {odd[0]} of {parameter} is missing, or has another shape or format"
            )


def _form(weight: Tensor | PackedMatrix) -> object:
    if isinstance(weight, Tensor):
        return weight.shape
    return weight.shape, weight.no_experts.format, [tensor.dtype for tensor in weight.no_experts.tensors]


def take_state(
    checkpoint: Checkpoint,
    outline: Any,
    shares: Mapping[str, Sequence[int]],
    packed: Collection[str],
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    """What transformers loads: all dense tensors, and the experts that `shares` lists for each module, numbered anew.

    The parameters in `packed` are left out, and any other packed matrix is decoded to `dtype`.
    """
    state = {}
    linears = checkpoint.linears()
    for parameter, parts in linears.items():
        prefix = parameter.rpartition(".")[0]
        if parameter not in packed and shares[prefix]:
            matrices: Any = [[checkpoint.tensors[keys[expert]].weight for expert in shares[prefix]] for keys in parts]
            state[parameter] = stacked(matrices, outline.get_submodule(prefix))
    for key, (weight, place) in checkpoint.tensors.items():
        if place.parameter in linears:
            continue
        if place.parameter in packed or (place.parameter is None and isinstance(weight, PackedMatrix)):
            continue
        tensor = weight.decode(dtype) if isinstance(weight, PackedMatrix) else weight
        mine = shares.get((place.parameter or "").rpartition(".")[0])
        if mine is None:
            state[key] = tensor
        elif place.expert is None:
            state[key] = tensor[list(mine)]
        else:
            module, expert = divmod(place.expert, len(outline.get_parameter_or_buffer(place.parameter)))
            if expert in mine:
                before, _, after = key.rpartition(f".{place.expert}.")
                state[f"{before}.{module * len(mine) + mine.index(expert)}.{after}"] = tensor
    return state


class Locator:
    """Finds where a key belongs, by transformers' own rules for renaming and converting."""

    def __init__(self, outline: Any, key_mapping: dict[str, str] | None = None) -> None:
        self.rules = get_model_conversion_mapping(outline, key_mapping)
        self._renamings = [rule for rule in self.rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in self.rules if isinstance(rule, WeightConverter)]
        self._by_pattern = {pattern: rule for rule in self._converters for pattern in rule.source_patterns}
        self._prefix = outline.base_model_prefix
        self._state = outline.state_dict(keep_vars=True)
        self._expert_modules = expert_modules(outline)

    def __call__(self, key: str, weight: Tensor | PackedMatrix) -> Place:
        state = self._state
        target, pattern = rename_source_key(key, self._renamings, self._converters, self._prefix, state)
        if target not in state:
            target, pattern = key, None
        if target not in state:
            return self._place_linear(key, weight)
        converter = self._by_pattern.get(pattern)
        is_expert = target.rpartition(".")[0] in self._expert_modules
        operations = frozenset(type(operation).__name__ for operation in getattr(converter, "operations", ()))
        if isinstance(weight, PackedMatrix):
            if is_expert and (others := operations - PACKED_OPERATIONS):
                raise NotImplementedError(f"{key} is packed, so it cannot go through transformers' {min(others)}")
        elif weight.itemsize == 1 and state[target].is_floating_point() and "Dequantize" not in str(operations):
            raise NotImplementedError(f"{key} is quantized as {weight.dtype}; {READABLE}")
        if not (converter and is_expert):
            return Place(target, operations=operations)
        expert = int(_NUMBER.findall(key)[-1]) if "*" in pattern else None
        if expert and (number := expert // len(state[target])):  # Ernie's list runs on into a second module.
            if number >= len(converter.target_patterns):
                raise ValueError(f"the checkpoint has {key}, but its config has {len(state[target])} experts")
            target = target.replace(converter.target_patterns[0], converter.target_patterns[number])
        return Place(target, converter.source_patterns.index(pattern), expert, operations)

    def _place_linear(self, key: str, weight: Tensor | PackedMatrix) -> Place:
        linear = Linear.of_key(key)
        if linear is None:
            return Place(None)
        for stack_key in linear.stack_keys():
            target = self(stack_key, weight).parameter
            module = self._expert_modules.get((target or "").rpartition(".")[0])
            if target is None or module is None:
                continue
            require_stackable(key, module)
            if linear.expert >= len(self._state[target]):
                raise ValueError(f"the checkpoint has {key}, but its config has {len(self._state[target])} experts")
            return Place(target, linear.part_of(stack_key), linear.expert, _AS_LINEARS)
        return Place(None)
