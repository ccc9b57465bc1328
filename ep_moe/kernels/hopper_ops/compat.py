"""Gluon's operations whose names differ between Triton releases, each under its newest name."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma


def _newest(owner: object, name: str, old_name: str) -> Any:
    return getattr(owner, name if hasattr(owner, name) else old_name)


barrier = _newest(gl, "barrier", "thread_barrier")  # renamed in 3.7
tma_load = _newest(tma, "async_load", "async_copy_global_to_shared")  # in 3.8
tma_store = _newest(tma, "async_store", "async_copy_shared_to_global")  # in 3.8
async_load = _newest(async_copy, "async_load", "async_copy_global_to_shared")  # in 3.8
reinterpret = _newest(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")  # in 3.9
