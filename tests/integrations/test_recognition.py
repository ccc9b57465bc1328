"""Telling which of a host's activations the kernels can fuse."""

import math

import pytest
import torch
from torch.nn import functional

from ep_moe import SwiGLU
from ep_moe.integrations.recognition import recognize


@pytest.mark.parametrize(
    ("gate_function", "expected"),
    [
        (functional.silu, SwiGLU()),
        (lambda gate: gate * torch.sigmoid(1.702 * gate), SwiGLU(1.702)),
        (functional.relu, None),
        (functional.gelu, None),
        (functional.leaky_relu, None),
        (lambda gate: gate, None),
        (torch.zeros_like, None),
    ],
)
def test_only_a_swiglu_with_finite_constants_is_fused(gate_function, expected):
    def gated(pre):
        gate, up = pre.chunk(2, dim=-1)
        return gate_function(gate) * up

    assert recognize(gated, 64, interleaved=False) == expected


@pytest.mark.parametrize("constants", [dict(alpha=math.inf), dict(alpha=math.nan), dict(up_offset=-math.inf)])
def test_a_swiglu_whose_gradient_would_be_nan_is_refused(constants):
    with pytest.raises(ValueError, match="must be finite"):
        SwiGLU(**constants)
