"""The all-to-all, over whichever backend a group has."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllToAllOptions
from torch.distributed import ProcessGroup, Work

_IN_LINE, _OVERLAPPED = AllToAllOptions(), AllToAllOptions()
_IN_LINE.asyncOp = False  # type: ignore[attr-defined]


def all_to_all(
    group: ProcessGroup, received: Tensor, sent: Tensor, receive: list[int] | None = None,
    send: list[int] | None = None, overlap: bool = False,
) -> Work | None:  # fmt: skip
    """Unless later work is to `overlap` it, NCCL runs it on the current stream, which costs the host less."""
    if not uses_nccl(group, device := sent.device):
        return dist.all_to_all_single(received, sent, receive, send, group=group, async_op=overlap)
    # Straight to the backend: the layers above it cost the host as much as a kernel launch.
    options, backend = _OVERLAPPED if overlap else _IN_LINE, group._get_backend(device)
    work = backend.alltoall_base(received, sent, receive or [], send or [], options)  # type: ignore[attr-defined]
    return work if overlap else None


def uses_nccl(group: ProcessGroup, device: torch.device) -> bool:
    return device.type == "cuda" and (group.name() == "nccl" or "cuda:nccl" in _backends(group))


def usable_device(group: ProcessGroup, device: torch.device) -> torch.device:
    """Where a rank whose input is on `device` can still reach its peers."""
    return torch.device("cuda") if group.name() == "nccl" and device.type != "cuda" else device


def _backends(group: ProcessGroup) -> str:
    try:
        return dist.get_backend_config(group)
    except (TypeError, ValueError):  # a group that torch.distributed did not make
        return ""
