"""Running one job on every rank, under torchrun or in simulation."""

import argparse
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from ep_moe import kernels
from ep_moe.config import MoEConfig, TransportConfig
from ep_moe.simulation import simulate

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Rank(NamedTuple):
    group: ProcessGroup
    device: torch.device
    dtype: torch.dtype
    setting: str  # how the job runs, for its report

    @property
    def is_first(self) -> bool:
        return self.group.rank() == 0

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, on every rank."""
        values = [None] * self.group.size()
        dist.all_gather_object(values, value, group=self.group)
        return values


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def add_placement_arguments(parser: argparse.ArgumentParser) -> Any:
    options = parser.add_argument_group("load balancing")
    options.add_argument(
        "--record-load", type=Path, metavar="FILE", help="write each expert's load, for ep-moe balance"
    )
    options.add_argument("--placement", type=Path, metavar="FILE", help="where the experts go, from ep-moe balance")
    return options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options = parser.add_argument_group("ranks and devices")
    options.add_argument(
        "--ranks", type=positive, metavar="N", help="simulate N ranks in this process (default: torchrun's, or 1)"
    )
    options.add_argument("--device", type=str.lower, choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    options.add_argument("--dtype", type=str.lower, choices=list(DTYPES), help="default: bf16 on a GPU, fp32 on a CPU")
    options.add_argument(
        "--backend", type=str.lower, choices=["auto", "torch", "triton"], default="auto", help="the kernels to use"
    )
    options.add_argument(
        "--share-gpu", action="store_true", help="let several NCCL ranks use one GPU; for debugging, not speed"
    )
    options.add_argument(
        "--timeout",
        type=positive,
        metavar="SECONDS",
        help="how long a rank waits for the others (default: 600)",
    )
    _add_transport_arguments(parser)


def _add_transport_arguments(parser: argparse.ArgumentParser) -> None:
    options = parser.add_argument_group("transport", "These override a config's [transport] table.")
    options.add_argument(
        "--transport",
        dest="kind",
        type=lambda text: text.lower().replace("-", "_"),
        choices=["all_to_all", "static", "peer_memory"],
        help="how tokens travel between ranks (default: all_to_all)",
    )
    options.add_argument(
        "--max-tokens",
        type=positive,
        metavar="N",
        help="the most tokens a rank passes at once (default: what it needs)",
    )
    options.add_argument("--chunks", type=positive, metavar="N", help="pipeline each call in N parts (default: 1)")
    options.add_argument("--fp8-dispatch", dest="fp8", action="store_true", help="send tokens in fp8")


def choose_transport(args: argparse.Namespace, config: MoEConfig | None, tokens: int) -> TransportConfig:
    """The flags, or else the config's settings. `tokens` is the most that a rank of this job will pass at once."""
    base = TransportConfig() if config is None else config.transport
    max_tokens = args.max_tokens or base.max_tokens or tokens
    kind, chunks, fp8 = args.kind or base.kind, args.chunks or base.chunks, args.fp8 or base.fp8
    return TransportConfig(kind, max_tokens, chunks, fp8, args.timeout or base.timeout)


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
    device = _claim_gpu(args.share_gpu) if on_gpu else torch.device("cpu")
    wire = "nccl" if on_gpu else "gloo"
    dist.init_process_group(wire, timeout=timedelta(seconds=timeout), device_id=device if on_gpu else None)
    assert dist.group.WORLD is not None
    status = start(dist.group.WORLD, device, wire)
    dist.barrier()  # torchrun would end rank 0 in mid-report if another rank exited with a failure
    dist.destroy_process_group()  # not after an error: that could wait for the other ranks
    return status


def _claim_gpu(share: bool) -> torch.device:
    local_rank, gpus = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
    if share:
        # NCCL refuses two ranks on one GPU unless it believes that they are on different hosts.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.environ['RANK']}"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
        os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    elif local_ranks > gpus:
        raise RuntimeError(
            f"this node has {local_ranks} ranks and {gpus} GPUs; start fewer, or pass --share-gpu to debug"
        )
    torch.cuda.set_device(local_rank % gpus)
    return torch.device("cuda", local_rank % gpus)
