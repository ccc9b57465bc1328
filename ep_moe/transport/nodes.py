"""Finding which ranks of a group share a machine."""

import functools
import hashlib
import itertools
import logging
import os
import socket
import struct
from collections.abc import Hashable, Sequence

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from ep_moe.transport import handshake
from ep_moe.transport.collective import usable_device

_LAUNCHERS = (  # the count of nodes, this one's number, its count of ranks, and this rank's number on it
    ("GROUP_WORLD_SIZE", "GROUP_RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK"),  # torchrun
    ("CROSS_SIZE", "CROSS_RANK", "LOCAL_SIZE", "LOCAL_RANK"),  # deepspeed
)


def find_ranks_per_node(group: ProcessGroup) -> int:
    """A collective. Raises on every rank unless the nodes are equal runs of consecutive ranks."""
    # Containers on two machines may have one host name, but not one of torchrun's node ranks too.
    name = f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}"
    digest = struct.unpack("<2i", hashlib.blake2b(name.encode(), digest_size=8).digest())
    device = usable_device(group, torch.device("cpu"))
    words = torch.tensor([*digest, *[0] * (handshake.WORDS - 2)], dtype=torch.int32, device=device)
    nodes = [tuple(header[:2]) for header in handshake.exchange(group, words).tolist()]
    return _equal_size(nodes)


def launched_ranks_per_node(group: ProcessGroup) -> int | None:
    """From the launcher's variables, if they show equal runs of consecutive ranks. No collective, so that ranks may
    build their layers in turn."""
    found = [[int(os.environ[name]) for name in names] for names in _LAUNCHERS if set(names) <= set(os.environ)]
    if not found or group.name() == "simulated":
        return None
    (nodes, node, size, local_rank), world = found[0], dist.get_world_size()
    if nodes * size != world or node * size + local_rank != dist.get_rank():
        if nodes > 2 and world % nodes == 0:  # a node of the mean size cannot tell
            _warn_of_unequal_nodes()
        return None
    try:
        return _equal_size([rank // size for rank in dist.get_process_group_ranks(group)])
    except ValueError:
        return None


def _equal_size(nodes: Sequence[Hashable]) -> int:
    sizes = [len(list(run)) for _, run in itertools.groupby(nodes)]
    if len(sizes) > len(set(nodes)):
        raise ValueError("a node's ranks are not consecutive in this group; number them node by node, or use AllToAll")
    if len(set(sizes)) > 1:
        raise ValueError(f"the group's nodes are of unequal size, with {sizes} ranks; use AllToAll")
    return sizes[0]


@functools.cache
def _warn_of_unequal_nodes() -> None:
    logging.getLogger("ep_moe").warning(
        "The nodes are of unequal size, so the ranks may not choose the same transport; name the all_to_all transport"
    )
