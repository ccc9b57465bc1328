"""DeepSpeed at 4 ranks against one process. A case names a method in programs/deepspeed_cases.py, and its arguments."""

import ast
import importlib.util

import pytest
from jobs import failure_of
from processes import ON_CPUS, PROGRAMS

pytestmark = pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs DeepSpeed")

OPTIONS = ("fp8", "invariant", "fp8_invariant")
FEATURES = [
    node.name
    for node in ast.parse((PROGRAMS / "deepspeed_features.py").read_text()).body
    if isinstance(node, ast.FunctionDef) and "feature" in map(ast.unparse, node.decorator_list)
]
PREPARED = [
    *(f"step-{kind}-{ep}-{stage}" for kind in ("own", "granitemoe") for ep in (1, 2, 4) for stage in (0, 1, 2)),
    *(f"options-{options}" for options in OPTIONS),
    "borrowing",
    "resuming-own-0",
    "resuming-granitemoe-1",
    "resuming-mixtral-2",
    "exporting_a_trained_model",
    "refusals",
    *(f"feature-{name}" for name in FEATURES),
]
AUTOEP = [
    *(f"step-{ep}-{stage}" for ep in (1, 2, 4) for stage in (0, 1, 2, 3)),
    *(f"options-{options}-{ep}" for options in OPTIONS for ep in (1, 2)),
    *(f"borrowing-{stage}" for stage in (1, 3)),
    *(f"resuming-{stage}" for stage in (0, 2, 3)),
    "against_stock-scores_first",
    "against_stock-invariant_scores_first",
    "against_stock-gated_shared_expert",
    "against_stock-geglu",
    "against_stock-clamped_swiglu",
    "refusals",
    *(f"feature-{name}" for name in FEATURES),
    "folded_tensor_parallelism",  # This is last, since DeepSpeed keeps its tensor-parallel groups for good.
]


@pytest.mark.slow_unless("step-own-2-2")
@pytest.mark.parametrize("case", PREPARED)
def test_prepared_layers(case, request):
    failure = failure_of(request, "deepspeed_cases.py", 4, "--way=prepared", **ON_CPUS)
    assert failure is None, failure


@pytest.mark.slow
@pytest.mark.parametrize("case", AUTOEP)
def test_autoep(case, request):
    failure = failure_of(request, "deepspeed_cases.py", 4, "--way=autoep", **ON_CPUS)
    assert failure is None, failure
