"""Telling whether a host's activation, which is arbitrary code, is one that the kernels fuse."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ep_moe.activation import FusedActivation, GeGLU, PostClampSwiGLU, ReLU2, SiTU, SwiGLU
from ep_moe.kernels.torch_ops.activation import split_parts
from ep_moe.kernels.types import split_gate_up

_TINY = 1e-4  # A tanh is still straight here.
_SMALL = 0.5  # This is inside any clamp.
_HUGE = 1e6  # This is outside any clamp.
Function = Callable[[Tensor], Tensor]


@torch.no_grad()
def recognize(function: Function, width: int, interleaved: bool, has_gate: bool = True) -> FusedActivation | None:
    """The fused activation that equals `function` on rows of `width`, if there is one. `function` must hold no state.

    A few of its values fix each candidate's constants, and random rows of every magnitude then have to agree.
    """
    rows = torch.randn(16, width, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(0))
    rows *= torch.logspace(-2, 5, len(rows), device="cpu")[:, None]
    got = function(rows.clone()).double()  # A function may work in place.
    for candidate in _gated_candidates(function, width, interleaved) if has_gate else [ReLU2()]:
        want = candidate(*split_parts(rows, candidate, interleaved))
        scale = want.abs().amax(1, keepdim=True)
        if got.shape == want.shape and bool(((got - want).abs() <= 1e-6 * scale).all()):
            return candidate
    return None


def _gated_candidates(function: Function, width: int, interleaved: bool) -> Iterator[FusedActivation]:
    def at(gate_value: float, up_value: float) -> Tensor:
        row = torch.zeros(1, width, dtype=torch.float64, device="cpu")
        gate, up = split_gate_up(row, interleaved)
        gate += gate_value
        up += up_value
        return function(row)[0, 0].double()

    def constant(value: Tensor) -> float:
        return round(float(value), 4)

    slope = (at(_SMALL, _SMALL) - at(_SMALL, 0)) / _SMALL
    alpha = constant((slope / _SMALL).logit() / _SMALL)
    limit = constant((at(_SMALL, _HUGE) - at(_SMALL, -_HUGE)) / (2 * slope))
    up_offset = constant(at(_SMALL, 0) / slope)
    # A ReLU gate equals a SwiGLU whose alpha is infinite, but the gradient of that is NaN.
    if limit > 0 and math.isfinite(alpha) and math.isfinite(up_offset):
        yield SwiGLU(alpha, limit if limit < _HUGE / 2 else None, up_offset)
    if 0 < limit < _HUGE / 2:
        yield PostClampSwiGLU(limit)
    yield GeGLU("tanh")
    yield GeGLU("none")
    gate_limit = at(_HUGE, _TINY) / _TINY
    limits = constant(gate_limit), constant(at(_HUGE, _HUGE) / gate_limit)
    if all(0 < limit < _HUGE / 2 for limit in limits):
        yield SiTU(*limits)
