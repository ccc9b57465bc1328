"""What the device offers, and launching on it."""

import functools
import threading
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret
# Without this, Triton compiles `device_assert` away.
WITH_ASSERTS = {"debug": True, "sanitize_overflow": False}

# The interpreter patches Triton's globals while a kernel runs.
_launch_lock = threading.Lock() if INTERPRETED else nullcontext()


class Hardware(NamedTuple):
    processors: int
    capability: tuple[int, int]

    @property
    def is_hopper(self) -> bool:
        return self.capability[0] == 9


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":  # the interpreter plays a small Hopper
        return Hardware(3, (9, 0))
    properties = torch.cuda.get_device_properties(device)
    return Hardware(
        properties.multi_processor_count, (0, 0) if torch.version.hip else (properties.major, properties.minor)
    )


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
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


def launch(kernel: triton.JITFunction, device: torch.device, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run `kernel` on `device`, which need not be the current one. An empty grid does nothing."""
    if all(grid):
        with _launch_lock, torch.cuda.device(device.index if device.type == "cuda" else -1):
            kernel.run(*args, grid=grid, warmup=False, **options)


# Triton's own two helpers cost microseconds a call on the host.
def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The smallest power of two that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()
