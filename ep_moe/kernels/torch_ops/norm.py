"""An RMS norm of each expert's outputs, and its backward."""

from torch import Tensor

from ep_moe.kernels.torch_ops.matmul import tiles_of
from ep_moe.kernels.types import Norm, ThroughNorm, TilePlan, accumulator_dtype


def normalize(plan: TilePlan, outputs: Tensor, norm: Norm, out: Tensor) -> None:
    """Fill the plan's rows of `out` from those of the sorted `outputs [A, H]`. The two may be one tensor."""
    for tile in tiles_of(plan):
        normed, _ = _normed(outputs[tile.rows], norm, tile.expert)
        out[tile.rows] = normed if norm.scale_after is None else normed * norm.scale_after[tile.expert]


def normalize_backward(
    plan: TilePlan, grad: Tensor, outputs: Tensor, weights: Tensor, norm: Norm, out: ThroughNorm
) -> None:
    """Fill the plan's rows of `out`, from the gradient `[T, H]` of the sums of the normed rows under `weights`."""
    for tile in tiles_of(plan):
        normed, factor = _normed(outputs[tile.rows], norm, tile.expert)
        scale = norm.scale[tile.expert].to(normed.dtype)
        weight = weights.flatten()[tile.assignments, None].to(normed.dtype)
        grad_result = grad[tile.tokens].to(normed.dtype)
        grad_normed = grad_result if norm.scale_after is None else grad_result * scale
        grad_weight = (grad_normed * normed).sum(1, keepdim=True)
        grad_scaled = weight * factor * (grad_normed - normed * grad_weight / normed.shape[1])

        out.grad_weights.view(-1)[tile.assignments] = grad_weight[:, 0].to(out.grad_weights.dtype)
        out.grad_outputs[tile.rows] = grad_scaled if norm.scale_before is None else grad_scaled * scale
        if out.scale_terms is not None and norm.scale_before is None:
            out.scale_terms[tile.rows] = weight * grad_result * normed
        elif out.scale_terms is not None:
            out.scale_terms[tile.rows] = grad_scaled * outputs[tile.rows]


def _normed(rows: Tensor, norm: Norm, expert: int) -> tuple[Tensor, Tensor]:
    """One expert's rows before any `scale_after`, and the factors that have normed them."""
    rows = rows.to(accumulator_dtype(rows.dtype))
    if norm.scale_before is not None:
        rows = rows * norm.scale_before[expert].to(rows.dtype)
    factor = (rows.square().mean(1, keepdim=True) + norm.eps[expert].to(rows.dtype)).rsqrt()
    return rows * factor, factor
