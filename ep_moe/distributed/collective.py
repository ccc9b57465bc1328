"""Collectives over whichever backend a group has."""

import contextlib
import functools
import weakref
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.distributed.pending import Transfer

Value = TypeVar("Value")

# The NCCL backend's own all-to-all is private, so it is called only on the releases of torch where that has run.
_CALLS_NCCL_DIRECTLY = torch.__version__.startswith("2.11.")
_NCCL_TIMEOUT = 600.0  # This is torch's default.
_nccl_backends: weakref.WeakKeyDictionary[ProcessGroup, Any] = weakref.WeakKeyDictionary()


def start_all_to_all(
    group: ProcessGroup,
    items: Tensor,
    send: list[int] | None = None,
    receive: list[int] | None = None,
    out: Tensor | None = None,
    overlap: bool = True,
) -> Transfer:
    """Send each rank its number of `items`, or an equal share.

    Unless later work is to `overlap` the transfer, NCCL runs it on the current stream, which costs the host less.
    """
    items = items.contiguous()
    if out is None:
        length, *shape = items.shape
        out = items.new_empty(length if receive is None else sum(receive), *shape)
    backend = _nccl_backend(group) if _CALLS_NCCL_DIRECTLY and items.is_cuda else None
    if backend is None:
        return Transfer(out, dist.all_to_all_single(out, items, receive, send, group=group, async_op=overlap))
    # The layers above the backend cost the host as much as a kernel launch.
    work = backend.alltoall_base(out, items, receive or [], send or [], _options(overlap))
    return Transfer(out, work if overlap else None)


def _nccl_backend(group: ProcessGroup) -> Any:
    """None if the group has another backend for GPUs."""
    try:
        return _nccl_backends[group]
    except KeyError:
        gpu = torch.device("cuda")
        backend = _nccl_backends[group] = group._get_backend(gpu) if uses_nccl(group, gpu) else None
        return backend


@functools.cache
def _options(overlap: bool) -> object:
    options: Any = torch._C._distributed_c10d.AllToAllOptions()
    options.asyncOp = overlap
    return options


def gather_objects(value: Value, group: ProcessGroup | None, device: torch.device) -> list[Value]:
    """Every rank's `value`, on every rank. NCCL carries it on `device`."""
    values = [value] * dist.get_world_size(group)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        dist.all_gather_object(values, value, group=group)
    return values


def timeout_of(group: ProcessGroup, device: torch.device) -> float:
    """The seconds that the group's collectives wait for a rank. torch has no public way to read that."""
    try:
        return group._get_backend(device).options._timeout.total_seconds()  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):
        return _NCCL_TIMEOUT


def require_group(group: object) -> None:
    if not isinstance(group, ProcessGroup):
        raise TypeError(f"group must be a process group, such as torch.distributed.group.WORLD, not {group!r}")


def uses_nccl(group: ProcessGroup, device: torch.device) -> bool:
    return device.type == "cuda" and (group.name() == "nccl" or "cuda:nccl" in _backends(group))


def takes_cpu_tensors(group: ProcessGroup) -> bool:
    """torch names a group "nccl" even if it has gloo for the CPU too."""
    return group.name() != "nccl" or "cpu:" in _backends(group)


def usable_device(group: ProcessGroup, device: torch.device) -> torch.device:
    """Where a rank whose input is on `device` can still reach its peers."""
    return device if device.type == "cuda" or takes_cpu_tensors(group) else torch.device("cuda")


def _backends(group: ProcessGroup) -> str:
    try:
        return dist.get_backend_config(group)
    except (TypeError, ValueError):  # torch.distributed did not make this group.
        return ""
