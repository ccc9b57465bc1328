"""Counting what a rank sends and computes."""

import copy
import operator
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from ep_moe.kernels.memory import lasting_copy
from ep_moe.kernels.types import BYTE_COUNTERS


@dataclass
class Traffic:
    """Running totals of what this rank has sent and computed.

    Attributes:
        assignments: The (token, expert) pairs that it dispatched.
        rows: The rows that carried them, including those that stayed on this rank.
        bytes: The rows and records that went to other ranks, in dispatch, combine and their backward.
        cross_node_rows: The rows that `TwoLevelAllToAll` dispatched to another node.
        computed: The assignments, of any rank's tokens, that this rank's GEMMs have run in a forward.
    """

    assignments: int = 0
    rows: int = 0
    bytes: int = 0
    cross_node_rows: int = 0
    computed: int = 0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*map(operator.add, astuple(self), astuple(other)))

    def __sub__(self, other: "Traffic") -> "Traffic":
        return Traffic(*map(operator.sub, astuple(self), astuple(other)))


class TrafficCounter:
    """The host counts in `on_host`. A transport with no host sync has its kernels count in a `tally`."""

    def __init__(self) -> None:
        self.on_host = Traffic()
        self._tallies: dict[torch.device, Tensor] = {}
        self._computed: dict[torch.device, Tensor] = {}

    def tally(self, device: torch.device) -> Tensor:
        """The assignments, the rows, and then the `byte_counters`."""
        if device not in self._tallies:
            zeros = torch.zeros(2 + BYTE_COUNTERS, dtype=torch.int64, device=device)
            self._tallies[device] = lasting_copy(zeros, device)
        return self._tallies[device]

    def byte_counters(self, device: torch.device) -> Tensor:
        return self.tally(device)[2:]

    def add_computed(self, assignments: Tensor) -> None:
        device = assignments.device
        if device not in self._computed:
            self._computed[device] = lasting_copy(torch.zeros((), dtype=torch.int64, device=device), device)
        self._computed[device].add_(assignments)

    def total(self) -> Traffic:
        """Syncs with the host if a device has counted."""
        total = copy.copy(self.on_host)
        for tally in self._tallies.values():
            assignments, rows, *sent = tally.tolist()
            total += Traffic(assignments, rows, sum(sent))
        total.computed += sum(map(int, self._computed.values()))
        return total
