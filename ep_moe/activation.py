"""The activations that the kernels fuse between an expert's two projections. Each is a value of their epilogues."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu


class FusedActivation(ABC):
    """Called with the first projection's parts: the gate and the up part, or the only one if it has no gate."""

    kind: ClassVar[str]  # Config files and the custom operator call it so.
    parts: ClassVar[int] = 2  # The first projection has this many times the intermediate size.

    @abstractmethod
    def __call__(self, *parts: Tensor) -> Tensor: ...

    @property
    @abstractmethod
    def numbers(self) -> tuple[float, float, float]:
        """Its settings, as the kernels and the custom operator take them."""

    @classmethod
    @abstractmethod
    def from_numbers(cls, numbers: Sequence[float]) -> Self: ...


@dataclass(frozen=True)
class SwiGLU(FusedActivation):
    """`g * sigmoid(alpha * g) * (u + up_offset)`, after clamping `g` from above and `u` on both sides.

    The defaults give `silu(g) * u`. gpt-oss uses `SwiGLU(1.702, 7.0, 1.0)`.
    """

    kind = "swiglu"
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        if not (abs(self.alpha) < math.inf and abs(self.up_offset) < math.inf):
            raise ValueError(f"alpha and up_offset must be finite, not {self.alpha} and {self.up_offset}")
        if self.limit is not None and not self.limit > 0:
            raise ValueError(f"limit must be positive or None, not {self.limit}")

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:  # type: ignore[override]
        if self.limit is not None:
            gate = gate.clamp(max=self.limit)
            up = up.clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up + self.up_offset)

    @property
    def numbers(self) -> tuple[float, float, float]:
        return float(self.alpha), float(self.limit or 0), float(self.up_offset)

    @classmethod
    def from_numbers(cls, numbers: Sequence[float]) -> Self:
        alpha, limit, up_offset = numbers
        return cls(alpha, limit or None, up_offset)


@dataclass(frozen=True)
class PostClampSwiGLU(FusedActivation):
    """`min(silu(g), limit) * clamp(u, -limit, limit)`, as in Step 3.7 and Ling 3."""

    kind = "post_clamp_swiglu"
    limit: float

    def __post_init__(self) -> None:
        _require_positive(limit=self.limit)

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:  # type: ignore[override]
        return silu(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)

    @property
    def numbers(self) -> tuple[float, float, float]:
        return float(self.limit), 0.0, 0.0

    @classmethod
    def from_numbers(cls, numbers: Sequence[float]) -> Self:
        return cls(numbers[0])


@dataclass(frozen=True)
class GeGLU(FusedActivation):
    """`gelu(g, approximate) * u`. Gemma 4 uses `GeGLU("tanh")`."""

    kind = "geglu"
    approximate: Literal["none", "tanh"] = "none"

    def __post_init__(self) -> None:
        if self.approximate not in ("none", "tanh"):
            raise ValueError(f"approximate must be 'none' or 'tanh', not {self.approximate!r}")

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:  # type: ignore[override]
        return gelu(gate, approximate=self.approximate) * up

    @property
    def numbers(self) -> tuple[float, float, float]:
        return float(self.approximate == "tanh"), 0.0, 0.0

    @classmethod
    def from_numbers(cls, numbers: Sequence[float]) -> Self:
        return cls("tanh" if numbers[0] else "none")


@dataclass(frozen=True)
class SiTU(FusedActivation):
    """`a * tanh(g / a) * sigmoid(g) * b * tanh(u / b)`, for the limits `a` and `b`, as in Kimi K3 and Inkling 2."""

    kind = "situ"
    gate_limit: float = 4.0
    up_limit: float = 25.0

    def __post_init__(self) -> None:
        _require_positive(gate_limit=self.gate_limit, up_limit=self.up_limit)

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:  # type: ignore[override]
        bounded_gate = self.gate_limit * torch.tanh(gate / self.gate_limit)
        bounded_up = self.up_limit * torch.tanh(up / self.up_limit)
        return bounded_gate * torch.sigmoid(gate) * bounded_up

    @property
    def numbers(self) -> tuple[float, float, float]:
        return float(self.gate_limit), float(self.up_limit), 0.0

    @classmethod
    def from_numbers(cls, numbers: Sequence[float]) -> Self:
        return cls(numbers[0], numbers[1])


@dataclass(frozen=True)
class ReLU2(FusedActivation):
    """`relu(x) ** 2`, as in Nemotron. It has no gate, so the first projection is `[E, I, H]`."""

    kind = "relu2"
    parts = 1

    def __call__(self, projected: Tensor) -> Tensor:  # type: ignore[override]
        return projected.relu().square()

    @property
    def numbers(self) -> tuple[float, float, float]:
        return 0.0, 0.0, 0.0

    @classmethod
    def from_numbers(cls, numbers: Sequence[float]) -> Self:
        return cls()


ACTIVATIONS: dict[str, type[FusedActivation]] = {
    activation.kind: activation for activation in (SwiGLU, PostClampSwiGLU, GeGLU, SiTU, ReLU2)
}
# GELU's approximation is `x * sigmoid(GELU_SLOPE * (x + GELU_CUBIC * x**3))`, which equals its form with a tanh.
GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


def _require_positive(**limits: float) -> None:
    for name, limit in limits.items():
        if not 0 < limit < math.inf:
            raise ValueError(f"{name} must be positive and finite, not {limit}")
