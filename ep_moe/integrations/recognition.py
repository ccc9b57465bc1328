"""Telling whether a host's activation, which is arbitrary code, is a `SwiGLU` that the kernels can fuse."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.kernels.types import split_gate_up

_SMALL = 0.5  # This is inside any clamp.
_HUGE = 1e6  # This is outside any clamp.


@torch.no_grad()
def recognize(function: Callable[[Tensor], Tensor], width: int, interleaved: bool) -> SwiGLU | None:
    """The `SwiGLU` that equals `function` on rows of `width`, if there is one. `function` must hold no state.

    Four values fix the three constants, and random rows of every magnitude then have to agree.
    """
    points = torch.zeros(4, width, dtype=torch.float64, device="cpu")
    gate, up = split_gate_up(points, interleaved)
    gate += _SMALL
    up[1] = _SMALL
    up[2] = _HUGE
    up[3] = -_HUGE
    at_zero, at_small, at_top, at_bottom = function(points)[:, 0].double()
    slope = (at_small - at_zero) / _SMALL
    alpha = round(float((slope / _SMALL).logit() / _SMALL), 4)
    limit = round(float((at_top - at_bottom) / (2 * slope)), 4)
    up_offset = round(float(at_zero / slope), 4)
    # A ReLU gate equals a SwiGLU whose alpha is infinite, but the gradient of that is NaN.
    if not (limit > 0 and math.isfinite(alpha) and math.isfinite(up_offset)):
        return None
    candidate = SwiGLU(alpha, limit if limit < _HUGE / 2 else None, up_offset)

    rows = torch.randn(16, width, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(0))
    rows *= torch.logspace(-2, 5, len(rows), device="cpu")[:, None]
    got = function(rows).double()
    want = candidate(*split_gate_up(rows, interleaved))
    scale = want.abs().amax(1, keepdim=True)
    return candidate if got.shape == want.shape and bool(((got - want).abs() <= 1e-6 * scale).all()) else None
