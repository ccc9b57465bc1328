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
        a: `[E, r, in]`, in any floating-point dtype. It is cast to the tokens' dtype.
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
        experts, _, depth = parts[0].shape
        height = sum([part.shape[1] for part in parts])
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
        """One adapter for all the `parts` of a projection, or None if no part has one.

        The factors of a gate and an up projection are joined along the rank, so the joint `b` is block-diagonal.
        """
        if not isinstance(parts[0], LoraWeight) and not isinstance(parts[-1], LoraWeight):
            return None
        a_factors = []
        b_factors = []
        rows_above = 0
        rows_below = sum([_height(part) for part in parts])
        for part in parts:
            rows_below -= _height(part)
            if isinstance(part, LoraWeight):
                a_factors.append(_cast(part.a, dtype))
                scaled = part.b if part.scale == 1 else part.b * part.scale
                b_factors.append(_padded(_cast(scaled, dtype), above=rows_above, below=rows_below))
            rows_above += _height(part)
        a = _joined(a_factors, dim=1)
        b = _joined(b_factors, dim=2)
        padding = -a.shape[1] % RANK_MULTIPLE
        return cls(_padded(a, below=padding).contiguous(), _padded(b, right=padding).contiguous())


def _cast(factor: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast makes PEFT's layout contiguous too, which saves a second copy."""
    return factor if factor.dtype == dtype else factor.to(dtype, memory_format=torch.contiguous_format)


def _height(part: Projection) -> int:
    return part.b.shape[1] if isinstance(part, LoraWeight) else part.shape[1]


def _joined(factors: list[Tensor], dim: int) -> Tensor:
    return factors[0] if len(factors) == 1 else torch.cat(factors, dim)


def _padded(matrices: Tensor, above: int = 0, below: int = 0, right: int = 0) -> Tensor:
    """With rows and columns of zeros. There is no copy if none is added."""
    if not (above or below or right):
        return matrices
    return torch.nn.functional.pad(matrices, (0, right, above, below))
