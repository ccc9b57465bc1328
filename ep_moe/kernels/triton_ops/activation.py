"""SwiGLU and its derivatives, for use inside kernels. `ACTIVATION` is `constants(activation)`."""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from ep_moe.activation import SwiGLU
from ep_moe.kernels.triton_ops.runtime import COMPILED


def constants(activation: SwiGLU, rough: bool = False) -> tuple[float, float, float, bool]:
    """Alpha, the limit (0 for none), the up offset, and whether a sigmoid good to 11 bits will do."""
    return float(activation.alpha), float(activation.limit or 0), float(activation.up_offset), rough


@triton.jit
def clamp(x: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    return tl.clamp(x, -limit, limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    if COMPILED and is_cuda():  # as exact as a division for x >= 1, in a fifth of the instructions
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = 1 / x
    return result


@triton.jit
def activate_with_slopes(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """The activation, and its derivatives by the gate and by the up part."""
    ALPHA: tl.constexpr = ACTIVATION[0]
    LIMIT: tl.constexpr = ACTIVATION[1]
    g, u = gate, up
    if LIMIT > 0:
        g, u = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL), clamp(up, LIMIT)
    if ACTIVATION[2] != 0:
        u += ACTIVATION[2]
    if ACTIVATION[3]:  # one special-function instruction, not two
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [g * (ALPHA / 2)], tl.float32, True, 1)
        sigmoid = 0.5 * tanh + 0.5
    else:
        sigmoid = _reciprocal(1 + tl.exp2(g * (-1.4426950408889634 * ALPHA)))
    swish = g * sigmoid
    by_gate, by_up = u * (sigmoid + ALPHA * swish * (1 - sigmoid)), swish
    if LIMIT > 0:
        by_gate, by_up = tl.where(gate > LIMIT, 0.0, by_gate), tl.where(tl.abs(up) > LIMIT, 0.0, by_up)
    return swish * u, by_gate, by_up


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    return activate_with_slopes(gate, up, ACTIVATION)[0]
