"""What the transports with no host sync share: a layout that does not depend on the routing.

Each rank has `share` rows of room for each other rank, and token `t` of a chunk always takes row `t` of them. A
record for every row says which local experts it wants. A row that wants none is idle: no kernel reads or writes it.
"""

from abc import abstractmethod
from typing import Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.config import require_positive
from ep_moe.kernels import Kernels
from ep_moe.kernels.memory import lasting_copy
from ep_moe.kernels.types import BYTE_COUNTERS, Grouping
from ep_moe.placement.layout import Placement
from ep_moe.transport import replicas
from ep_moe.transport.base import Plan, Traffic, Transport
from ep_moe.transport.handshake import Signature


class FixedLayout(Transport):
    def __init__(
        self,
        num_experts: int,
        group: ProcessGroup,
        max_tokens: int,
        *,
        chunks: int = 1,
        fp8: bool = False,
        placement: Placement | None = None,
    ) -> None:
        require_positive(max_tokens=max_tokens)
        super().__init__(num_experts, group, max_tokens, chunks=chunks, fp8=fp8, placement=placement)
        self.share, self.headroom = -(-max_tokens // chunks), group.size()
        self.room = self.share * group.size()
        self._tallies: dict[torch.device, Tensor] = {}

    @abstractmethod
    def exchange_records(
        self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature
    ) -> tuple[Tensor, Tensor]:
        """Agree on the signature. Returns the positions from `address_tokens`, and the records `[2, R, K]` received."""

    def plan(self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature) -> Plan:
        positions, (weight_bits, local_ids) = self.exchange_records(ops, ids, weights, signature)
        grouping = ops.group_by_key(local_ids, self.slots.local_count)._replace(headroom=self.headroom)
        return Plan(grouping, weight_bits.view(weights.dtype), (positions,))

    def empty_plan(self, ids: Tensor, weights: Tensor) -> Plan:
        positions, top_k = ids.new_empty(*ids.shape, dtype=torch.int32), ids.shape[1]
        grouping = Grouping.empty(ids, self.room * top_k, self.room, top_k, self.slots.local_count)
        return Plan(grouping, weights.new_empty(self.room, top_k), (positions,))

    def check(self, ids: Tensor, local_experts: int) -> None:
        super().check(ids, local_experts)
        if self.room * ids.shape[1] >= 2**29:
            raise ValueError(
                f"ranks * max_tokens * top_k / chunks is {self.room * ids.shape[1]}, over the limit of 2**29"
            )

    def finds_bad_ids(self, device: torch.device) -> bool:
        return not self.syncs_anyway(device)  # every rank's sort asserts it

    def sum_replicas(self, gradient: Tensor) -> None:
        self._sent.bytes += replicas.sum_among_all(self.slots, self.group, gradient)

    def syncs_anyway(self, device: torch.device) -> bool:
        return device.type != "cuda"

    def tally(self, device: torch.device) -> Tensor:
        """What only the device can count: assignments, rows, and then counters of the bytes written to peers."""
        if device not in self._tallies:
            self._tallies[device] = lasting_copy(
                torch.zeros(2 + BYTE_COUNTERS, dtype=torch.int64, device=device), device
            )
        return self._tallies[device]

    @property
    def traffic(self) -> Traffic:
        """Syncs with the host."""
        counts = [tally.tolist() for tally in self._tallies.values()]
        return sum((Traffic(assignments, rows, sum(sent)) for assignments, rows, *sent in counts), super().traffic)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        twin = super().__deepcopy__(memo)
        twin._tallies = {}
        return twin
