"""The fused activations with their derivatives.

On a CPU, `torch.sigmoid` and `gelu` round a tensor's last values differently from the others. These use neither, so an
invariant call can rely on them.
"""

import math

from torch import Tensor

from ep_moe.activation import GELU_CUBIC, GELU_SLOPE, FusedActivation, GeGLU, PostClampSwiGLU, ReLU2, SiTU, SwiGLU
from ep_moe.kernels.types import split_gate_up


def split_parts(pre: Tensor, activation: FusedActivation, interleaved: bool) -> tuple[Tensor, ...]:
    """Views of the pre-activation's parts, as the `activation` takes them."""
    return split_gate_up(pre, interleaved) if activation.parts == 2 else (pre,)


def activate_with_slopes(activation: FusedActivation, *parts: Tensor) -> tuple[Tensor, ...]:
    """The activation, and its derivative by each part."""
    if isinstance(activation, ReLU2):
        positive = parts[0].relu()
        return positive.square(), 2 * positive
    gate, up = parts
    if isinstance(activation, SwiGLU):
        return _swiglu(gate, up, activation)
    if isinstance(activation, PostClampSwiGLU):
        return _post_clamp_swiglu(gate, up, activation.limit)
    if isinstance(activation, SiTU):
        return _situ(gate, up, activation)
    assert isinstance(activation, GeGLU)
    return _geglu(gate, up, activation.approximate == "tanh")


def _sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + (-x).exp())


def _swiglu(gate: Tensor, up: Tensor, activation: SwiGLU) -> tuple[Tensor, ...]:
    limit = activation.limit or math.inf
    g = gate.clamp(max=limit)
    u = up.clamp(-limit, limit) + activation.up_offset
    sigmoid = _sigmoid(activation.alpha * g)
    swish = g * sigmoid
    by_gate = u * (sigmoid + activation.alpha * swish * (1 - sigmoid))
    return swish * u, by_gate.masked_fill(gate > limit, 0), swish.masked_fill(up.abs() > limit, 0)


def _post_clamp_swiglu(gate: Tensor, up: Tensor, limit: float) -> tuple[Tensor, ...]:
    sigmoid = _sigmoid(gate)
    swish = gate * sigmoid
    g = swish.clamp(max=limit)
    u = up.clamp(-limit, limit)
    by_gate = u * (sigmoid + swish * (1 - sigmoid))
    return g * u, by_gate.masked_fill(swish > limit, 0), g.masked_fill(up.abs() > limit, 0)


def _geglu(gate: Tensor, up: Tensor, is_approximate: bool) -> tuple[Tensor, ...]:
    """GELU is its input times the share of a bell curve that lies below it."""
    square = gate * gate
    if is_approximate:
        share = _sigmoid(GELU_SLOPE * gate * (1 + GELU_CUBIC * square))
        density = share * (1 - share) * GELU_SLOPE * (1 + 3 * GELU_CUBIC * square)
    else:
        share = 0.5 + 0.5 * (gate * math.sqrt(0.5)).erf()
        density = (-0.5 * square).exp() / math.sqrt(2 * math.pi)
    gelu = gate * share
    return gelu * up, up * (share + gate * density), gelu


def _situ(gate: Tensor, up: Tensor, activation: SiTU) -> tuple[Tensor, ...]:
    sigmoid = _sigmoid(gate)
    gate_tanh = (gate / activation.gate_limit).tanh()
    up_tanh = (up / activation.up_limit).tanh()
    g = activation.gate_limit * gate_tanh * sigmoid
    u = activation.up_limit * up_tanh
    by_gate = u * ((1 - gate_tanh * gate_tanh) * sigmoid + g * (1 - sigmoid))
    return g * u, by_gate, g * (1 - up_tanh * up_tanh)
