"""What the transports with no host sync share: a layout that does not depend on the routing.

Each rank has `share` rows of room for each other rank, and token `t` of a chunk always takes row `t` of them. A
record for every row says which local experts it wants. A row that wants none is idle: no kernel reads or writes it.
"""

import math
from abc import abstractmethod
from typing import Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.config import WaveCount, require_imbalance, require_positive
from ep_moe.kernels import Kernels
from ep_moe.kernels.memory import lasting_copy
from ep_moe.kernels.types import BYTE_COUNTERS, Grouping
from ep_moe.layout import replicas
from ep_moe.layout.placement import Placement
from ep_moe.transport import handshake
from ep_moe.transport.base import Plan, Traffic, Transport
from ep_moe.transport.handshake import Refusal, Signature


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
        waves: WaveCount = "auto",
        max_imbalance: float | None = None,
    ) -> None:
        require_positive(max_tokens=max_tokens)
        require_imbalance(max_imbalance)
        super().__init__(num_experts, group, max_tokens, chunks=chunks, fp8=fp8, placement=placement, waves=waves)
        self.share, ranks = -(-max_tokens // chunks), group.size()
        self.room, self.headroom = self.share * ranks, ranks
        fullest = ranks * self.slots.most_on_a_rank / self.slots.count  # 1 unless the ranks hold unequal numbers
        if max_imbalance is not None and max_imbalance * fullest < ranks:
            self.max_imbalance, self.headroom = max_imbalance, max_imbalance * fullest
        self.key += f" {self.max_imbalance}"
        self._tallies: dict[torch.device, Tensor] = {}

    @abstractmethod
    def exchange_records(
        self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature
    ) -> tuple[Tensor, Tensor]:
        """Agree on the signature. Returns the positions from `address_tokens`, and the records `[2, R, K]` received."""

    def share_for(self, signature: Signature) -> int:
        return self.share * signature.top_k if signature.invariant else self.share

    def share_of(self, plan: Plan) -> int:
        return plan.weights.shape[0] // self.slots.world_size

    def plan(self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature) -> Plan:
        positions, (weight_bits, local_ids) = self.exchange_records(ops, ids, weights, signature)
        grouping = ops.group_by_key(local_ids, self.slots.local_count)._replace(headroom=self.headroom)
        if self.max_imbalance is not None:
            capacity = self._capacity(signature.top_k)
            self._require_balance(ops, grouping.offsets[-1:], capacity)
            grouping = grouping._replace(slots=grouping.assignments[:capacity].clone())
        extras = [positions]
        if self.needs_sections(signature):
            extras.append(ops.find_sections(ids, self.slots.homes(ids.device), self.slots.section_size))
        return Plan(grouping, weight_bits.view(weights.dtype), tuple(extras))

    def empty_plan(self, ids: Tensor, weights: Tensor) -> Plan:
        positions, top_k = ids.new_empty(*ids.shape, dtype=torch.int32), ids.shape[1]
        grouping = Grouping.empty(ids, self._capacity(top_k), self.room, top_k, self.slots.local_count)
        sections = [positions.new_empty(2, *ids.shape)] if self.most_waves > 1 else []
        return Plan(grouping, weights.new_empty(self.room, top_k), (positions, *sections))

    def _capacity(self, top_k: int) -> int:
        """The assignments that a rank has room for."""
        return math.ceil(self.share * top_k * self.headroom)

    def _require_balance(self, ops: Kernels, load: Tensor, capacity: int) -> None:
        """On every rank, before any GEMM would write past its buffer."""
        is_over = self.gather((load > capacity).int())
        complaint = (
            f"got more than the {capacity} assignments that max_imbalance={self.max_imbalance} leaves room for; "
            "raise that bound, or balance the load"
        )
        if not self.syncs_anyway(load.device):
            ops.assert_agreement(handshake.constant((0,), load.device), is_over, (complaint,))
        elif is_over.any():
            raise Refusal(f"rank {int(is_over.argmax())} {complaint}")

    def check(self, ids: Tensor, local_experts: int) -> None:
        super().check(ids, local_experts)
        if self.room * ids.shape[1] >= 2**29:
            raise ValueError(
                f"ranks * max_tokens * top_k / chunks is {self.room * ids.shape[1]}, over the limit of 2**29"
            )

    def check_assignments(self, ids: Tensor) -> None:
        """`share_for` makes room for them."""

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
