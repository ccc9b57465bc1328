import os
import sys

import pytest
from processes import ON_CPUS, PROGRAMS, python, succeeded

GEMMS = {"_matmul", "_swiglu_matmul", "_swiglu_backward_matmul", "_weight_gradient"}
STREAMS = {"_send_rows", "_return_rows"}


def compiled(*arguments):
    """Each kernel's name, and the notable instructions in it."""
    lines = succeeded(python(PROGRAMS / "compile_kernels.py", *arguments)).splitlines()
    return [(name, set(used)) for name, *used in map(str.split, lines)]


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.parametrize(("capability", "instructions"), [(80, {"mma.sync"}), (90, {"wgmma", "cp.async.bulk.tensor"})])
def test_kernels_compile_without_a_gpu(capability, instructions):
    kernels = compiled(capability)
    assert {name for name, used in kernels if instructions <= used} >= GEMMS
    assert {"swiglu_bf16_to_bf16", "_route", "_permute_indices", "_place_assignments"} <= {name for name, _ in kernels}
    assert {name for name, used in kernels if "bulk_group" in used} >= (STREAMS if capability == 90 else set())
    assert ("_matvec_sum", {".maxnreg"}) in kernels


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.parametrize(
    ("architecture", "instructions"), [(100, {"tcgen05.mma", "cp.async.bulk.tensor"}), ("gfx942", {"v_mfma"})]
)
def test_the_tiles_fit_blackwell_and_mi300(architecture, instructions):
    assert {name for name, used in compiled(architecture) if instructions <= used} >= GEMMS


@pytest.mark.slow
@pytest.mark.triton
def test_hopper_kernels_compile_without_a_gpu():
    kernels = compiled(90, "hopper")
    assert {name for name, used in kernels if "setmaxnreg" in used} == GEMMS | {"_four_bit_gemm"}
    assert sum(name == "_four_bit_gemm" for name, _ in kernels) == 8
    assert sum(name == "_four_bit_matvec" for name, _ in kernels) == 6


def emulated(*arguments):
    """The kernels that each case launched."""
    path = os.pathsep.join([str(PROGRAMS.parent), *sys.path])
    result = python(PROGRAMS / "hopper_on_a_cpu.py", *arguments, **ON_CPUS, PYTHONPATH=path, TRITON_INTERPRET="1")
    output = succeeded(result)
    assert "plain Triton takes over" not in result.stderr
    return [set(line.split()) for line in output.splitlines()]


@pytest.mark.slow
@pytest.mark.triton
def test_every_four_bit_format_is_right_in_an_emulator():
    assert emulated("four_bits") == [{"_reorder", "_four_bit_gemm"}, {"_four_bit_matvec"}] * 9


@pytest.mark.slow
@pytest.mark.triton
def test_hopper_kernels_are_right_in_an_emulator():
    launched = emulated()
    without_a_gate = GEMMS - {"_swiglu_backward_matmul"}  # In fp8, that one runs in plain Triton.
    trained = [GEMMS] * 5 + [without_a_gate]
    frozen = [GEMMS - {"_weight_gradient"}] * 3
    lora_on_fp8 = [{"_swiglu_matmul", "_matmul"}] * 2
    assert launched == trained + frozen + [{"_reorder", "_four_bit_gemm"}] * 5 + lora_on_fp8


@pytest.mark.triton
def test_the_sanitizers_program_keeps_up_with_the_kernels():
    """Only a GPU runs the whole of it. This part calls the kernels directly."""
    assert "finished" in succeeded(python(PROGRAMS / "ragged_kernels.py", "barriers", **ON_CPUS, TRITON_INTERPRET="1"))


@pytest.mark.slow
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
