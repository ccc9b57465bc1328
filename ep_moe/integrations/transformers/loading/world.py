"""Setting up `torch.distributed`, since an ordinary Trainer script loads its model before anything else has."""

import atexit
import functools
import os
import time
from typing import Any

import torch
import torch.distributed as dist

_EXIT_PAUSE_SECONDS = 0.1


def all_ranks() -> Any:
    if not dist.is_initialized():
        local_rank = dist.get_node_local_rank(fallback_rank=-1)
        if local_rank < 0:  # No launcher has started this process.
            dist.init_process_group(choose_backend(), store=dist.HashStore(), rank=0, world_size=1)
        else:
            if torch.cuda.is_available():
                torch.cuda.set_device(local_rank % torch.cuda.device_count())
            dist.init_process_group(choose_backend())
    if dist.get_world_size() > 1:
        _pause_at_exit()
    return dist.group.WORLD


@functools.cache
def _pause_at_exit() -> None:
    """A script often ends with an export, whose last step is a collective.

    gloo's threads then still need the GIL, to free that collective's tensors. If Python has begun to shut down by the
    time that they get it, the process aborts. `destroy_process_group` does not stop them while a model holds the group.
    """
    atexit.register(time.sleep, _EXIT_PAUSE_SECONDS)


def choose_backend() -> str:
    """NCCL for GPUs, with gloo for CPU tensors where its ranks are sure to find each other.

    gloo listens on the address of the machine's own name, which is often loopback, and connects all ranks at once.
    """
    if not (torch.cuda.is_available() and dist.is_nccl_available()):
        return "gloo"
    is_one_machine = os.environ.get("WORLD_SIZE", "1") == os.environ.get("LOCAL_WORLD_SIZE", "1")
    return "cpu:gloo,cuda:nccl" if is_one_machine or "GLOO_SOCKET_IFNAME" in os.environ else "nccl"
