"""Kernels that write rows straight into the other ranks' memory.

A transfer writes to the peers' inboxes and then enters a barrier, after which each rank reads its own. An inbox may be
written again only once every rank has read it. Any later barrier proves that, so an extra one is needed only when the
same inbox is written twice in a row. All inboxes of one purpose count as the same, since they may share memory.
"""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.config import TransportConfig, WaveCount, require_positive_number
from ep_moe.distributed.pending import Pending
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import UnreducedRows, as_integers
from ep_moe.layout.placement import Placement
from ep_moe.transport import handshake
from ep_moe.transport.base import Plan
from ep_moe.transport.fixed import FixedLayout
from ep_moe.transport.handshake import ANY, Signature
from ep_moe.transport.peer_access import NoPeerAccess
from ep_moe.transport.peer_waves import PeerWaves
from ep_moe.transport.waves import Waves
from ep_moe.transport.workspace import Workspace, barriers_entered, workspace_of


class PeerMemory(FixedLayout):
    """For the GPUs of one machine: no host sync, and only real rows move.

    Its buffers are symmetric memory, which all layers on `group` share. The first call checks that writes reach
    the peers, and the first of each form syncs. A rank that waits `timeout` seconds for another ends with an error.
    `TransportConfig` explains the other options.
    """

    workspace_kind = Workspace
    seconds_a_wave = 15e-6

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
    ) -> None:
        super().__init__(
            num_experts, group, max_tokens, chunks=chunks, fp8=fp8, placement=placement, waves=waves,
            max_imbalance=max_imbalance,
        )  # fmt: skip
        require_positive_number(timeout=timeout)
        if reason := self.workspace_kind.unsupported_reason(group):
            raise NoPeerAccess(reason)
        self.timeout = timeout
        self.key += f" {timeout}"

    def check(self, ids: Tensor, local_experts: int) -> None:
        super().check(ids, local_experts)
        if ids.device != (device := self._workspace(ids.device).device):
            raise ValueError(f"PeerMemory's buffers are on {device}, but x is on {ids.device}")

    def exchange_records(
        self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature
    ) -> tuple[Tensor, Tensor]:
        space, device, signature = self._workspace(ids.device), ids.device, signature._replace(waves=ANY)
        header = handshake.fixed_words(signature, device)
        if signature[:-1] not in space.agreed:  # the ranks must not allocate buffers of different sizes
            self.agree(signature, device)
        inbox = space.inbox("records", self.share_for(signature), ids.shape[1], as_integers(weights).dtype, planes=2)
        space.catch_up()
        self._before_writing(space, "records")
        homes, tally = self.slots.homes(device), self.tally(device)
        positions = space.ops.address_to_peers(ids, weights, homes, inbox, tally)
        space.barrier(self.timeout, header, handshake.COMPLAINTS)
        records = inbox.rows.unflatten(0, (2, -1))
        outlives_the_next_plan = signature.output_requires_grad or self.chunks > 1
        return positions, records.clone() if outlives_the_next_plan else records

    def dispatch(self, ops: Kernels, plan: Plan, rows: Tensor, keep: bool) -> Pending[Tensor]:
        space = self._workspace(rows.device)
        inbox = space.inbox("dispatch", self.share_of(plan), rows.shape[1], rows.dtype)

        def transfer() -> Tensor:
            self.before_dispatch(space)
            space.ops.spread_to_peers(rows, plan.extras[0], inbox, self.tally(space.device)[2:])
            space.barrier(self.timeout, steps=self.slots.sections)  # as many as any count of waves takes
            return space.ops.copy_busy_rows(inbox.rows, plan.grouping.positions) if keep else inbox.rows

        return space.start(transfer)

    def combine(self, ops: Kernels, plan: Plan, terms: UnreducedRows) -> Pending[Tensor]:
        space, (_, width), dtype = self._workspace(terms.rows.device), terms.rows.shape, terms.rows.dtype
        inbox = space.inbox("combine", self.share_of(plan), width, dtype)

        def transfer() -> Tensor:
            self._before_writing(space, "combine")
            space.ops.sum_to_peers(*terms, inbox, self.tally(space.device)[2:])
            space.barrier(self.timeout)
            return space.ops.sum_rows(inbox.rows, plan.extras[0])

        return space.start(transfer)

    def combine_reduced(self, ops: Kernels, plan: Plan, rows: Tensor) -> Pending[Tensor]:
        """Rows as narrow as the routing weights would each be a tiny write, so they travel as whole blocks."""
        if rows.shape[1] > plan.grouping.top_k:
            return super().combine_reduced(ops, plan, rows)
        space, blocks = self._workspace(rows.device), rows.reshape(self.slots.world_size, -1)

        def transfer() -> Tensor:
            arrived = self._exchange(space, "blocks", blocks, self._everyone(rows.device)[:, None])
            return space.ops.sum_rows(arrived.view(rows.shape), plan.extras[0])

        return space.start(transfer)

    def start_waves(self, ops: Kernels, plan: Plan, rows: Tensor, count: int) -> Waves:
        return PeerWaves(self, self._workspace(rows.device), plan, rows.contiguous(), count)

    def spare_sms(self, device: torch.device, sms: int) -> int:
        """An H100's SM stores 49 GB/s, so eight of its 132 fill NVLink."""
        return max(sms // 16, 1)

    def gather(self, words: Tensor) -> Tensor:
        (space := self._workspace(words.device)).catch_up()
        return self._exchange(space, "words", words[None], self._everyone(words.device)[None])

    def agree(self, signature: Signature, device: torch.device) -> None:
        space, signature = self._workspace(device), signature._replace(waves=ANY)
        space.refuse_capture()
        self._compare_on_host(space, handshake.fixed_words(signature, device))
        space.agreed.add(signature[:-1])  # all but its step

    def refuse(self, error: Exception, device: torch.device) -> None:
        space = self._workspace(device)
        self._compare_on_host(space, handshake.refusal(error, space.device), error)

    def collectives_started(self) -> tuple[int, ...]:
        return *super().collectives_started(), barriers_entered(self.group)

    def _compare_on_host(self, space: Workspace, header: Tensor, cause: Exception | None = None) -> None:
        """Enters the same barriers as `exchange_records`, so it pairs up with ranks that are already there."""
        space.catch_up()
        self._before_writing(space, "records")
        handshake.verify(space.barrier(self.timeout, header).tolist(), cause)

    def _exchange(self, space: Workspace, purpose: str, rows: Tensor, ranks: Tensor) -> Tensor:
        """Write each of `rows` to its `ranks`, and return the one row that each rank wrote here."""
        inbox = space.inbox(purpose, 1, rows.shape[1], rows.dtype)
        self._before_writing(space, purpose)
        space.ops.spread_to_peers(rows, ranks, inbox, self.tally(space.device)[2:])
        space.barrier(self.timeout)
        return inbox.rows

    def _everyone(self, device: torch.device) -> Tensor:
        return handshake.constant(tuple(range(self.slots.world_size)), device)

    def before_dispatch(self, space: Workspace) -> None:
        """With no plan just before, this starts a backward. A CUDA graph may have written the inbox unseen since."""
        self._before_writing(space, "dispatch", unknown_past=space.last_written != "records")

    def _before_writing(self, space: Workspace, purpose: str, unknown_past: bool = False) -> None:
        if unknown_past or space.last_written == purpose:
            space.barrier(self.timeout)
        space.last_written = purpose

    def _workspace(self, device: torch.device) -> Workspace:
        return workspace_of(self.group, device, self.workspace_kind)
