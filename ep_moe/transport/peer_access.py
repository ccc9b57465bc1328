"""Whether the ranks of a group may write into each other's memory, and why not."""

import importlib.util
import os

import torch
from torch.distributed import ProcessGroup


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


def unreachable_reason(places: list[tuple[str, int, str]]) -> str | None:
    """Why ranks cannot map each other's memory, from each one's host, device index and GPU's UUID."""
    hosts, indices, gpus = map(set, zip(*places, strict=True))
    if len(hosts) > 1:
        return f"its ranks are on {len(hosts)} machines"
    if len(indices) < len(gpus):
        return "each rank sees only its own GPU; give them all one CUDA_VISIBLE_DEVICES, or Slurm's --gpus-per-node"
    return None


def lost_write_reason(writer: int, reader: int) -> str:
    return (
        f"what rank {writer} wrote into rank {reader}'s memory did not arrive, as on PCIe boards with ACS or an IOMMU "
        "switched on; switch those off, or set NCCL_P2P_DISABLE=1"
    )
