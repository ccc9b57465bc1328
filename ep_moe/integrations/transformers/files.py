"""Finding a checkpoint's safetensors files, and reading one rank's share of them."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from ep_moe.integrations.transformers.interface import expert_modules

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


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


def read_share(files: list[str], outline: Any, share: Callable[[int], Sequence[int]]) -> dict[str, Tensor]:
    """All dense tensors, and of each layer's E experts those in `share(E)`, renumbered from 0.

    Other experts' bytes are never touched. `outline` is the whole model on the meta device.
    """
    count_experts, tensors = _expert_counter(outline), {}
    for path in files:
        try:
            file = safe_open(path, framework="pt")
        except SafetensorError as error:
            raise OSError(f"{path} is not a whole safetensors file: {error}") from error
        with file:
            for key in file.keys():  # noqa: SIM118  (not a dict)
                count, number = count_experts(key)
                if count is None:
                    tensors[key] = file.get_tensor(key)
                elif number is None:
                    stacked = file.get_slice(key)
                    if stacked.get_shape()[:1] != [count]:
                        raise ValueError(f"{key} in {path} is {stacked.get_shape()}, not a stack of {count} experts")
                    tensors[key] = torch.cat([stacked[e : e + 1] for e in share(count)] or [stacked[:1][:0]])
                elif int(number[0]) in share(count):
                    local = share(count).index(int(number[0]))
                    tensors[f"{key[: number.start()]}{local}{key[number.end() :]}"] = file.get_tensor(key)
    return tensors


def _expert_counter(outline: Any) -> Callable[[str], tuple[int | None, re.Match[str] | None]]:
    """For a key on disk: how many experts its layer has if it holds any, and its expert's number if it holds one.

    transformers' own renaming rules say which parameter the key feeds.
    """
    rules, state = get_model_conversion_mapping(outline), outline.state_dict()
    renamings, converters = ([r for r in rules if isinstance(r, kind)] for kind in (WeightRenaming, WeightConverter))
    counts = {
        name: len(parameter)
        for prefix, module in expert_modules(outline).items()
        for name, parameter in module.named_parameters(prefix, recurse=False)
    }

    def count_experts(key: str) -> tuple[int | None, re.Match[str] | None]:
        target, pattern = rename_source_key(key, renamings, converters, outline.base_model_prefix, state)
        numbers = list(_NUMBER.finditer(key)) if pattern and "*" in pattern else []
        return counts.get(key if key in state and target not in state else target), numbers[-1] if numbers else None

    return count_experts
