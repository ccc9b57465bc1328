import pytest
from processes import PROGRAMS, python, succeeded

PRODUCTS = {"_matmul", "_swiglu_matmul", "_swiglu_backward_matmul", "_weight_gradient"}


@pytest.mark.triton
@pytest.mark.parametrize(("capability", "instructions"), [(80, {"mma.sync"}), (90, {"wgmma", "cp.async.bulk.tensor"})])
def test_kernels_compile_without_a_gpu(capability, instructions):
    kernels = [line.split() for line in succeeded(python(PROGRAMS / "compile_kernels.py", capability)).splitlines()]
    assert {name for name, *used in kernels if instructions <= set(used)} >= PRODUCTS
    assert {"swiglu_bf16_to_bf16", "_route", "_permute_indices", "_place_slots"} <= {name for name, *_ in kernels}


def test_gluon_kernels_compile_without_a_gpu():
    if not pytest.importorskip("triton").__version__.startswith("3.6."):
        pytest.skip("needs Triton 3.6")
    kernels = [line.split() for line in succeeded(python(PROGRAMS / "compile_kernels.py", 90, "gluon")).splitlines()]
    assert {name for name, *used in kernels if "setmaxnreg" in used} == PRODUCTS
