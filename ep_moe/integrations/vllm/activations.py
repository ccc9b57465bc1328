"""vLLM's activations as our fused ones."""

from collections.abc import Callable
from typing import Any

from ep_moe.activation import SwiGLU
from ep_moe.options import ExpertOptions


def _configured_swiglu(moe: Any) -> ExpertOptions:
    alpha = 1.0 if moe.swiglu_alpha is None else moe.swiglu_alpha
    return ExpertOptions(SwiGLU(alpha, moe.swiglu_limit, moe.swiglu_beta or 0.0))


# For each of vLLM's names, a function of the layer's `FusedMoEConfig`.
ACTIVATIONS: dict[str, Callable[[Any], ExpertOptions]] = {
    "silu": lambda moe: ExpertOptions(SwiGLU(limit=moe.swiglu_limit)),
    "swigluoai": lambda moe: ExpertOptions(SwiGLU(1.702, 7.0, 1.0), interleaved=True),
    "swigluoai_uninterleave": _configured_swiglu,
}
