"""Several real gloo ranks in one process."""

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from ep_moe.config import require_at_most
from ep_moe.simulation.scheduler import Scheduler
from ep_moe.simulation.world import close_groups, isolated_ranks, join_world

Result = TypeVar("Result")
MOST_RANKS = 1024
_GRACE_SECONDS = 1.0  # A failed run waits this long for the other ranks to unwind.


def simulate(fn: Callable[[ProcessGroup], Result], world_size: int, *, timeout: float = 300.0) -> list[Result]:
    """Call `fn(group)` on `world_size` ranks, each a thread with a real gloo group, and return their results.

    Inside `fn`, `torch.distributed` works as it does under torchrun, and each rank has its own torch random
    state, which starts as a copy of the caller's. Ranks do not inherit `no_grad` or autocast.

    An exception on a rank is raised here, with its traceback and rank. Collectives that do not match raise
    RuntimeError. `timeout` is in seconds, and bounds only what cannot be checked: point-to-point messages.
    """
    require_at_most(MOST_RANKS, world_size=world_size)
    scheduler = Scheduler(world_size)
    store = dist.HashStore()
    threads_per_rank = torch.get_num_threads()
    results: dict[int, Result] = {}

    def run_rank(rank: int) -> None:
        torch.set_num_threads(threads_per_rank)
        # Otherwise all ranks' GPU backward passes would queue on one thread, and wait there for each other.
        with torch.autograd.set_multithreading_enabled(False), scheduler.running(rank):
            results[rank] = fn(join_world(scheduler, store, rank, timedelta(seconds=timeout)))
        close_groups()

    threads = [
        threading.Thread(target=run_rank, args=(rank,), name=f"rank {rank}", daemon=True) for rank in range(world_size)
    ]
    with isolated_ranks(world_size), scheduler.own_random_states():
        for thread in threads:
            thread.start()
        failure = scheduler.supervise()
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in threads:
            thread.join(None if failure is None else max(deadline - time.monotonic(), 0))
    if failure is not None:
        raise failure
    return [results[rank] for rank in range(world_size)]
