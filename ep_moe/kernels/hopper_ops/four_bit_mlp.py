"""Both projections in a 4-bit format, for inference.

With short groups, each GEMM is only a few tiles an SM, and would end with most SMs idle. So the second does not wait
for the first: it takes each SM that comes free, and a tile starts as soon as its own rows are there.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ep_moe.activation import FusedActivation
from ep_moe.kernels.choice import choose_gemm
from ep_moe.kernels.hopper_ops import four_bit_gemm
from ep_moe.kernels.hopper_ops.four_bit_rows import Reordered, empty_rows, reorder
from ep_moe.kernels.torch_ops.matmul import await_all_rows
from ep_moe.kernels.types import TilePlan, Weight


def four_bit_mlp(
    plan: TilePlan,
    x: Tensor,
    w13: Sequence[Weight],
    b13: Tensor | None,
    activation: FusedActivation,
    interleaved: bool,
    w2: Weight,
    b2: Tensor | None,
    out: Tensor | None = None,
) -> Tensor | None:
    choice = choose_gemm(
        "four_bit_mlp", plan, x, (*w13, w2), hopper=True, interleaved=interleaved, parts=activation.parts
    )
    if choice.family == "unfused":
        return None
    await_all_rows(plan)
    # All buffers are made before the first launch, since none may reuse another's memory while the two GEMMs overlap.
    _, hidden, inter = w2.shape
    act = empty_rows(plan.length, x, inter)
    arrivals = x.new_empty(plan.length, dtype=torch.int32)
    if out is None:
        out = x.new_empty(plan.length, hidden)
    rows = reorder(choice.tiling, plan, x, gather=True, arrivals=arrivals)
    four_bit_gemm.launch(choice.tiling, plan, rows, w13, b13, activation, interleaved, act, arrivals)
    four_bit_gemm.launch(choice.tiling, plan, Reordered(act), (w2,), b2, None, False, out, arrivals)
    return out
