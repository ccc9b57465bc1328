"""Finding a checkpoint's safetensors files, and reading one rank's share of them."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from ep_moe.integrations.transformers.interface import expert_modules

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class Place(NamedTuple):
    """Where a tensor of experts belongs."""

    parameter: str
    part: int  # 1 for an up projection that is stored apart from its gate
    expert: int | None  # among this rank's; None for a stack of them all
    key: str  # as transformers expects it, with the expert so numbered


class Stored(NamedTuple):
    tensor: Tensor
    place: Place | None  # None for a dense tensor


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
    shards = {name: fetch(name) for name in sorted(set(json.loads(Path(path).read_bytes())["weight_map"].values()))}
    if missing := [name for name, found in shards.items() if found is None]:
        raise FileNotFoundError(f"{name_or_path} lacks {', '.join(missing)}, which its {index} lists")
    return [found for found in shards.values() if found]


def read_share(
    files: list[str], outline: Any, shares: dict[str, list[int]], suffixes: Sequence[str] = ()
) -> dict[str, Stored]:
    """By their keys on disk: all dense tensors, and the experts that `shares` lists for each module.

    Other experts' bytes are never touched. `outline` is the whole model on the meta device. A key with one of
    `suffixes` goes where it would without it.
    """
    locate, tensors = _locator(outline), {}
    for path in files:
        try:
            file = safe_open(path, framework="pt")
        except SafetensorError as error:
            raise OSError(f"{path} is not a whole safetensors file: {error}") from error
        with file:
            for key in file.keys():  # noqa: SIM118  (not a dict)
                parameter, part, count, number = locate(functools.reduce(str.removesuffix, suffixes, key))
                if parameter is None and suffixes:
                    continue  # such as a layer for speculative decoding, which is not worth decoding
                if parameter is None or count is None:
                    tensors[key] = Stored(file.get_tensor(key), None)
                    continue
                share = shares[parameter.rpartition(".")[0]]
                if number is None:
                    stacked = file.get_slice(key)
                    if stacked.get_shape()[:1] != [count]:
                        raise ValueError(f"{key} in {path} is {stacked.get_shape()}, not a stack of {count} experts")
                    mine = torch.cat([stacked[e : e + 1] for e in share] or [stacked[:1][:0]])
                    tensors[key] = Stored(mine, Place(parameter, part, None, key))
                elif int(number[0]) in share:
                    local = share.index(int(number[0]))
                    renumbered = f"{key[: number.start()]}{local}{key[number.end() :]}"
                    tensors[key] = Stored(file.get_tensor(key), Place(parameter, part, local, renumbered))
    return tensors


def _locator(outline: Any) -> Callable[[str], tuple[str | None, int, int | None, re.Match[str] | None]]:
    """For a key on disk, by transformers' own renaming rules: the parameter that it feeds, and which part of it; how
    many experts its layer has, if it holds any; and its expert's number, if it holds one."""
    rules, state = get_model_conversion_mapping(outline), outline.state_dict()
    renamings, converters = ([r for r in rules if isinstance(r, kind)] for kind in (WeightRenaming, WeightConverter))
    parts = {pattern: part for converter in converters for part, pattern in enumerate(converter.source_patterns)}
    counts = {
        name: len(parameter)
        for prefix, module in expert_modules(outline).items()
        for name, parameter in module.named_parameters(prefix, recurse=False)
    }

    def locate(key: str) -> tuple[str | None, int, int | None, re.Match[str] | None]:
        target, pattern = rename_source_key(key, renamings, converters, outline.base_model_prefix, state)
        numbers = list(_NUMBER.finditer(key)) if pattern and "*" in pattern else []
        parameter = target if target in state else key if key in state else None
        return parameter, parts.get(pattern, 0), counts.get(parameter), numbers[-1] if numbers else None

    return locate
