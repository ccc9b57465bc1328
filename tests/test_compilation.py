import os
import sys

import pytest
from processes import PROGRAMS, python, succeeded

PRODUCTS = {"_matmul", "_swiglu_matmul", "_swiglu_backward_matmul", "_weight_gradient"}


@pytest.mark.triton
@pytest.mark.parametrize(("capability", "instructions"), [(80, {"mma.sync"}), (90, {"wgmma", "cp.async.bulk.tensor"})])
def test_kernels_compile_without_a_gpu(capability, instructions):
    kernels = [line.split() for line in succeeded(python(PROGRAMS / "compile_kernels.py", capability)).splitlines()]
    assert {name for name, *used in kernels if instructions <= set(used)} >= PRODUCTS
    assert {"swiglu_bf16_to_bf16", "_route", "_permute_indices", "_place_assignments"} <= {name for name, *_ in kernels}


@pytest.mark.triton
def test_hopper_kernels_compile_without_a_gpu():
    kernels = [line.split() for line in succeeded(python(PROGRAMS / "compile_kernels.py", 90, "hopper")).splitlines()]
    assert {name for name, *used in kernels if "setmaxnreg" in used} == PRODUCTS


@pytest.mark.triton
@pytest.mark.parametrize(
    ("damage", "lost"),
    [
        ("del hopper.warpgroup_mma", "the Hopper kernels"),
        ("del gl.warp_specialize", "the Hopper kernel for matmul"),
    ],
)
def test_a_triton_that_cannot_build_the_hopper_kernels_loses_only_those(damage, lost):
    program = f"""
import torch, triton.experimental.gluon.language as gl, triton.experimental.gluon.language.nvidia.hopper as hopper
import compile_kernels
from ep_moe import kernels
{damage}
compile_kernels.compile_instead_of_launching(90, lambda kernel: print(kernel.name, "setmaxnreg" in kernel.asm["ptx"]))
ops, w = kernels.select("auto", torch.device("cpu"), torch.bfloat16), torch.empty(1, 64, 512, dtype=torch.bfloat16)
plan = ops.plan_tiles(kernels.torch_ops.group_by_key(torch.zeros(64, 1, dtype=torch.int64), 1), w.dtype)
for _ in range(2):
    ops.matmul(plan, w[0], [w])
"""
    result = python("-c", program, PYTHONPATH=os.pathsep.join([str(PROGRAMS), *sys.path]))
    assert succeeded(result).count("_matmul False") == 2
    assert result.stderr.count(f"cannot build {lost}, so plain Triton takes over") == 1
    assert damage.rpartition(".")[2] in result.stderr
