"""The gated activation between an expert's two projections."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class SwiGLU:
    """`g * sigmoid(alpha * g) * (u + up_offset)`, after clamping `g` from above and `u` on both sides.

    The defaults give `silu(g) * u`. gpt-oss uses `SwiGLU(1.702, 7.0, 1.0)`.
    """

    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        if not (abs(self.alpha) < math.inf and abs(self.up_offset) < math.inf):
            raise ValueError(f"alpha and up_offset must be finite, not {self.alpha} and {self.up_offset}")
        if self.limit is not None and not self.limit > 0:
            raise ValueError(f"limit must be positive or None, not {self.limit}")

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up + self.up_offset)
