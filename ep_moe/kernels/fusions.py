"""Operations that a backend may overlap or fuse, each with the default that serves a backend which does not.

A backend opts in by exporting a function of the same name, which takes the same arguments less `ops`.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from ep_moe.activation import FusedActivation
from ep_moe.formats import Fp8Weight
from ep_moe.kernels.interface import GemmKernels
from ep_moe.kernels.types import Fp8Rows, TilePlan, Weight


def four_bit_mlp(
    ops: GemmKernels,
    plan: TilePlan,
    x: Tensor,
    w13: Sequence[Weight],
    b13: Tensor | None,
    activation: FusedActivation,
    interleaved: bool,
    w2: Weight,
    b2: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    """`swiglu_matmul` and then `matmul`, for inference. A backend returns None for a call that it does not fuse."""
    if hasattr(ops, "four_bit_mlp"):
        fused = ops.four_bit_mlp(plan, x, w13, b13, activation, interleaved, w2, b2, out)
        if fused is not None:
            return fused
    act, _ = ops.swiglu_matmul(plan, x, w13, b13, activation, interleaved, False)
    return ops.matmul(plan, act, (w2,), b2, None, out)


def quantize_weight_beside(
    ops: GemmKernels, w: Tensor, plan: TilePlan, products: int
) -> AbstractContextManager[tuple[Fp8Weight, TilePlan]]:
    """`quantize_weight`, which may overlap the one GEMM in the `with` block. The weight is ready only after the block.

    That GEMM makes `products` multiply-adds per row, and must take the plan that comes with the weight.
    """
    if hasattr(ops, "quantize_weight_beside"):
        return ops.quantize_weight_beside(w, plan, products)
    return nullcontext((ops.quantize_weight(w), plan))


def quantize_columns_beside(
    ops: GemmKernels, rows: Fp8Rows, plan: TilePlan, products: int
) -> AbstractContextManager[tuple[Fp8Rows, TilePlan]]:
    """Token `rows` for a later `weight_gradient`. A backend may transpose them now, as in `quantize_weight_beside`."""
    if hasattr(ops, "quantize_columns_beside"):
        return ops.quantize_columns_beside(rows, plan, products)
    return nullcontext((rows, plan))
