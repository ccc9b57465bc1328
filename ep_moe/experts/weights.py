"""One rank's expert weights: as the kernels take them, and as the flat tensors that autograd takes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.experts.adapters import Adapter, Projection
from ep_moe.formats import Matrices, PackedWeight, packed

GateUp = Projection | tuple[Projection, Projection]
Activation = SwiGLU | Callable[[Tensor], Tensor]
PostExpert = Callable[[Tensor, Tensor], Tensor]


class Needs(NamedTuple):
    """Which inputs of a call need a gradient. From `w13` on, they are the first of `ExpertWeights.tensors`."""

    x: bool = False
    weights: bool = False
    w13: bool = False  # or the gate of a pair
    up: bool = False  # of a pair
    w2: bool = False
    b13: bool = False
    b2: bool = False
    lora_a13: bool = False
    lora_b13: bool = False
    lora_a2: bool = False
    lora_b2: bool = False

    @property
    def rows(self) -> bool:
        """Whether the backward reads the experts' input."""
        return self.w13 or self.up or self.lora_a13


TRAINABLE, SCALES = len(Needs._fields) - 2, 3  # how many of `ExpertWeights.tensors` are of each kind


class ExpertWeights(NamedTuple):
    """Borrowed for one call: never cached, since hosts swap storage between calls."""

    w13: tuple[Matrices, ...]  # one [E, 2I, H], or gate and up [E, I, H]
    w2: Matrices  # all tensors, or all packed in one format
    b13: Tensor | None
    b2: Tensor | None
    lora13: Adapter | None = None
    lora2: Adapter | None = None

    @property
    def is_packed(self) -> bool:
        return not isinstance(self.w2, Tensor)

    def tensors(self) -> tuple[Tensor | None, ...]:
        """`w13`, `up`, `w2`, the biases and the adapters; and then the scales of the first three if they are packed."""
        matrices = self.w13[0], self.w13[1] if len(self.w13) == 2 else None, self.w2
        others = self.b13, self.b2, *(self.lora13 or (None, None)), *(self.lora2 or (None, None))
        if not self.is_packed:
            return *matrices, *others, None, None, None  # type: ignore[arg-type]
        values, scales = zip(
            *[w.tensors if isinstance(w, PackedWeight) else (None, None) for w in matrices], strict=True
        )
        return *values, *others, *scales

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor | None]) -> "ExpertWeights":
        matrices = zip(tensors[:3], tensors[TRAINABLE : TRAINABLE + SCALES], strict=True)
        *w13, w2 = [data if scale is None else packed(data, scale) for data, scale in matrices if data is not None]
        lora13, lora2 = [None if a is None or b is None else Adapter(a, b) for a, b in (tensors[5:7], tensors[7:9])]
        return cls(tuple(w13), w2, tensors[3], tensors[4], lora13, lora2)


def gradient_buffer(w: Tensor) -> Tensor:
    """In the weight's own orientation, so that autograd need not copy it."""
    return w.new_empty(*w.mT.shape).mT if w.stride(1) < w.stride(2) else w.new_empty(*w.shape)
