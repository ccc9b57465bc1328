"""The all-to-all, over whichever backend a group has."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, Work

# The NCCL backend's own all-to-all is private, so it is called only on the releases of torch where that has run.
_CALLS_NCCL_DIRECTLY = torch.__version__.startswith("2.11.")


def all_to_all(
    group: ProcessGroup, received: Tensor, sent: Tensor, receive: list[int] | None = None,
    send: list[int] | None = None, overlap: bool = False,
) -> Work | None:  # fmt: skip
    """Unless later work is to `overlap` it, NCCL runs it on the current stream, which costs the host less."""
    device = sent.device
    if not (_CALLS_NCCL_DIRECTLY and uses_nccl(group, device)):
        return dist.all_to_all_single(received, sent, receive, send, group=group, async_op=overlap)
    # The layers above the backend cost the host as much as a kernel launch.
    backend: Any = group._get_backend(device)
    work = backend.alltoall_base(received, sent, receive or [], send or [], _options(overlap))
    return work if overlap else None


@functools.cache
def _options(overlap: bool) -> object:
    options: Any = torch._C._distributed_c10d.AllToAllOptions()
    options.asyncOp = overlap
    return options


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
    except (TypeError, ValueError):  # a group that torch.distributed did not make
        return ""
