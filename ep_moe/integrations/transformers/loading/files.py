"""Finding a checkpoint's safetensors files, and reading one rank's share of them."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from ep_moe.formats import PackedWeight
from ep_moe.integrations.transformers.interface import expert_modules
from ep_moe.integrations.transformers.loading.quantized import pair_with_scales

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_PACKED_OPERATIONS = {"MergeModulelist", "Concatenate", "Transpose"}  # `packing` does just these in their place.


class Place(NamedTuple):
    """Where a tensor on disk belongs."""

    parameter: str | None  # None if the model has no use for it
    part: int = 0  # 1 for an up projection that is stored apart from its gate
    expert: int | None = None  # None for a stack of them all, or a dense tensor
    is_converted: bool = False  # False if loading only renames it


class Stored(NamedTuple):
    weight: Tensor | PackedWeight
    place: Place


class Checkpoint(NamedTuple):
    tensors: dict[str, Stored]  # A packed matrix has the key that it would have if it were not packed.
    conversions: list[Any]  # Those of transformers' rules that the keys call for.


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


def read_checkpoint(files: list[str], outline: Any, key_mapping: dict[str, str] | None = None) -> Checkpoint:
    """Maps the files, and reads no weight. `outline` is the whole model, which may be on the meta device."""
    locate = Locator(outline, key_mapping)
    tensors = {key: Stored(weight, locate(key, weight)) for key, weight in pair_with_scales(_mapped(files)).items()}
    return Checkpoint(tensors, [rule for rule in locate.rules if rule.was_used()])


def take_share(checkpoint: Checkpoint, outline: Any, shares: Mapping[str, Sequence[int]]) -> dict[str, Stored]:
    """All dense tensors, and the experts that `shares` lists for each module, with keys that number them anew.

    Every rank checks every expert, so all raise alike, but others' weights are never read.
    """
    share = {}
    found: dict[tuple[str, int], dict[int, torch.Size]] = defaultdict(dict)
    for key, (weight, place) in checkpoint.tensors.items():
        if place.parameter is None or (mine := shares.get(place.parameter.rpartition(".")[0])) is None:
            share[key] = Stored(weight, place)
            continue
        count = len(outline.get_parameter_or_buffer(place.parameter))
        if place.expert is None:
            if weight.shape[:1] != (count,):
                raise ValueError(f"{key} is {list(weight.shape)}, not a stack of {count} experts")
            share[key] = Stored(weight[list(mine)], place)
            continue
        found[place.parameter, place.part][place.expert % count] = weight.shape
        if place.expert % count in mine:
            local = place.expert // count * len(mine) + mine.index(place.expert % count)
            before, _, after = key.rpartition(f".{place.expert}.")
            share[f"{before}.{local}.{after}"] = Stored(weight, place._replace(expert=local))
    for (parameter, _), shapes in found.items():
        if odd := [e for e in range(len(outline.get_parameter(parameter))) if shapes.get(e, ()) != shapes.get(0)]:
            raise ValueError(f"the checkpoint's expert {odd[0]} of {parameter} is missing, or has another shape")
    return share


def _mapped(files: list[str]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in files:
        try:
            with safe_open(path, framework="pt") as file:
                tensors |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118  (not a dict)
        except SafetensorError as error:
            raise OSError(f"{path} is not a whole safetensors file: {error}") from error
    return tensors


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

    def __call__(self, key: str, weight: Tensor | PackedWeight) -> Place:
        state = self._state
        target, pattern = rename_source_key(key, self._renamings, self._converters, self._prefix, state)
        if target not in state:
            target, pattern = key, None
        if target not in state:
            return Place(None)
        converter = self._by_pattern.get(pattern)
        is_expert = target.rpartition(".")[0] in self._expert_modules
        operations = {type(operation).__name__ for operation in converter.operations} if converter else set()
        if isinstance(weight, PackedWeight):
            if is_expert and (others := operations - _PACKED_OPERATIONS):
                raise NotImplementedError(f"{key} is packed, so it cannot go through transformers' {min(others)}")
        elif weight.itemsize == 1 and state[target].is_floating_point() and "Dequantize" not in str(operations):
            raise NotImplementedError(f"{key} is quantized as {weight.dtype}; only block fp8 and MXFP4 are read")
        if not (converter and is_expert):
            return Place(target, is_converted=converter is not None)
        expert = int(_NUMBER.findall(key)[-1]) if "*" in pattern else None
        if expert and (number := expert // len(state[target])):  # Ernie's list runs on into a second module.
            if number >= len(converter.target_patterns):
                raise ValueError(f"the checkpoint has {key}, but its config has {len(state[target])} experts")
            target = target.replace(converter.target_patterns[0], converter.target_patterns[number])
        return Place(target, converter.source_patterns.index(pattern), expert, is_converted=True)
