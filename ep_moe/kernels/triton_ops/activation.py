"""The fused activations and their derivatives, for use inside kernels. `ACTIVATION` is `constants(activation)`."""

import math

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from ep_moe.activation import (
    ACTIVATIONS,
    GELU_CUBIC,
    GELU_SLOPE,
    FusedActivation,
    GeGLU,
    PostClampSwiGLU,
    ReLU2,
    SiTU,
    SwiGLU,
)
from ep_moe.kernels.triton_ops.runtime import COMPILED

_KINDS = {kind: number for number, kind in enumerate(ACTIVATIONS)}
_SWIGLU = tl.constexpr(_KINDS[SwiGLU.kind])
_POST_CLAMP_SWIGLU = tl.constexpr(_KINDS[PostClampSwiGLU.kind])
_GEGLU = tl.constexpr(_KINDS[GeGLU.kind])
_SITU = tl.constexpr(_KINDS[SiTU.kind])
_RELU2 = tl.constexpr(_KINDS[ReLU2.kind])
_GELU_SLOPE = tl.constexpr(GELU_SLOPE)
_GELU_CUBIC = tl.constexpr(GELU_CUBIC)
_LOG2_E = tl.constexpr(math.log2(math.e))
_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))


def constants(activation: FusedActivation, rough: bool = False) -> tuple[float, float, float, bool, int]:
    """Its three numbers, whether a sigmoid or a tanh good to 11 bits will do, and its kind."""
    return *activation.numbers, rough, _KINDS[activation.kind]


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
def _rough_tanh(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _sigmoid(x: tl.tensor, FACTOR: tl.constexpr, ROUGH: tl.constexpr) -> tl.tensor:
    """Of `FACTOR * x`. The rough one takes one special-function instruction, not two."""
    return 0.5 * _rough_tanh(x * (FACTOR / 2)) + 0.5 if ROUGH else _reciprocal(1 + tl.exp2(x * (-_LOG2_E * FACTOR)))


@triton.jit
def _tanh(x: tl.tensor, ROUGH: tl.constexpr) -> tl.tensor:
    if ROUGH:
        result = _rough_tanh(x)
    else:  # Near zero the sigmoid's form would lose its digits, so Taylor's series takes over.
        square = x * x
        series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        result = tl.where(square < 1 / 16, series, 2 * _sigmoid(x, 2.0, False) - 1)
    return result


@triton.jit
def activate_with_slopes(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """The activation, and its derivatives by the gate and by the up part. One with no gate reads only `gate`."""
    KIND: tl.constexpr = ACTIVATION[4]
    ROUGH: tl.constexpr = ACTIVATION[3]
    if KIND == _SWIGLU:
        results = _swiglu(gate, up, ACTIVATION[0], ACTIVATION[1], ACTIVATION[2], ROUGH)
    elif KIND == _POST_CLAMP_SWIGLU:
        results = _post_clamp_swiglu(gate, up, ACTIVATION[0], ROUGH)
    elif KIND == _GEGLU:
        results = _geglu(gate, up, ACTIVATION[0], ROUGH)
    elif KIND == _SITU:
        results = _situ(gate, up, ACTIVATION[0], ACTIVATION[1], ROUGH)
    else:
        tl.static_assert(KIND == _RELU2)
        positive = tl.maximum(gate, 0.0, propagate_nan=tl.PropagateNan.ALL)
        results = positive * positive, 2 * positive, 0 * positive
    return results


@triton.jit
def _swiglu(
    gate: tl.tensor, up: tl.tensor, ALPHA: tl.constexpr, LIMIT: tl.constexpr, OFFSET: tl.constexpr, ROUGH: tl.constexpr
) -> tl.tuple:
    g, u = gate, up
    if LIMIT > 0:
        g, u = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL), clamp(up, LIMIT)
    if OFFSET != 0:
        u += OFFSET
    sigmoid = _sigmoid(g, ALPHA, ROUGH)
    swish = g * sigmoid
    by_gate, by_up = u * (sigmoid + ALPHA * swish * (1 - sigmoid)), swish
    if LIMIT > 0:
        by_gate, by_up = tl.where(gate > LIMIT, 0.0, by_gate), tl.where(tl.abs(up) > LIMIT, 0.0, by_up)
    return swish * u, by_gate, by_up


@triton.jit
def _post_clamp_swiglu(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr, ROUGH: tl.constexpr) -> tl.tuple:
    sigmoid = _sigmoid(gate, 1.0, ROUGH)
    swish = gate * sigmoid
    g = tl.minimum(swish, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    u = clamp(up, LIMIT)
    by_gate = u * (sigmoid + swish * (1 - sigmoid))
    return g * u, tl.where(swish > LIMIT, 0.0, by_gate), tl.where(tl.abs(up) > LIMIT, 0.0, g)


@triton.jit
def _geglu(gate: tl.tensor, up: tl.tensor, IS_APPROXIMATE: tl.constexpr, ROUGH: tl.constexpr) -> tl.tuple:
    """GELU is its input times the share of a bell curve that lies below it."""
    square = gate * gate
    if IS_APPROXIMATE != 0:
        share = _sigmoid(gate * (1 + _GELU_CUBIC * square), _GELU_SLOPE, ROUGH)
        density = share * (1 - share) * (_GELU_SLOPE + 3 * _GELU_SLOPE * _GELU_CUBIC * square)
    else:
        share = 0.5 + 0.5 * tl.erf(gate * _SQRT_HALF)
        density = _NORMAL_PEAK * tl.exp2(square * (-0.5 * _LOG2_E))
    gelu = gate * share
    return gelu * up, up * (share + gate * density), gelu


@triton.jit
def _situ(
    gate: tl.tensor, up: tl.tensor, GATE_LIMIT: tl.constexpr, UP_LIMIT: tl.constexpr, ROUGH: tl.constexpr
) -> tl.tuple:
    sigmoid = _sigmoid(gate, 1.0, ROUGH)
    gate_tanh = _tanh(gate * (1 / GATE_LIMIT), ROUGH)
    up_tanh = _tanh(up * (1 / UP_LIMIT), ROUGH)
    g = GATE_LIMIT * gate_tanh * sigmoid
    u = UP_LIMIT * up_tanh
    by_gate = u * ((1 - gate_tanh * gate_tanh) * sigmoid + g * (1 - sigmoid))
    return g * u, by_gate, g * (1 - up_tanh * up_tanh)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    return activate_with_slopes(gate, up, ACTIVATION)[0]
