"""SwiGLU and its derivatives, for use inside kernels. `ACTIVATION` is `constants(activation)`."""

import triton
import triton.language as tl

from ep_moe.activation import SwiGLU


def constants(activation: SwiGLU) -> tuple[float, float, float]:
    """Alpha, the limit (0 for none) and the up offset."""
    return float(activation.alpha), float(activation.limit or 0), float(activation.up_offset)


@triton.jit
def clamp(x: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    """Keeps NaN, which `tl.minimum` would replace."""
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))


@triton.jit
def activate_with_slopes(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """The activation, and its derivatives by the gate and by the up part."""
    ALPHA: tl.constexpr = ACTIVATION[0]
    LIMIT: tl.constexpr = ACTIVATION[1]
    g, u = gate, up
    if LIMIT > 0:
        g, u = tl.where(gate > LIMIT, LIMIT, gate), clamp(up, LIMIT)
    if ACTIVATION[2] != 0:
        u += ACTIVATION[2]
    sigmoid = tl.fdiv(1.0, 1 + tl.exp2(g * (-1.4426950408889634 * ALPHA)))
    swish = g * sigmoid
    by_gate, by_up = u * (sigmoid + ALPHA * swish * (1 - sigmoid)), swish
    if LIMIT > 0:
        by_gate, by_up = tl.where(gate > LIMIT, 0.0, by_gate), tl.where(tl.abs(up) > LIMIT, 0.0, by_up)
    return swish * u, by_gate, by_up


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    return activate_with_slopes(gate, up, ACTIVATION)[0]
