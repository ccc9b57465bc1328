"""TMA descriptors in a form that is cheap to launch with: a tensor, and a geometry that is made once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

# A model needs some fifteen tensor maps for each layer and micro-batch in flight, and each takes under 1 KiB.
_MOST_TENSOR_MAPS = 4096
_tensor_maps: dict[tuple[object, ...], Sequence[object]] = {}

# This turns one descriptor of one compiled kernel into the C launcher's arguments: a tensor map, sizes and strides.
Expander = Callable[[Any], Sequence[object]]


class Geometry:
    """The arguments of a descriptor of this `kind`, less its tensor. It hashes by identity, so callers cache it.

    Attributes:
        traits: All of it that a kernel is compiled for.
    """

    def __init__(
        self, kind: type, shape: Sequence[int], strides: Sequence[int], block_shape: Sequence[int], *rest: object
    ) -> None:
        self.kind = kind
        self.arguments = shape, strides, list(block_shape), *rest
        self.traits = repr((kind, list(block_shape), *rest))


class Described(NamedTuple):
    """What `launch` takes in place of a descriptor."""

    base: Tensor
    geometry: Geometry

    def descriptor(self) -> Any:
        return self.geometry.kind(self.base, *self.geometry.arguments)


def with_descriptors(args: Sequence[object]) -> list[object]:
    """The arguments as Triton itself takes them."""
    return [arg.descriptor() if isinstance(arg, Described) else arg for arg in args]


def expand_descriptors(values: list[Any], expanders: tuple[tuple[int, Expander], ...]) -> None:
    """Replace each `Described` in `values` by the arguments that the C launcher takes for it.

    A tensor map depends only on the values in its key, and torch's allocator repeats addresses from step to step, so
    the maps are remembered. They hold no tensor. A launch copies its maps, so a CUDA graph does not need them later.
    """
    for position, expander in expanders:
        described = values[position]
        key = expander, described.base.data_ptr(), described.geometry
        expanded = _tensor_maps.get(key)
        if expanded is None:
            if len(_tensor_maps) >= _MOST_TENSOR_MAPS:
                _tensor_maps.clear()
            expanded = expander(described.descriptor())
            _tensor_maps[key] = expanded
        values[position : position + 1] = expanded
