"""What the device offers, and launching on it."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

INTERPRETED: bool = triton.knobs.runtime.interpret
COMPILED = tl.constexpr(not INTERPRETED)
# Without this, Triton compiles `device_assert` away.
WITH_ASSERTS = {"debug": True, "sanitize_overflow": False}
# Stated, since Triton's defaults change: 3.10 turns fusion off.
_OPTIONS = {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": True}

# The interpreter patches Triton's globals while a kernel runs. And if two threads compile the same kernel, Triton
# keeps one copy and unloads the other, which a CUDA graph may hold.
_launch_lock = threading.Lock()
_launch_hooks = triton.knobs.runtime.launch_enter_hook
_runtime_knobs = triton.knobs.runtime
_compilation_knobs = triton.knobs.compilation
_compiled: dict[tuple[object, ...], tuple[Callable[..., None], Callable[[int], int], int, object, object]] = {}
_variable_positions: dict[object, list[int]] = {}


class Hardware(NamedTuple):
    sms: int
    capability: tuple[int, int]  # zeros for an AMD GPU

    @property
    def is_amd(self) -> bool:
        return self.capability[0] == 0

    @property
    def uses_tma(self) -> bool:
        """True of Hopper and data-centre Blackwell, whose 227 KiB of shared memory also hold the large tiles."""
        return self.capability[0] in (9, 10)


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":  # the interpreter plays a small Hopper
        return Hardware(3, (9, 0))
    properties = torch.cuda.get_device_properties(device)
    return Hardware(
        properties.multi_processor_count, (0, 0) if torch.version.hip else (properties.major, properties.minor)
    )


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
    kernel: triton.JITFunction, device: torch.device, grid: tuple[int, ...], *args: object, **options: int
) -> None:
    """Run `kernel` on `device`, which need not be the current one. An empty grid does nothing.

    From Hopper on, it may start before its predecessor ends, so it must begin with `follow_previous_kernel`.
    """
    if not all(grid):
        return
    # Triton's own dispatch costs several times the launch. So remember what it chose, unless a profiler listens.
    index = device.index
    direct = index is not None and not (INTERPRETED or _launch_hooks.calls) and index == torch._C._cuda_getDevice()
    if direct:
        traits, values = _specialize(kernel, args)
        key = (kernel.fn, index, _runtime_knobs.debug, _compilation_knobs.instrumentation_mode, *traits)
        if options:
            key += tuple(options.items())
        if known := _compiled.get(key):
            run, current_stream, function, metadata, _ = known
            x, y, z = (grid[0], 1, 1) if len(grid) == 1 else (*grid, 1)[:3]
            run(x, y, z, current_stream(index), function, metadata, None, None, None, *values)
            return
    options = _OPTIONS | options
    if hardware(device).capability[0] >= 9:
        options["launch_pdl"] = True
    elif hardware(device).is_amd:  # its backend has no register cap, and deeper pipelines pass 64 KiB of shared memory
        options.pop("maxnreg", None)
        options["num_stages"] = min(options["num_stages"], 2)
    with _launch_lock, torch.cuda.device(-1 if index is None else index):
        compiled = kernel.run(*args, grid=grid, warmup=False, **options)
    if direct:
        current_stream = triton.runtime.driver.active.get_current_stream
        # The function's handle is valid only while `compiled` lives, and the key names each layout by its identity.
        kept_alive = compiled, [getattr(arg, "layout", None) for arg in args]
        _compiled[key] = compiled.run, current_stream, compiled.function, compiled.packed_metadata, kept_alive


def _specialize(kernel: triton.JITFunction, args: tuple[Any, ...]) -> tuple[list[object], list[object]]:
    """All that Triton compiles a kernel for in each argument, and the arguments with addresses for tensors."""
    traits, values = [*args], [*args]
    if (positions := _variable_positions.get(kernel.fn)) is None:
        positions = _variable_positions[kernel.fn] = [p.num for p in kernel.params if not p.is_constexpr]
    for i in positions:
        if (arg := args[i]) is None:
            continue
        if type(arg) is int:
            if -(2**31) <= arg < 2**31:
                traits[i] = "one" if arg == 1 else arg % 16 == 0
            else:
                traits[i] = "wide", arg % 16 == 0, arg < 2**63
        elif isinstance(arg, Tensor):
            values[i] = address = arg.data_ptr()
            traits[i] = (arg.dtype, "unaligned") if address % 16 else arg.dtype
        else:  # a TMA descriptor. Gluon's have a layout, which is a constant and slow to hash.
            traits[i] = arg.base.dtype, id(getattr(arg, "layout", None)), *arg.block_shape
    if torch.version.hip:
        traits += _amd_traits(args)
    return traits, values


def _amd_traits(args: tuple[Any, ...]) -> list[str]:
    """Triton's AMD backend has rules of its own, such as 32-bit offsets into a storage of under 2 GiB."""
    from triton.backends.amd.compiler import HIPBackend

    return [HIPBackend.get_tensor_specialization(arg, align=True) for arg in args if isinstance(arg, Tensor)]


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


# Triton's own two helpers cost microseconds a call on the host.
def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The smallest power of two that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()
