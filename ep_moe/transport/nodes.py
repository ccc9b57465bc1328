"""Finding which ranks of a group share a machine."""

import hashlib
import itertools
import os
import socket
import struct

import torch
from torch.distributed import ProcessGroup

from ep_moe.transport import handshake


def find_ranks_per_node(group: ProcessGroup) -> int:
    """A collective. Raises on every rank unless the nodes are equal runs of consecutive ranks."""
    # Containers on two machines may have one host name, but not one of torchrun's node ranks too.
    name = f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}"
    digest = struct.unpack("<2i", hashlib.blake2b(name.encode(), digest_size=8).digest())
    device = handshake.usable_device(group, torch.device("cpu"))
    words = torch.tensor([*digest, *[0] * (handshake.WORDS - 2)], dtype=torch.int32, device=device)
    nodes = [tuple(header[:2]) for header in handshake.exchange(group, words).tolist()]
    sizes = [len(list(run)) for _, run in itertools.groupby(nodes)]
    if len(sizes) > len(set(nodes)):
        raise ValueError("a node's ranks are not consecutive in this group; number them node by node, or use AllToAll")
    if len(set(sizes)) > 1:
        raise ValueError(f"the group's nodes are of unequal size, with {sizes} ranks; use AllToAll")
    return sizes[0]
