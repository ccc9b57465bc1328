"""What the device offers, and launching on it."""

import contextlib
import functools
import threading
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from ep_moe.kernels.triton_ops.internals import (
    INTERPRETED,
    Launcher,
    dispatch,
    launcher_of,
    specialize,
)
from ep_moe.kernels.triton_ops.tensor_maps import expand_descriptors, with_descriptors
from ep_moe.kernels.types import Hardware

COMPILED = tl.constexpr(not INTERPRETED)
# Without this, Triton compiles `device_assert` away.
WITH_ASSERTS: dict[str, Any] = {"debug": True, "sanitize_overflow": False}
# These are stated because Triton's defaults change: 3.10 turns fusion off.
_OPTIONS = {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": True}

# The interpreter patches Triton's globals while a kernel runs. And if two threads compile the same kernel, Triton
# keeps one copy and unloads the other, which a CUDA graph may hold.
_dispatch_lock = threading.Lock()
_launchers: dict[tuple[object, ...], Launcher] = {}


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":  # The interpreter plays a small Hopper.
        return Hardware(3, (9, 0))
    properties = torch.cuda.get_device_properties(device)
    capability = (0, 0) if torch.version.hip else (properties.major, properties.minor)
    return Hardware(properties.multi_processor_count, capability)


def count_sms(device: torch.device) -> int:
    return hardware(device).sms


def unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernels cannot run on such tensors, or None if they can."""
    if dtype == torch.float64:
        return "it has no fp64 kernels"
    if INTERPRETED:
        return "Triton's interpreter gets bf16 wrong; use fp16 or fp32" if dtype == torch.bfloat16 else None
    if device.type != "cuda":
        return f"the tensors are on {device}; move them to a GPU, or set TRITON_INTERPRET=1 before Triton is imported"
    if dtype == torch.float8_e4m3fn and hardware(device).capability < (8, 9):
        return "Triton's e4m3 needs compute capability 8.9"
    return None


def runs_hopper_kernels(device: torch.device) -> bool:
    return not INTERPRETED and hardware(device).capability[0] == 9


def launch(
    kernel: triton.JITFunction,
    device: torch.device,
    grid: tuple[int, ...],
    *args: object,
    stream: torch.cuda.Stream | None = None,
    **options: int,
) -> None:
    """Run `kernel` on `device`, which need not be the current one. An empty grid does nothing.

    Giving a `stream` costs less than making it the current one. From Hopper on, the kernel may start before its
    predecessor ends, so it must begin with `follow_previous_kernel`.
    """
    if 0 in grid:
        return
    index = device.index
    if INTERPRETED or index is None or index != torch._C._cuda_getDevice():
        _dispatch(kernel, device, grid, args, stream, options)
        return

    # Triton's own dispatch costs several times the launch, so we remember what it chose.
    traits, values = specialize(kernel, args)
    key = (index, traits, tuple(options.items()) if options else None)
    launcher = _launchers.get(key)
    if launcher is None:
        launcher = launcher_of(_dispatch(kernel, device, grid, args, stream, options), args)
        if launcher is not None:
            _launchers[key] = launcher
        return

    run, fixed, packs_arguments, current_stream, _, takes_descriptors, expanders = launcher
    if expanders:
        expand_descriptors(values, expanders)
    elif takes_descriptors:
        values = with_descriptors(values)
    x, y, z = (grid[0], 1, 1) if len(grid) == 1 else (*grid, 1)[:3]
    handle = current_stream(index) if stream is None else stream.cuda_stream
    if packs_arguments:
        run(x, y, z, handle, *fixed, tuple(values))
    else:
        run(x, y, z, handle, *fixed, *values)


def _dispatch(
    kernel: triton.JITFunction,
    device: torch.device,
    grid: tuple[int, ...],
    args: tuple[object, ...],
    stream: torch.cuda.Stream | None,
    given: dict[str, int],
) -> object:
    gpu = hardware(device)
    options = _OPTIONS | given
    if gpu.capability[0] >= 9:
        options["launch_pdl"] = True
    elif gpu.is_amd:  # Its backend has no register cap, and deeper pipelines pass 64 KiB of shared memory.
        options.pop("maxnreg", None)
        options["num_stages"] = min(options["num_stages"], 2)
    on_stream = contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)
    with _dispatch_lock, torch.cuda.device(-1 if device.index is None else device.index), on_stream:
        return dispatch(kernel, grid, args, options)


@triton.jit
def follow_previous_kernel() -> None:
    """Wait for the previous kernel's results, and let the next one get ready meanwhile."""
    await_previous_kernel()
    admit_next_kernel()


@triton.jit
def await_previous_kernel() -> None:
    if COMPILED and cuda_capability_geq(9):
        gdc_wait()


@triton.jit
def admit_next_kernel() -> None:
    """Its programs then take any free SM, and hold it while they wait for this kernel."""
    if COMPILED and cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def start_beside(BESIDE: tl.constexpr) -> None:
    """`follow_previous_kernel`, unless this one runs `BESIDE` it. That one has waited for all that came before."""
    if not BESIDE:
        await_previous_kernel()
    admit_next_kernel()


@triton.jit
def end_beside(BESIDE: tl.constexpr) -> None:
    if BESIDE and tl.program_id(0) == tl.num_programs(0) - 1:  # the next kernel waits for this one alone
        await_previous_kernel()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Start to bring these addresses into L2, so that a later load need not wait for the memory."""
    if COMPILED and cuda_capability_geq(8):
        # Every thread holds a scalar, and their requests would queue up.
        ONE: tl.constexpr = "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; @p prefetch.global.L2 [$1]; }"
        ALL: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(ALL if len(pointers.shape) else ONE, "=&r,l", [pointers], tl.int32, False, 1)


@triton.jit
def await_stores() -> None:
    """Wait until this thread's earlier stores have been taken."""
    if COMPILED and cuda_capability_geq(7):
        ORDER: tl.constexpr = "release" if cuda_capability_geq(9) else "acq_rel"  # which also empties L1
        tl.inline_asm_elementwise("fence." + ORDER + ".gpu; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)
