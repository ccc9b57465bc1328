"""Both projections in MXFP4, for inference.

With short groups, each GEMM is only a few tiles an SM, and would end with most SMs idle. So the second does not wait
for the first: it takes each SM that comes free, and a tile starts as soon as its own rows are there.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.kernels.hopper_ops import mxfp4_gemm
from ep_moe.kernels.hopper_ops.matmul import matmul
from ep_moe.kernels.hopper_ops.mxfp4_rows import empty_rows, reorder
from ep_moe.kernels.hopper_ops.swiglu_matmul import swiglu_matmul
from ep_moe.kernels.types import TilePlan, Weight


def mxfp4_mlp(
    plan: TilePlan, x: Tensor, w13: Sequence[Weight], b13: Tensor | None, activation: SwiGLU, interleaved: bool,
    w2: Weight, b2: Tensor | None, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    if not mxfp4_gemm.suits(plan, x, (*w13, w2)) or plan.usual_rows < mxfp4_gemm.FEWEST_ROWS:
        return matmul(plan, swiglu_matmul(plan, x, w13, b13, activation, interleaved, False)[0], (w2,), b2, None, out)
    # All before the first launch, since no buffer may reuse another's memory while the two GEMMs overlap.
    act, arrivals = empty_rows(plan, x, w2.shape[2]), x.new_empty(plan.length, dtype=torch.int32)
    out = x.new_empty(plan.length, w2.shape[1]) if out is None else out
    mxfp4_gemm.launch(plan, reorder(plan, x, True, arrivals), w13, b13, activation, interleaved, act, arrivals)
    mxfp4_gemm.launch(plan, act, (w2,), b2, None, False, out, arrivals)
    return out
