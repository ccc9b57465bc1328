"""What an export needs to know of the checkpoint that a model was loaded from."""

import os
from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ep_moe.integrations.transformers.quantized.matrices import PackedMatrix
from ep_moe.integrations.transformers.quantized.source import PackedSource

_PLACE_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder")  # A token must never reach a pickle.


@dataclass(frozen=True)
class Layout:
    """A checkpoint's keys and shapes. transformers' rules for loading lose some of that when they run in reverse."""

    keys: dict[str, list[str]] = field(default_factory=dict)  # Of each of the model's tensors that is stored as it is.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # Of every key, as it would be without packing.

    def arrange(self, outline: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Some of a model's tensors as its checkpoint has them. `outline` is the whole model on the meta device."""
        arranged = {key: tensor for name, tensor in state.items() for key in self.keys.get(name, ())}
        others = {name: tensor for name, tensor in state.items() if name not in self.keys}
        for key, tensor in revert_weight_conversion(outline, others).items():
            arranged[self._stored_key(key, f"{outline.base_model_prefix}.")] = tensor
        return {key: self._oriented(key, tensor) for key, tensor in arranged.items()}

    def _stored_key(self, key: str, prefix: str) -> str:
        """Loading adds or removes the base model's prefix, by no rule that could be reversed."""
        return next((each for each in (key, prefix + key, key.removeprefix(prefix)) if each in self.shapes), key)

    def _oriented(self, key: str, tensor: Tensor) -> Tensor:
        """A rule that transposes stacked experts only if their shape calls for it does nothing in reverse."""
        if tensor.dim() == 3 and tensor.shape != tensor.mT.shape == self.shapes.get(key):
            return tensor.mT
        return tensor


@dataclass(frozen=True)
class Origin:
    name: str = ""  # An absolute path, or a name on the Hub.
    hub_options: dict[str, Any] = field(default_factory=dict)
    layout: Layout = Layout()
    # What the model's class has no use for, such as a multi-token prediction layer. It stays mapped from its files,
    # and so takes no memory, until an export writes it back.
    unused: dict[str, Tensor | PackedMatrix] = field(default_factory=dict)
    # If the class loads one part of a multimodal checkpoint, this is the config of all parts.
    outer_config: Any = None
    generation_settings: dict[str, Any] | None = None
    packed: PackedSource | None = None  # It is set if the checkpoint is quantized.

    def __deepcopy__(self, memo: object) -> Self:
        return self


def whereabouts(name: str, commit: str | None, hub_options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A name and options that still lead to the same files after the working folder or the Hub's branch has changed."""
    options = {option: hub_options[option] for option in _PLACE_OPTIONS if option in hub_options}
    if os.path.isdir(name):
        return os.path.abspath(name), options
    if commit:
        options["revision"] = commit
    return name, options


def whereabouts_of(model: Any) -> tuple[str, dict[str, Any]]:
    """For a model that transformers has loaded. Only its earlier releases note the commit."""
    return whereabouts(model.name_or_path, getattr(model.config, "_commit_hash", None), {})
