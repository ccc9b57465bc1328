"""Running one job on every rank, under torchrun or in simulation."""

import argparse
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from ep_moe import kernels
from ep_moe.cli.options import DTYPES
from ep_moe.config import TransportConfig
from ep_moe.distributed.ranks import Ranks
from ep_moe.simulation import simulate

Value = TypeVar("Value")


class Rank(NamedTuple):
    group: ProcessGroup
    device: torch.device
    dtype: torch.dtype
    setting: str  # This says how the job runs, for its report.

    @property
    def is_first(self) -> bool:
        return self.group.rank() == 0

    def say(self, line: str) -> None:
        """Print it once for all ranks."""
        if self.is_first:
            print(line, flush=True)

    @property
    def ranks(self) -> Ranks:
        return Ranks(self.group)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's `value`, on every rank."""
        return self.ranks.on_each(lambda: value)


def run_on_ranks(job: Callable[[Rank], int], args: argparse.Namespace) -> int:
    """Run `job` on this process's ranks, and return the worst exit status."""
    if args.device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("--device cuda was given, but torch sees no GPU")
    on_gpu = args.device != "cpu" and torch.cuda.is_available()
    dtype = DTYPES[args.dtype or ("bf16" if on_gpu else "fp32")]
    timeout = args.timeout or TransportConfig.timeout

    def start(group: ProcessGroup, device: torch.device, wire: str) -> int:
        backend = kernels.select(args.backend, device, dtype).NAME
        ranks = f"{group.size()} rank{'s' * (group.size() > 1)}"
        return job(Rank(group, device, dtype, f"{ranks} ({wire}), {device.type}, {str(dtype)[6:]}, {backend} kernels"))

    if "RANK" not in os.environ:
        device = torch.device("cuda:0" if on_gpu else "cpu")
        return max(simulate(lambda group: start(group, device, "simulated gloo"), args.ranks or 1, timeout=timeout))
    if args.ranks is not None:
        raise ValueError("--ranks simulates ranks in one process; leave it out under torchrun")
    device = claim_gpu(args.share_gpu) if on_gpu else torch.device("cpu")
    wire = "nccl" if on_gpu else "gloo"
    dist.init_process_group(wire, timeout=timedelta(seconds=timeout), device_id=device if on_gpu else None)
    assert dist.group.WORLD is not None
    status = start(dist.group.WORLD, device, wire)
    dist.barrier()  # torchrun would end rank 0 in mid-report if another rank exited with a failure.
    dist.destroy_process_group()  # An error skips this, which could wait for the other ranks.
    return status


def claim_gpu(share: bool) -> torch.device:
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    gpus = torch.cuda.device_count()
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
    # A scheduler may show each rank its own GPU alone. If that is the same one for two, NCCL says so.
    may_be_own = gpus == 1 and "CUDA_VISIBLE_DEVICES" in os.environ
    if share:
        # NCCL refuses two ranks on one GPU unless it believes that they are on different hosts.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.environ['RANK']}"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
        os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    elif local_ranks > gpus and not may_be_own:
        raise RuntimeError(
            f"this node has {local_ranks} ranks and {gpus} GPUs; start fewer, or pass --share-gpu to debug"
        )
    torch.cuda.set_device(local_rank % gpus)
    return torch.device("cuda", local_rank % gpus)
