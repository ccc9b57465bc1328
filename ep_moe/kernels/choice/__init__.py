"""The one place that chooses a GEMM's kernel and tiles.

A call is reduced to its `GemmForm`, and `choose` turns that into a `Choice`, once for each form. Each choice is logged
to the logger "ep_moe" at the debug level, and `choices_made` lists them.
"""

import bisect
import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from ep_moe.kernels.choice.forms import TMA_ALIGNMENT, GemmForm, Operation, WeightForm, weight_fields
from ep_moe.kernels.choice.rules import ROW_THRESHOLDS, Choice, choose, prefers_matvec
from ep_moe.kernels.choice.tilings import Tiling
from ep_moe.kernels.types import Fp8Rows, Hardware, Rows, TilePlan, Weight

__all__ = [
    "Choice",
    "GemmForm",
    "Tiling",
    "WeightForm",
    "choices_made",
    "choose",
    "choose_gemm",
    "choose_matvec",
    "prefers_matvec",
]

# A key is a tuple of the fields of a `GemmForm`, which is cheaper to make than the form itself.
_choices: dict[tuple, Choice] = {}


def choices_made() -> list[Choice]:
    """What this process has chosen for each form of GEMM, in the order of first use. `torch_ops` adds nothing."""
    return list(_choices.values())


def choose_gemm(
    operation: Operation,
    plan: TilePlan,
    rows: Rows,
    weights: Sequence[Weight],
    *,
    hopper: bool,
    low_rank: bool = False,
    interleaved: bool = False,
    keep_pre: bool = False,
    quantize_result: bool = False,
    parts: int = 2,
    others_aligned: bool = True,
) -> Choice:
    """The choice for a call. `others_aligned` says whether its operands other than `rows` and `weights` suit TMA."""
    stored = rows.packed if isinstance(rows, Fp8Rows) else rows
    # Rows that are not contiguous will be copied, and a copy is aligned.
    rows_aligned = stored.data_ptr() % TMA_ALIGNMENT == 0 or not stored.is_contiguous()
    rows_per_expert: float = 0
    if not isinstance(weights[0], Tensor):
        rows_per_expert = ROW_THRESHOLDS[bisect.bisect(ROW_THRESHOLDS, plan.usual_rows) - 1]
    fields = (
        operation,
        plan.gpu,
        hopper,
        tuple(map(weight_fields, weights)),
        rows.dtype,
        plan.block_m,
        stored is not rows,
        rows_aligned and others_aligned,
        plan.invariant,
        rows_per_expert,
        low_rank,
        interleaved,
        keep_pre,
        quantize_result,
        parts,
    )
    return _choices.get(fields) or _choose_once(fields)


def choose_matvec(
    operation: Operation, gpu: Hardware, dtype: torch.dtype, weights: Sequence[Weight], top_k: int, parts: int = 2
) -> Choice:
    """The choice for a call with no sort, and so with no plan."""
    weight_forms = tuple([WeightForm(*weight_fields(w)) for w in weights])
    form = GemmForm(operation, gpu, False, weight_forms, dtype, block_m=1, parts=parts, top_k=top_k)
    return _choices.get(form) or _choose_once(form)


def _choose_once(fields: tuple) -> Choice:
    form = GemmForm(*fields)
    choice = choose(form._replace(weights=tuple(map(WeightForm._make, form.weights))))
    logging.getLogger("ep_moe").debug("%s", choice)
    return _choices.setdefault(fields, choice)  # Another thread may have been first.
