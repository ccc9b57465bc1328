"""Both projections in MXFP4, one after the other."""

from collections.abc import Sequence

from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.kernels.triton_ops.matmul import matmul
from ep_moe.kernels.triton_ops.swiglu_matmul import swiglu_matmul
from ep_moe.kernels.types import TilePlan, Weight


def mxfp4_mlp(
    plan: TilePlan, x: Tensor, w13: Sequence[Weight], b13: Tensor | None, activation: SwiGLU, interleaved: bool,
    w2: Weight, b2: Tensor | None, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return matmul(plan, swiglu_matmul(plan, x, w13, b13, activation, interleaved, False)[0], (w2,), b2, None, out)
