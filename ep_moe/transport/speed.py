"""Measuring how fast a group's all-to-alls are, which decides whether waves pay."""

import time
import weakref
from dataclasses import dataclass

import torch
from torch.distributed import ProcessGroup

from ep_moe.distributed.collective import gather_objects, start_all_to_all, uses_nccl

_BYTES = 2**25  # Each rank sends this much. Less would time NCCL's latency instead of the link.
_REPEATS = 3


@dataclass
class Speed:
    """All ranks of a group have the same.

    Attributes:
        is_settled: Whether no measurement is still to come.
        bytes_per_second: What the slowest rank sends to the others in an all-to-all, or None if that is not measured.
    """

    is_settled: bool = True
    bytes_per_second: float | None = None


_speeds: "weakref.WeakKeyDictionary[ProcessGroup, Speed]" = weakref.WeakKeyDictionary()


def speed_of(group: ProcessGroup) -> Speed:
    """Only NCCL is measured. gloo's transfers and a CPU's GEMMs take the same cores, so there is little to overlap."""
    if group not in _speeds:
        _speeds[group] = Speed(is_settled=group.size() == 1 or not uses_nccl(group, torch.device("cuda")))
    return _speeds[group]


def measure(speed: Speed, group: ProcessGroup, device: torch.device) -> None:
    """A collective, which settles the `speed`."""
    ranks = group.size()
    sent = torch.zeros(ranks, _BYTES // ranks, dtype=torch.uint8, device=device)
    received = torch.empty_like(sent)
    stream = torch.cuda.current_stream(device)

    def seconds_for(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            start_all_to_all(group, sent, out=received, overlap=False)
        stream.synchronize()
        return (time.perf_counter() - start) / repeats

    seconds_for(1)  # This connects the ranks, and brings them into step.
    slowest = max(gather_objects(seconds_for(_REPEATS), group, device))
    speed.bytes_per_second = sent[1:].nbytes / slowest
    speed.is_settled = True
