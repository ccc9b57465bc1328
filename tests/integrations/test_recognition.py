"""Telling which of a host's activations the kernels can fuse."""

import math

import pytest
import torch
from torch.nn import functional

from ep_moe import GeGLU, PostClampSwiGLU, ReLU2, SiTU, SwiGLU
from ep_moe.integrations.recognition import recognize


@pytest.mark.parametrize(
    ("gate_function", "expected"),
    [
        (functional.silu, SwiGLU()),
        (lambda gate: gate * torch.sigmoid(1.702 * gate), SwiGLU(1.702)),
        (functional.relu, None),
        (functional.gelu, GeGLU()),
        (lambda gate: functional.gelu(gate, approximate="tanh"), GeGLU("tanh")),
        (lambda gate: functional.gelu(gate).clamp(max=10), None),
        (lambda gate: functional.silu(gate).clamp(max=7), None),
        (functional.leaky_relu, None),
        (lambda gate: gate, None),
        (torch.zeros_like, None),
    ],
)
def test_only_an_equal_activation_with_finite_constants_is_fused(gate_function, expected):
    def gated(pre):
        gate, up = pre.chunk(2, dim=-1)
        return gate_function(gate) * up

    assert recognize(gated, 64, interleaved=False) == expected


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("activation", [PostClampSwiGLU(7.0), SwiGLU(limit=7.0), SiTU(), SiTU(0.5, 3.25)], ids=repr)
def test_the_constants_are_found_from_a_function_in_fp32(activation, interleaved):
    def gated(pre):
        return activation(*(pre.float().unflatten(1, (-1, 2)).unbind(2) if interleaved else pre.float().chunk(2, 1)))

    assert recognize(gated, 64, interleaved) == activation


def test_with_no_gate():
    assert recognize(lambda pre: functional.relu(pre, inplace=True) ** 2, 64, False, has_gate=False) == ReLU2()
    assert recognize(functional.relu, 64, False, has_gate=False) is None


@pytest.mark.parametrize("constants", [dict(alpha=math.inf), dict(alpha=math.nan), dict(up_offset=-math.inf)])
def test_a_swiglu_whose_gradient_would_be_nan_is_refused(constants):
    with pytest.raises(ValueError, match="must be finite"):
        SwiGLU(**constants)
