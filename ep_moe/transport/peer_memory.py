"""Kernels that write rows straight into the other ranks' memory.

A transfer writes to the peers' inboxes and then enters a barrier, after which each rank reads its own. An inbox may be
written again only once every rank has read it. Any later barrier proves that, so an extra one is needed only when the
same inbox is written twice in a row.
"""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.config import TransportConfig, require_positive_number
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import UnreducedRows, as_integers
from ep_moe.placement.layout import Placement
from ep_moe.transport import handshake
from ep_moe.transport.base import Plan
from ep_moe.transport.fixed import FixedLayout
from ep_moe.transport.handshake import Signature
from ep_moe.transport.pending import Pending
from ep_moe.transport.workspace import Workspace, barriers_entered, unavailable, workspace_of


class PeerMemory(FixedLayout):
    """For the GPUs of one machine: no host sync, and only real rows move.

    Its buffers are symmetric memory, which all layers on `group` share. The first call of each form allocates them,
    and syncs. A rank that waits `timeout` seconds for another ends with an error. `TransportConfig` explains the
    other options.
    """

    workspace_kind = Workspace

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
    ) -> None:
        super().__init__(num_experts, group, max_tokens, chunks=chunks, fp8=fp8, placement=placement)
        require_positive_number(timeout=timeout)
        if reason := self.workspace_kind.unsupported_reason(group):
            raise RuntimeError(unavailable(reason))
        self.timeout = timeout
        self.key += repr(timeout)

    def check(self, ids: Tensor, local_experts: int) -> None:
        super().check(ids, local_experts)
        if ids.device != (device := self._workspace(ids.device).device):
            raise ValueError(f"PeerMemory's buffers are on {device}, but x is on {ids.device}")

    def exchange_records(
        self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature
    ) -> tuple[Tensor, Tensor]:
        space, device = self._workspace(ids.device), ids.device
        header = handshake.fixed_words(signature, device)
        if signature[:-1] not in space.agreed:  # the ranks must not allocate buffers of different sizes
            self.agree(signature, device)
        inbox = space.inbox("records", self.share, ids.shape[1], as_integers(weights).dtype, planes=2)
        space.catch_up()
        self._before_writing(space, "records")
        homes, tally = self.slots.homes(device), self.tally(device)
        positions = space.ops.address_to_peers(ids, weights, homes, inbox, tally)
        space.barrier(self.timeout, header, handshake.COMPLAINTS)
        records = inbox.rows.unflatten(0, (2, self.room))
        outlives_the_next_plan = signature.output_requires_grad or self.chunks > 1
        return positions, records.clone() if outlives_the_next_plan else records

    def dispatch(self, ops: Kernels, plan: Plan, rows: Tensor, keep: bool) -> Pending[Tensor]:
        space = self._workspace(rows.device)
        inbox = space.inbox("dispatch", self.share, rows.shape[1], rows.dtype)

        def transfer() -> Tensor:
            # With no plan just before, this starts a backward. A CUDA graph may have written the inbox unseen since.
            self._before_writing(space, "dispatch", unknown_past=space.last_written != "records")
            space.ops.spread_to_peers(rows, plan.extras[0], inbox, self.tally(space.device)[2:])
            space.barrier(self.timeout)
            return space.ops.copy_busy_rows(inbox.rows, plan.grouping.positions) if keep else inbox.rows

        return space.start(transfer)

    def combine(self, ops: Kernels, plan: Plan, terms: UnreducedRows) -> Pending[Tensor]:
        space, (_, width), dtype = self._workspace(terms.rows.device), terms.rows.shape, terms.rows.dtype
        inbox = space.inbox("combine", self.share, width, dtype)

        def transfer() -> Tensor:
            self._before_writing(space, ("combine", width, dtype))
            space.ops.sum_to_peers(*terms, inbox, self.tally(space.device)[2:])
            space.barrier(self.timeout)
            return space.ops.sum_rows(inbox.rows, plan.extras[0])

        return space.start(transfer)

    def gather(self, words: Tensor) -> Tensor:
        space = self._workspace(words.device)
        inbox = space.inbox("words", 1, len(words), words.dtype)
        space.catch_up()
        self._before_writing(space, "words")
        everyone = handshake.constant(tuple(range(self.group.size())), words.device)
        space.ops.spread_to_peers(words[None], everyone[None], inbox, self.tally(space.device)[2:])
        space.barrier(self.timeout)
        return inbox.rows

    def agree(self, signature: Signature, device: torch.device) -> None:
        space = self._workspace(device)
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

    def _before_writing(self, space: Workspace, inbox: object, unknown_past: bool = False) -> None:
        if unknown_past or space.last_written == inbox:
            space.barrier(self.timeout)
        space.last_written = inbox

    def _workspace(self, device: torch.device) -> Workspace:
        return workspace_of(self.group, device, self.workspace_kind)
