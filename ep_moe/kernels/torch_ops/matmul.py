"""Grouped GEMMs.

A matrix is either in token order, `[T, width]`, or sorted, `[A, width]`. A weight comes as a sequence of
parts that stand for their concatenation: one tensor, or separate gate and up tensors. Packed weights
are decoded one expert at a time. A `low_rank` term joins a product before any bias or activation. A GEMM
writes only its plan's rows, so the waves of a call can fill one result: each passes on what the one before returned.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe.activation import FusedActivation
from ep_moe.formats import Fp8Weight, Transposed
from ep_moe.kernels.torch_ops.activation import activate_with_slopes, split_parts
from ep_moe.kernels.torch_ops.exact import invariant_linear
from ep_moe.kernels.torch_ops.wire import dequantize_rows, quantize_rows
from ep_moe.kernels.types import (
    Backpropagated,
    Fp8Rows,
    Grouping,
    LowRank,
    Rows,
    SortedRows,
    TilePlan,
    Weight,
    accumulator_dtype,
)


class _Tile(NamedTuple):
    expert: int
    rows: slice
    assignments: Tensor
    tokens: Tensor
    invariant: bool

    def linear(self, x: Tensor, w: Tensor, onto: Tensor | None = None) -> Tensor:
        """`onto + x @ w.T`."""
        if self.invariant:
            return invariant_linear(x, w) if onto is None else onto + invariant_linear(x, w)
        with torch.autocast(x.device.type, enabled=False):  # Autocast would round decoded fp8 again.
            return x @ w.T if onto is None else onto.addmm(x.to(onto.dtype), w.T.to(onto.dtype))


def count_sms(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def plan_tiles(
    grouping: Grouping,
    dtype: torch.dtype,
    bounds: Tensor | None = None,
    spare_sms: int = 0,
    invariant_for: Weight | None = None,
    table: Tensor | None = None,
) -> TilePlan:
    """Cut the sorted rows into the tiles that the GEMMs below work on: here, one for each busy expert.

    `bounds` limit them to the experts from its first entry up to its last. With `invariant_for`, the forward GEMMs give
    a row the same bits in every batch, if their weights are in that one's format. The `table` of an earlier plan with
    equal arguments saves making it again.
    """
    length = len(grouping.assignments)
    experts = len(grouping.offsets) - 1
    if table is None:
        offsets = grouping.offsets
        if bounds is not None:
            start, *_, end = offsets[bounds.clamp(max=experts)]
            offsets = offsets.clamp(start, end)
        table = offsets.cpu()
    return TilePlan(grouping, length, experts, length, experts, table, spare_sms, invariant_for is not None, bounds)


def tiles_of(plan: TilePlan) -> Iterator[_Tile]:
    assignments = plan.grouping.assignments
    tokens = assignments // plan.grouping.top_k
    for expert, (start, end) in enumerate(pairwise(plan.table.tolist())):
        if end > start:
            yield _Tile(expert, slice(start, end), assignments[start:end], tokens[start:end], plan.invariant)


def swiglu_matmul(
    plan: TilePlan,
    x: Rows,
    w13: Sequence[Weight],
    bias: Tensor | None,
    activation: FusedActivation,
    interleaved: bool,
    keep_pre: bool,
    low_rank: LowRank | None = None,
    pre: Tensor | None = None,
) -> tuple[Rows, Tensor | None]:
    """Gather tokens, project up and activate. Returns sorted `act [A, I]` and, if asked, `pre [A, 2I]`.

    An activation with no gate has `pre [A, I]`. If `x` is in fp8, so is `act`.
    With MXFP4 weights, a backend may leave that rounding to the caller.
    """
    width = sum(part.shape[1] for part in w13)
    await_all_rows(plan)
    rows = _values(x)
    act = rows.new_empty(plan.length, width // activation.parts)
    pre = rows.new_empty(plan.length, width, dtype=x.dtype) if keep_pre and pre is None else pre
    for tile in tiles_of(plan):
        inputs = rows.index_select(0, tile.tokens)
        projected = torch.cat([tile.linear(inputs, _matrix(part, tile.expert, rows.dtype)) for part in w13], dim=1)
        projected = _expanded(projected.to(accumulator_dtype(x.dtype)), low_rank, tile)
        if bias is not None:
            projected += bias[tile.expert]
        parts = split_parts(projected, activation, interleaved)
        act[tile.rows] = activate_with_slopes(activation, *parts)[0] if plan.invariant else activation(*parts)
        if pre is not None:
            pre[tile.rows] = projected
    return quantize_rows(act)._replace(dtype=x.dtype) if isinstance(x, Fp8Rows) else act, pre


def matmul(
    plan: TilePlan,
    a: Rows,
    w: Sequence[Weight],
    bias: Tensor | None = None,
    low_rank: LowRank | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Sorted `a [A, depth]` times each expert's `w [E, width, depth]` transposed. Parts divide the depth."""
    rows = _values(a)
    out = rows.new_empty(plan.length, w[0].shape[1], dtype=a.dtype) if out is None else out
    for tile in tiles_of(plan):
        # The bias joins before the result is rounded. Afterwards, it could leave a small sum with the wrong sign.
        total = rows.new_zeros(()) if bias is None else bias[tile.expert].to(rows.dtype)
        for inputs, part in zip(rows[tile.rows].chunk(len(w), dim=1), w, strict=True):
            total = tile.linear(inputs, _matrix(part, tile.expert, rows.dtype), total)
        out[tile.rows] = _expanded(total, low_rank, tile)
    return out


def shrink(plan: TilePlan, rows: Rows, w: Tensor, gather: bool, out: Tensor | None = None) -> Tensor:
    """Sorted `rows`, or token `rows` if `gather`, times each expert's narrow `w [E, r, depth]` transposed: `[A, r]`."""
    values = _values(rows)
    out = w.new_empty(plan.length, w.shape[1]) if out is None else out
    for tile in tiles_of(plan):
        inputs = values.index_select(0, tile.tokens) if gather else values[tile.rows]
        out[tile.rows] = tile.linear(inputs, w[tile.expert].to(values.dtype))
    return out


def expansion_backward(
    plan: TilePlan, grad: Tensor, term: LowRank, weights: Tensor | None, out: LowRank | None = None
) -> LowRank:
    """The gradients of both factors of a `term`, from the sorted `grad` of the sum that it joined.

    With routing `weights`, `grad` is in token order, and they multiply it for the expansion's gradient alone.
    """
    out = out or LowRank(torch.empty_like(term.shrunk), torch.zeros_like(term.expansion))
    for tile in tiles_of(plan):
        rows = grad[tile.rows if weights is None else tile.tokens]
        shrunk = term.shrunk[tile.rows]
        if weights is not None:
            shrunk = (shrunk * weights.flatten()[tile.assignments, None]).to(shrunk.dtype)
        out.shrunk[tile.rows] = rows @ term.expansion[tile.expert]
        out.expansion[tile.expert] = rows.T @ shrunk
    return out


def swiglu_backward_matmul(
    plan: TilePlan,
    grad: Rows,
    w2: Weight,
    pre: Tensor,
    weights: Tensor,
    activation: FusedActivation,
    interleaved: bool,
    low_rank: LowRank | None = None,
    out: Backpropagated | None = None,
    rounded: Fp8Rows | None = None,
) -> Backpropagated:
    """Take `grad [T, H]` back through the weighted sum, the down projection and the activation.

    If `grad` is in fp8, the gradient of `pre` is also quantized into `rounded`, and a backend may return `Fp8Columns`.
    """
    precise = accumulator_dtype(grad.dtype)
    await_all_rows(plan)
    rows = _values(grad)
    if out is None:
        length, width = pre.shape
        zeros = pre.new_zeros(1, *weights.shape, dtype=precise)
        out = Backpropagated(torch.empty_like(pre), pre.new_empty(length, width // activation.parts), zeros)
    grad_pre, weighted_act, shares = out
    assert isinstance(grad_pre, Tensor)
    assert isinstance(weighted_act, Tensor)
    flat_weights = weights.flatten().to(precise)
    for tile in tiles_of(plan):
        grad_act = tile.linear(rows.index_select(0, tile.tokens), _matrix(w2, tile.expert, rows.dtype).T)
        grad_act = _expanded(grad_act.to(precise), low_rank, tile)
        weight = flat_weights[tile.assignments, None]
        parts = split_parts(pre[tile.rows].to(precise), activation, interleaved)
        act, *slopes = activate_with_slopes(activation, *parts)
        shares.view(-1)[tile.assignments] = (grad_act * act).sum(1)
        weighted_act[tile.rows] = act * weight
        for target, slope in zip(split_parts(grad_pre[tile.rows], activation, interleaved), slopes, strict=True):
            target.copy_(grad_act * weight * slope)
        if rounded is not None:
            rounded.packed[tile.rows] = quantize_rows(grad_pre[tile.rows]).packed
    return out


def weight_gradient(
    plan: TilePlan, sorted_rows: SortedRows, token_rows: Rows, out: Tensor, gather: bool = True
) -> None:
    """Fill `out [E, M, N]` with each expert's `sorted_rows [A, M]` transposed, times its `token_rows [T, N]`.

    If the tokens are in fp8, both are first rounded as weights are, in blocks of 128 of an expert's rows. Unless
    `gather`, they are sorted already, and not in fp8.
    """
    assert isinstance(sorted_rows, Tensor)
    out.zero_()
    tokens = _values(token_rows)
    for tile in tiles_of(plan):
        left = sorted_rows[tile.rows].T
        right = (tokens.index_select(0, tile.tokens) if gather else tokens[tile.rows]).T
        if isinstance(token_rows, Fp8Rows):
            left, right = (_matrix(quantize_weight(x[None]), 0, tokens.dtype) for x in (left, right))
        out[tile.expert] = tile.linear(left, right)


def bias_gradient(plan: TilePlan, rows: Tensor, weights: Tensor | None, out: Tensor) -> None:
    """Fill `out [E, N]` with each expert's sum of sorted `rows`, or of weighted token `rows` if there are weights."""
    out.zero_()
    precise = accumulator_dtype(rows.dtype)
    for tile in tiles_of(plan):
        if weights is None:
            out[tile.expert] = rows[tile.rows].sum(0, dtype=precise)
        else:
            out[tile.expert] = weights.flatten()[tile.assignments].to(precise) @ rows[tile.tokens].to(precise)


def quantize_weight(w: Tensor) -> Fp8Weight:
    """`w [E, N, K]`, of any strides. The blocks are square, so `w.mT` gets the same values."""
    return Fp8Weight.quantize(w)


def await_all_rows(plan: TilePlan) -> None:
    """The two GEMMs that gather rows may get them while they still arrive. A backend may wait tile by tile."""
    if plan.signals is not None and plan.signals.rows_are_arriving:
        plan.signals.await_all()


def _expanded(total: Tensor, term: LowRank | None, tile: _Tile) -> Tensor:
    return total if term is None else tile.linear(term.shrunk[tile.rows], term.expansion[tile.expert], total)


def _values(rows: Rows) -> Tensor:
    """Rows in fp8 are multiplied in fp32, since the tensor cores do not round them again."""
    return dequantize_rows(rows._replace(dtype=accumulator_dtype(rows.dtype))) if isinstance(rows, Fp8Rows) else rows


def _matrix(w: Weight, expert: int, dtype: torch.dtype) -> Tensor:
    if isinstance(w, Transposed):
        return _matrix(w.mT, expert, dtype).T
    return w[expert] if isinstance(w, Tensor) else w[expert : expert + 1].decode(dtype)[0]
