"""Mapping the memory of a group's ranks into each other's processes, or finding why that cannot be done."""

import importlib.util
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.kernels.memory import outside_graphs

Result = TypeVar("Result")
Gather = Callable[[Any], list[Any]]  # This is a collective that gives every rank's value.


class NoPeerAccess(RuntimeError):
    """`PeerMemory` cannot run on a group."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"PeerMemory has no symmetric memory to use: {self.reason}. "
            "StaticAllToAll works the same way over NCCL or gloo"
        )


def unsupported_reason(group: ProcessGroup) -> str | None:
    """Why `group` cannot have symmetric memory, as far as one rank can tell."""
    if not torch.cuda.is_available() or torch.version.hip:
        return "torch sees no NVIDIA GPU"
    if group.name() == "simulated":
        return "simulated ranks share one process"
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    return switched_off_reason()


def switched_off_reason() -> str | None:
    """Users switch off NCCL's peer access on boards that offer it and then lose the writes."""
    if os.environ.get("NCCL_P2P_DISABLE", "").strip() == "1":
        return "NCCL_P2P_DISABLE=1 switches off peer access"
    level = os.environ.get("NCCL_P2P_LEVEL", "").strip()
    if level.upper() in ("LOC", "0"):
        return f"NCCL_P2P_LEVEL={level} switches off peer access"
    return None


def require_reachable(gather: Gather, device: torch.device) -> None:
    """Raise on all ranks unless they can map each other's memory."""
    place = socket.gethostname(), device.index, str(torch.cuda.get_device_properties(device).uuid)
    reason = unreachable_reason(gather(place))
    if reason is not None:
        raise NoPeerAccess(reason)


def unreachable_reason(places: list[tuple[str, int, str]]) -> str | None:
    """Why ranks cannot map each other's memory, from each one's host, device index and GPU's UUID."""
    hosts, indices, gpus = map(set, zip(*places, strict=True))
    if len(hosts) > 1:
        return f"its ranks are on {len(hosts)} machines"
    if len(indices) < len(gpus):
        return "each rank sees only its own GPU; give them all one CUDA_VISIBLE_DEVICES, or Slurm's --gpus-per-node"
    return None


def allocate(size: int, device: torch.device) -> Tensor:
    """That many zero bytes of symmetric memory."""
    with _failure_as_no_access():
        from torch.distributed import _symmetric_memory

        mine = _symmetric_memory.empty(size, dtype=torch.uint8, device=device).zero_()
    torch.cuda.synchronize(device)  # A peer may write as soon as it has the address.
    return mine


def map_peers(mine: Tensor, group: ProcessGroup | None) -> tuple[Tensor, ...]:
    """A collective. Returns every rank's result of `allocate`."""
    assert group is not None
    with _failure_as_no_access():
        from torch.distributed import _symmetric_memory

        with outside_graphs(mine.device):  # The handle keeps tables of addresses.
            handle = _symmetric_memory.rendezvous(mine, group)
        ranks = range(group.size())
        return tuple(mine if r == group.rank() else handle.get_remote_tensor(r, mine.shape, mine.dtype) for r in ranks)


@contextmanager
def _failure_as_no_access() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:  # That says nothing about peer access, and a later call may find the memory.
        raise
    # torch's symmetric memory is private and has no public counterpart, so a release may have changed it.
    except (RuntimeError, ImportError, AttributeError, TypeError) as error:
        raise NoPeerAccess(str(error).partition("\n")[0]) from error


def on_every_rank(gather: Gather, step: Callable[[], Result]) -> Result:
    """The result of `step`. If that raises `NoPeerAccess` on any rank, this does on all."""
    failure = None
    try:
        result = step()
    except NoPeerAccess as error:
        failure = error
    for reason in gather(None if failure is None else failure.reason):
        if reason is not None:
            raise NoPeerAccess(reason) from failure
    return result


def lost_write_reason(writer: int, reader: int) -> str:
    return (
        f"what rank {writer} wrote into rank {reader}'s memory did not arrive, as on PCIe boards with ACS or an IOMMU "
        "switched on; switch those off, or set NCCL_P2P_DISABLE=1"
    )
