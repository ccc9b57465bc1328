"""LoRA's factors: as callers give them, and as the kernels take them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe.formats import Matrices, PackedWeight
from ep_moe.kernels.types import RANK_MULTIPLE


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

    @property
    def parts(self) -> Sequence[Matrices]:
        return self.base if isinstance(self.base, (tuple, list)) else (self.base,)

    def __post_init__(self) -> None:
        parts = self.parts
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
        whole_a, whole_b = (a[0], b[0]) if len(a) == 1 else (torch.cat(a, 1), torch.cat(b, 2))
        return cls(_padded(whole_a, 0, 0, 0, spare).contiguous(), _padded(whole_b, 0, spare).contiguous())


def _height(part: Projection) -> int:
    return (part.b if isinstance(part, LoraWeight) else part).shape[1]


def _padded(tensor: Tensor, *sides: int) -> Tensor:
    return torch.nn.functional.pad(tensor, sides) if any(sides) else tensor
