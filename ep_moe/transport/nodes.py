"""Finding which ranks of a group share a machine."""

import hashlib
import itertools
import os
import socket
import struct
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from ep_moe.distributed.collective import usable_device
from ep_moe.transport import header


class _Launch(NamedTuple):
    """What a launcher tells each rank of the nodes."""

    nodes: int
    ranks_here: int
    local_rank: int


# Each launcher puts the fields of a `_Launch` in these variables.
_LAUNCHERS = (
    ("GROUP_WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_RANK"),  # torchrun
    ("CROSS_SIZE", "LOCAL_SIZE", "LOCAL_RANK"),  # deepspeed
)


def find_ranks_per_node(group: ProcessGroup) -> int:
    """A collective. Raises on every rank unless the nodes are equal runs of consecutive ranks."""
    # Containers on two machines may have one host name, but not one of torchrun's node ranks too.
    name = f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}"
    digest = struct.unpack("<2i", hashlib.blake2b(name.encode(), digest_size=8).digest())
    device = usable_device(group, torch.device("cpu"))
    sent = torch.tensor([*digest, *[0] * (header.WORDS - 2)], dtype=torch.int32, device=device)
    nodes = [tuple(words[:2]) for words in header.exchange(group, sent).tolist()]
    return _equal_size(nodes)


def launched_ranks_per_node(group: ProcessGroup) -> int | None:
    """From the launcher's variables, if the group has equal runs of consecutive ranks on its nodes.

    It is no collective, so that ranks may build their layers in turn, and yet all ranks must get the same answer. Each
    knows only its own node's size, and among three or more nodes, one of the mean size cannot tell that the others
    differ. So all go by the mean there. A transport is right for any size, and only its traffic depends on it.
    """
    launch = _read_launch(group)
    if launch is None:
        return None
    mean_size, left_over = divmod(dist.get_world_size(), launch.nodes)
    if left_over or (launch.nodes <= 2 and launch.ranks_here != mean_size):
        return None
    try:
        return _equal_size([rank // mean_size for rank in dist.get_process_group_ranks(group)])
    except ValueError:
        return None


def spans_launched_nodes(group: ProcessGroup) -> bool:
    """Whether the launcher's variables show that some rank of `group` is on another node. It is no collective."""
    launch = _read_launch(group)
    if launch is None or launch.nodes == 1:
        return False
    try:
        ranks = dist.get_process_group_ranks(group)
    except (KeyError, ValueError):  # torch.distributed did not make this group.
        return False
    first_here = dist.get_rank() - launch.local_rank
    return any(not 0 <= rank - first_here < launch.ranks_here for rank in ranks)


def _read_launch(group: ProcessGroup) -> _Launch | None:
    if group.name() == "simulated" or not dist.is_initialized():
        return None
    for names in _LAUNCHERS:
        if all(name in os.environ for name in names):
            return _Launch(*(int(os.environ[name]) for name in names))
    return None


def _equal_size(nodes: Sequence[Hashable]) -> int:
    sizes = [len(list(run)) for _, run in itertools.groupby(nodes)]
    if len(sizes) > len(set(nodes)):
        raise ValueError("a node's ranks are not consecutive in this group; number them node by node, or use AllToAll")
    if len(set(sizes)) > 1:
        raise ValueError(f"the group's nodes are of unequal size, with {sizes} ranks; use AllToAll")
    return sizes[0]
