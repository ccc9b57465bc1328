"""vLLM's activations as our fused ones."""

from collections.abc import Callable
from typing import Any

from ep_moe.activation import GeGLU, PostClampSwiGLU, ReLU2, SiTU, SwiGLU
from ep_moe.options import ExpertOptions

_STEP_LIMIT = 7.0  # vLLM clamps "swiglustep" here if the model names no limit.


def options_for(moe: Any) -> ExpertOptions | None:
    """For a layer's `FusedMoEConfig`. None if we do not fuse its activation."""
    build = _ACTIVATIONS.get(moe.activation.value)
    return None if build is None else build(moe)


def _configured_swiglu(moe: Any) -> ExpertOptions:
    alpha = 1.0 if moe.swiglu_alpha is None else moe.swiglu_alpha
    return ExpertOptions(SwiGLU(alpha, moe.swiglu_limit, moe.swiglu_beta or 0.0))


def _situ(moe: Any) -> ExpertOptions | None:
    """Ours always bounds the up part, and vLLM's does so only with a positive limit."""
    limits = moe.activation_situ_beta, moe.activation_situ_linear_beta
    return ExpertOptions(SiTU(*limits)) if all(limit and limit > 0 for limit in limits) else None


_ACTIVATIONS: dict[str, Callable[[Any], ExpertOptions | None]] = {
    "silu": lambda moe: ExpertOptions(SwiGLU(limit=moe.swiglu_limit)),
    "swigluoai": lambda moe: ExpertOptions(SwiGLU(1.702, 7.0, 1.0), interleaved=True),
    "swigluoai_uninterleave": _configured_swiglu,
    "swiglustep": lambda moe: ExpertOptions(PostClampSwiGLU(moe.swiglu_limit or _STEP_LIMIT)),
    "gelu": lambda moe: ExpertOptions(GeGLU()),
    "gelu_tanh": lambda moe: ExpertOptions(GeGLU("tanh")),
    "situ": _situ,
    "relu2_no_mul": lambda moe: ExpertOptions(ReLU2()),
}
