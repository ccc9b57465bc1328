"""What the transports with no host sync share: buffers whose layout does not depend on the routing.

Each rank has `share` rows of room for each other rank, and token `t` of a chunk always takes row `t` of them. A
record for every row says which local experts it wants. A row that wants none is idle: no kernel reads or writes it.
"""

import math
from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.config import Borrow, WaveCount, require_imbalance, require_positive
from ep_moe.kernels import Kernels
from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.types import Grouping
from ep_moe.layout.placement import Placement
from ep_moe.transport.base import Plan, Transport
from ep_moe.transport.constants import constant
from ep_moe.transport.exchange import needs_sections
from ep_moe.transport.handshake import Handshake
from ep_moe.transport.header import Refusal, Signature


class FixedRoutes(NamedTuple):
    """The extras of these transports' plans."""

    positions: Tensor  # [T, K] each token's row in the send buffer, once for each rank and otherwise -1
    sections: Tensor | None = None  # [2, T, K] from `find_sections`, in a plan that may run in waves


class DeviceHandshake(Handshake):
    """On a GPU, the ranks' headers are compared by a kernel, which asserts if they differ."""

    def syncs_anyway(self, device: torch.device) -> bool:
        """Whether the host may as well compare, and raise an error that leaves the process alive."""
        return device.type != "cuda"

    def finds_bad_ids(self, device: torch.device) -> bool:
        return not self.syncs_anyway(device)  # Every rank's sort asserts that the ids are in range.


class FixedSizeTransport(Transport):
    extras_type = FixedRoutes
    handshake: DeviceHandshake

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
        borrow: Borrow = "auto",
    ) -> None:
        require_positive(max_tokens=max_tokens)
        require_imbalance(max_imbalance)
        super().__init__(
            num_experts, group, max_tokens, chunks=chunks, fp8=fp8, placement=placement, waves=waves, borrow=borrow
        )
        self.layout.has_static_shapes = True
        ranks = group.size()
        self.share = cdiv(max_tokens, chunks)
        self.room = self.share * ranks
        self.headroom = ranks
        fullest = ranks * self.slots.most_on_a_rank / self.slots.count  # This is 1 if all ranks hold equally many.
        if max_imbalance is not None and max_imbalance * fullest < ranks:
            self.max_imbalance = max_imbalance
            self.headroom = max_imbalance * fullest
        self.key += f" {self.max_imbalance}"

    @abstractmethod
    def exchange_records(
        self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature
    ) -> tuple[Tensor, Tensor]:
        """Agree on the signature. Returns the positions from `address_tokens`, and the records `[2, R, K]` received."""

    def share_for(self, signature: Signature) -> int:
        """The rows of room for each rank. In an invariant call, each assignment needs one."""
        return self.share * signature.top_k if signature.invariant else self.share

    def share_of(self, plan: Plan[FixedRoutes]) -> int:
        return plan.weights.shape[0] // self.slots.world_size

    def check(self, ids: Tensor, invariant: bool) -> None:
        super().check(ids, invariant=False)  # `share_for` makes room for an invariant call.
        assignments = self.room * ids.shape[1]
        if assignments >= 2**29:
            raise ValueError(f"ranks * max_tokens * top_k / chunks is {assignments}, over the limit of 2**29")

    def plan(self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature) -> Plan[FixedRoutes]:
        positions, (weight_bits, local_ids) = self.exchange_records(ops, ids, weights, signature)
        assignments, arrived_positions, offsets, _ = ops.group_by_key(local_ids, self.slots.local_count)
        if self.max_imbalance is not None:
            capacity = self._capacity(signature.top_k)
            self._require_balance(ops, offsets[-1:], capacity)
            assignments = assignments[:capacity].clone()
        self.counter.add_computed(offsets[-1])
        sections = None
        if needs_sections(signature, self.most_waves):
            sections = ops.find_sections(ids, self.slots.homes[ids.device], self.slots.section_size)
        grouping = Grouping(assignments, arrived_positions, offsets, self.headroom)
        return Plan(grouping, weight_bits.view(weights.dtype), FixedRoutes(positions, sections))

    def empty_plan(self, ids: Tensor, weights: Tensor) -> Plan[FixedRoutes]:
        top_k = ids.shape[1]
        positions = ids.new_empty(*ids.shape, dtype=torch.int32)
        sections = positions.new_empty(2, *ids.shape) if self.most_waves > 1 else None
        grouping = Grouping.empty(ids, self._capacity(top_k), self.room, top_k, self.slots.local_count)
        return Plan(grouping, weights.new_empty(self.room, top_k), FixedRoutes(positions, sections))

    def _capacity(self, top_k: int) -> int:
        """The assignments that a rank has room for."""
        return math.ceil(self.share * top_k * self.headroom)

    def _require_balance(self, ops: Kernels, load: Tensor, capacity: int) -> None:
        """Fail on every rank, before any GEMM would write past its buffer."""
        is_over = self.handshake.gather((load > capacity).int())
        complaint = (
            f"got more than the {capacity} assignments that max_imbalance={self.max_imbalance} leaves room for; "
            "raise that bound, or balance the load"
        )
        if not self.handshake.syncs_anyway(load.device):
            ops.assert_agreement(constant((0,), load.device), is_over, (complaint,))
        elif is_over.any():
            raise Refusal(f"rank {int(is_over.argmax())} {complaint}")
