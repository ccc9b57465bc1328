"""One rank's expert weights: as the kernels take them, and as the flat tensors that autograd takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.formats import PackedWeight, packed
from ep_moe.kernels.types import RANK_MULTIPLE

Matrices = Tensor | PackedWeight
Activation = SwiGLU | Callable[[Tensor], Tensor]
PostExpert = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class LoraWeight:
    """Stands for `base + scale * b @ a`, as `w13` or `w2`. That sum is never built.

    Attributes:
        base: `[E, out, in]`, plain or packed. As `w13` it may also be a `(gate, up)` pair, which `b` then spans.
        a: `[E, r, in]`, in any floating-point dtype: it is cast to the tokens'.
        b: `[E, out, r]`, likewise.
        scale: PEFT's `lora_alpha / r`.
    """

    base: Matrices | tuple[Matrices, Matrices]
    a: Tensor
    b: Tensor
    scale: float = 1.0

    def __post_init__(self) -> None:
        parts = self.base if isinstance(self.base, (tuple, list)) else (self.base,)
        if not parts or not all(isinstance(part, (Tensor, PackedWeight)) and len(part.shape) == 3 for part in parts):
            raise TypeError("base must be a tensor or a packed weight, [E, out, in]")
        for name, factor in (("a", self.a), ("b", self.b)):
            if not isinstance(factor, Tensor) or not factor.is_floating_point():
                raise TypeError(f"{name} must be a floating-point tensor, not {getattr(factor, 'dtype', type(factor))}")
            if factor.device != parts[0].device:
                raise ValueError(f"{name} is on {factor.device}, but base is on {parts[0].device}")
        (experts, _, depth), height = parts[0].shape, sum([part.shape[1] for part in parts])
        rank = self.a.shape[1] if self.a.dim() == 3 else 0
        if not rank or self.a.shape != (experts, rank, depth) or self.b.shape != (experts, height, rank):
            raise ValueError(
                f"a and b must be [{experts}, r, {depth}] and [{experts}, {height}, r] with r > 0, "
                f"not {list(self.a.shape)} and {list(self.b.shape)}"
            )
        if not isinstance(self.scale, (int, float)):
            raise TypeError(f"scale must be a number, not {type(self.scale).__name__}")


Projection = Matrices | LoraWeight
GateUp = Projection | tuple[Projection, Projection]


class Adapter(NamedTuple):
    """LoRA as the kernels take it: in the tokens' dtype, with the scale in `b` and the rank padded with zeros."""

    a: Tensor  # [E, r, in]
    b: Tensor  # [E, out, r]

    @classmethod
    def of(cls, parts: Sequence[Projection], dtype: torch.dtype) -> "Adapter | None":
        """One for all the `parts` of a projection. A gate and an up each get their own columns of its `b`."""
        if not isinstance(parts[0], LoraWeight) and not isinstance(parts[-1], LoraWeight):
            return None
        a, b, above, height = [], [], 0, sum([_height(part) for part in parts])
        for part in parts:
            if isinstance(part, LoraWeight):
                below = height - above - _height(part)
                a.append(part.a.to(dtype))
                b.append(_padded((part.b * part.scale).to(dtype), 0, 0, above, below))
            above += _height(part)
        spare = -sum([factor.shape[1] for factor in a]) % RANK_MULTIPLE
        return cls(
            _padded(torch.cat(a, 1), 0, 0, 0, spare).contiguous(), _padded(torch.cat(b, 2), 0, spare).contiguous()
        )

    def transposed(self) -> "Adapter":
        return Adapter(self.b.mT, self.a.mT)


def _height(part: Projection) -> int:
    return (part.b if isinstance(part, LoraWeight) else part).shape[1]


def _padded(tensor: Tensor, *sides: int) -> Tensor:
    return torch.nn.functional.pad(tensor, sides) if any(sides) else tensor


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


TRAINABLE, SCALES = len(Needs._fields) - 2, 3  # how many of `ExpertWeights.tensors` are of each kind


class ExpertWeights(NamedTuple):
    """Borrowed for one call: never repacked or cached, since hosts swap storage between calls."""

    w13: tuple[Matrices, ...]  # one [E, 2I, H], or gate and up [E, I, H]
    w2: Matrices  # all tensors, or all packed in one format
    b13: Tensor | None
    b2: Tensor | None
    lora13: Adapter | None = None
    lora2: Adapter | None = None

    @property
    def is_packed(self) -> bool:
        return not isinstance(self.w2, Tensor)

    @property
    def needs_rows(self) -> bool:
        """Whether the backward may need the experts' input."""
        return isinstance(self.w2, Tensor) or self.lora13 is not None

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
