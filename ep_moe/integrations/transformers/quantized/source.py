"""The files that a quantized model came from, from which an export takes the bytes of untouched weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ep_moe.integrations.quantization.settings import Quantization


def open_files(paths: Sequence[str]) -> list[Any]:
    files = []
    for path in paths:
        try:
            files.append(safe_open(path, framework="pt"))
        except SafetensorError as error:
            raise OSError(f"{path} is not a whole safetensors file: {error}") from error
    return files


def mapped_tensors(files: Sequence[Any]) -> dict[str, Tensor]:
    """They take no memory until they are read."""
    return {key: file.get_tensor(key) for file in files for key in file.keys()}  # noqa: SIM118  (not a dict)


@dataclass
class PackedSource:
    """Its files stay open, so an export still finds them after they have been moved or deleted."""

    paths: Sequence[str]
    quantization: Quantization
    parameters: frozenset[str]  # These are the model's parameters that were packed.
    accessories: frozenset[str]  # These keys serve only quantized GEMMs, as the scales of activations do.
    linears: dict[str, list[list[str]]]  # These are the keys of the stacks that it holds as linear layers.
    files: list[Any] = field(default_factory=list)

    def tensors(self) -> dict[str, Tensor]:
        return mapped_tensors(self.files or open_files(self.paths))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"files": []}  # An open file cannot be pickled.
