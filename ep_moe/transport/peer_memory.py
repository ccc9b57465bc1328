"""Kernels that write rows straight into the other ranks' memory.

A transfer writes to the peers' inboxes and then enters a barrier, after which each rank reads its own inbox.
"""

import functools

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.config import Borrow, TransportConfig, WaveCount, require_positive_number
from ep_moe.distributed.pending import Pending
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import UnreducedRows, as_integers
from ep_moe.layout.expert_layout import ExpertLayout
from ep_moe.layout.placement import Placement
from ep_moe.transport import header
from ep_moe.transport.base import Plan
from ep_moe.transport.exchange import Exchange
from ep_moe.transport.fixed import DeviceHandshake, FixedRoutes, FixedSizeTransport
from ep_moe.transport.header import ANY, Signature
from ep_moe.transport.peer_access import NoPeerAccess
from ep_moe.transport.peer_waves import PeerWaves
from ep_moe.transport.traffic import TrafficCounter
from ep_moe.transport.workspace import Workspace, barriers_entered, workspace_of


class _PeerHandshake(DeviceHandshake):
    """The header rides on a barrier. Ranks may differ in their counts of waves, so that word is left open."""

    def __init__(
        self, layout: ExpertLayout, counter: TrafficCounter, workspace_kind: type[Workspace], timeout: float
    ) -> None:
        super().__init__(layout, counter)
        self.workspace_kind = workspace_kind
        self.timeout = timeout

    def agree(self, signature: Signature, device: torch.device) -> None:
        space = workspace_of(self.group, device, self.workspace_kind)
        space.refuse_capture()
        self._compare_on_host(space, header.fixed_words(signature._replace(waves=ANY), device))
        space.agreed.add(signature._replace(waves=ANY, step=ANY))

    def refuse(self, error: Exception, device: torch.device) -> None:
        space = workspace_of(self.group, device, self.workspace_kind)
        self._compare_on_host(space, header.refusal(error, space.device), error)

    def gather(self, words: Tensor) -> Tensor:
        space = workspace_of(self.group, words.device, self.workspace_kind)
        space.catch_up()
        byte_counters = self.counter.byte_counters(space.device)
        return space.swap_rows("words", words[None], space.all_ranks[None], byte_counters, self.timeout)

    def collectives_started(self) -> tuple[int, ...]:
        return *super().collectives_started(), barriers_entered(self.group)

    def _compare_on_host(self, space: Workspace, words: Tensor, cause: Exception | None = None) -> None:
        """This enters the same barriers as `exchange_records`, so it pairs up with ranks that are already there."""
        space.catch_up()
        space.before_writing("records", self.timeout)
        header.verify(space.barrier(self.timeout, words).tolist(), cause)


class PeerMemory(FixedSizeTransport):
    """For the GPUs of one machine: no host sync, and only real rows move.

    Its buffers are symmetric memory, which all layers on `group` share. The first call checks that writes reach
    the peers, and the first of each form syncs. A rank that waits `timeout` seconds for another ends with an error.
    `TransportConfig` explains the other options.
    """

    workspace_kind = Workspace
    wave_overhead_seconds = 15e-6

    def __init__(
        self,
        num_experts: int,
        group: ProcessGroup,
        max_tokens: int,
        *,
        chunks: int = 1,
        fp8: bool = False,
        placement: Placement | None = None,
        timeout: float = TransportConfig.timeout,
        waves: WaveCount = "auto",
        max_imbalance: float | None = None,
        borrow: Borrow = "auto",
    ) -> None:
        require_positive_number(timeout=timeout)
        self.timeout = timeout
        self.handshake_type = functools.partial(_PeerHandshake, workspace_kind=self.workspace_kind, timeout=timeout)
        super().__init__(
            num_experts,
            group,
            max_tokens,
            chunks=chunks,
            fp8=fp8,
            placement=placement,
            waves=waves,
            max_imbalance=max_imbalance,
            borrow=borrow,
        )
        reason = self.workspace_kind.unsupported_reason(group)
        if reason is not None:
            raise NoPeerAccess(reason)
        self.key += f" {timeout}"

    def check(self, ids: Tensor, invariant: bool) -> None:
        super().check(ids, invariant)
        device = self._workspace(ids.device).device
        if ids.device != device:
            raise ValueError(f"PeerMemory's buffers are on {device}, but x is on {ids.device}")

    def exchange_records(
        self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature
    ) -> tuple[Tensor, Tensor]:
        device = ids.device
        space = self._workspace(device)
        if signature._replace(waves=ANY, step=ANY) not in space.agreed:
            self.agree(signature, device)  # The ranks must not allocate buffers of different sizes.
        inbox = space.inbox("records", self.share_for(signature), ids.shape[1], as_integers(weights).dtype, planes=2)
        space.catch_up()
        space.before_writing("records", self.timeout)
        tally = self.counter.tally(device)
        positions = space.ops.address_to_peers(ids, weights, self.slots.homes[device], inbox, tally)
        space.barrier(self.timeout, header.fixed_words(signature._replace(waves=ANY), device), header.COMPLAINTS)
        records = inbox.rows.unflatten(0, (2, -1))
        outlives_the_next_plan = signature.output_requires_grad or self.chunks > 1
        return positions, records.clone() if outlives_the_next_plan else records

    def dispatch(self, ops: Kernels, plan: Plan[FixedRoutes], rows: Tensor, keep: bool) -> Pending[Tensor]:
        space = self._workspace(rows.device)
        inbox = space.inbox("dispatch", self.share_of(plan), rows.shape[1], rows.dtype)

        def transfer() -> Tensor:
            space.before_dispatch(self.timeout)
            space.ops.spread_to_peers(rows, plan.extras.positions, inbox, self.counter.byte_counters(space.device))
            space.barrier(self.timeout, steps=self.slots.sections)  # Any count of waves takes as many steps.
            return space.ops.copy_busy_rows(inbox.rows, plan.grouping.positions) if keep else inbox.rows

        return space.start(transfer)

    def combine(self, ops: Kernels, plan: Plan[FixedRoutes], outputs: UnreducedRows) -> Pending[Tensor]:
        space = self._workspace(outputs.rows.device)
        inbox = space.inbox("combine", self.share_of(plan), outputs.rows.shape[1], outputs.rows.dtype)

        def transfer() -> Tensor:
            space.before_writing("combine", self.timeout)
            space.ops.sum_to_peers(*outputs, inbox, self.counter.byte_counters(space.device))
            space.barrier(self.timeout)
            return space.ops.sum_rows(inbox.rows, plan.extras.positions)

        return space.start(transfer)

    def combine_reduced(self, ops: Kernels, plan: Plan[FixedRoutes], rows: Tensor) -> Pending[Tensor]:
        """Rows as narrow as the routing weights would each be a tiny write, so they travel as whole blocks."""
        if rows.shape[1] > plan.grouping.top_k:
            return super().combine_reduced(ops, plan, rows)
        space = self._workspace(rows.device)
        blocks = rows.reshape(self.slots.world_size, -1)

        def transfer() -> Tensor:
            byte_counters = self.counter.byte_counters(space.device)
            arrived = space.swap_rows("blocks", blocks, space.all_ranks[:, None], byte_counters, self.timeout)
            return space.ops.sum_rows(arrived.view(rows.shape), plan.extras.positions)

        return space.start(transfer)

    def spare_sms(self, device: torch.device, sms: int) -> int:
        """An H100's SM stores 49 GB/s, so eight of its 132 fill NVLink."""
        return max(sms // 16, 1)

    def start_waves(self, ops: Kernels, plan: Plan[FixedRoutes], rows: Tensor, count: int) -> Exchange:
        return PeerWaves(self, self._workspace(rows.device), plan, rows.contiguous(), count, self.timeout)

    def _workspace(self, device: torch.device) -> Workspace:
        return workspace_of(self.group, device, self.workspace_kind)
