"""Finding a checkpoint's safetensors files, and reading one rank's share of them."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

# On disk, each expert has tensors of its own, or all are stacked in one.
_ONE_EXPERT = re.compile(r"(.*\.experts\.)(\d+)(\..*)")
_STACKED = re.compile(r"\.(experts|input_linear|output_linear)\.")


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


def read_share(files: list[str], num_experts: int, mine: range) -> dict[str, Tensor]:
    """All dense tensors, and the experts in `mine` renumbered from 0. Other experts' bytes are never touched."""
    tensors = {}
    for path in files:
        try:
            file = safe_open(path, framework="pt")
        except SafetensorError as error:
            raise OSError(f"{path} is not a whole safetensors file: {error}") from error
        with file:
            for key in file.keys():  # noqa: SIM118  (not a dict)
                lazy = file.get_slice(key)
                shape = lazy.get_shape()
                if match := _ONE_EXPERT.fullmatch(key):
                    if int(match[2]) in mine:
                        tensors[f"{match[1]}{int(match[2]) - mine.start}{match[3]}"] = file.get_tensor(key)
                elif _STACKED.search(key) and len(shape) == 3 and shape[0] == num_experts:
                    tensors[key] = lazy[mine.start : mine.stop] if mine else lazy[:1][:0]
                else:
                    tensors[key] = file.get_tensor(key)
    return tensors
