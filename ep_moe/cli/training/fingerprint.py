"""Identifying a model by its weights, whatever its path, its split into files and the number of ranks."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ep_moe.distributed.ranks import Ranks

_BYTES_IN_ALL = 2**28
_LEAST_BYTES = 2**12  # This holds for each tensor.
_MOST_STRETCHES = 8  # This holds for each tensor.


def of_model(name: str, ranks: Ranks) -> str:
    """A collective. The ranks share the reading."""
    from ep_moe.integrations.transformers.loading.files import find_files

    def sum_of_share() -> int:
        return _sum_of_hashes(find_files(name, None, {}), ranks.share)

    return _as_text(sum(ranks.on_each(sum_of_share)))


def of_folder(folder: Path) -> str:
    return _as_text(_sum_of_hashes(sorted(folder.glob("*.safetensors")), list))


def _as_text(total: int) -> str:
    return f"{total % 2**64:016x}"


def _sum_of_hashes(paths: Sequence[str | Path], share: Callable[[list[Any]], list[Any]]) -> int:
    """Training changes a tensor throughout, so a sample of each tells two models apart. A small model is read whole."""
    count = 0
    for path in paths:
        with _opened(path) as file:
            count += len(file.keys())
    budget = max(_BYTES_IN_ALL // max(count, 1), _LEAST_BYTES)
    total = 0
    for path in paths:
        with _opened(path) as file:
            total += sum(_hash(key, file.get_tensor(key), budget) for key in share(sorted(file.keys())))
    return total


def _hash(key: str, tensor: Tensor, budget: int) -> int:
    """The tensor is mapped from its file, so only the sampled pages are read."""
    digest = hashlib.sha256(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
    data = tensor.reshape(-1).view(torch.uint8).numpy()
    stretches = min(budget // _LEAST_BYTES, _MOST_STRETCHES)
    for number in range(stretches):
        part = data[number * len(data) // stretches : (number + 1) * len(data) // stretches]
        digest.update(part[: budget // stretches].tobytes())
    return int.from_bytes(digest.digest()[:8])


@contextmanager
def _opened(path: str | Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise OSError(f"{path} is not a whole safetensors file: {error}") from error
