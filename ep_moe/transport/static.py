"""All-to-alls of a fixed size, so that the host never needs to know the routing."""

import torch
from torch import Tensor

from ep_moe.kernels import Kernels, select
from ep_moe.kernels.types import UnreducedRows
from ep_moe.transport import handshake
from ep_moe.transport.base import Plan
from ep_moe.transport.fixed import FixedLayout
from ep_moe.transport.handshake import Signature
from ep_moe.transport.pending import Pending, start_all_to_all


class StaticAllToAll(FixedLayout):
    """`AllToAll` with static shapes and, over NCCL, no host sync, so a CUDA graph can hold it.

    Each rank sends every other `max_tokens` rows, used or not. Nothing is dropped, and unused rows cost the experts
    no time. `TransportConfig` explains the options.
    """

    def exchange_records(
        self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature
    ) -> tuple[Tensor, Tensor]:
        ranks, device = self.group.size(), ids.device
        self.agree(signature, device)
        homes, tally = self.slots.homes(device), self.tally(device)
        positions, records = ops.address_tokens(ids, weights, homes, ranks, self.share, tally)
        return positions, self._start(records).wait().transpose(0, 1).contiguous().flatten(1, 2)

    def agree(self, signature: Signature, device: torch.device) -> None:
        """Over NCCL this asserts on the device, before any transfer whose size the ranks could disagree on."""
        if self.syncs_anyway(device):
            super().agree(signature, device)
        else:
            mine, ops = handshake.header(signature, device), select("auto", device, torch.int32)
            ops.assert_agreement(mine, handshake.exchange(self.group, mine), handshake.COMPLAINTS)

    def dispatch(self, ops: Kernels, plan: Plan, rows: Tensor, keep: bool) -> Pending[Tensor]:
        return self._start(ops.spread_rows(rows, plan.extras[0], self.room))

    def combine(self, ops: Kernels, plan: Plan, terms: UnreducedRows) -> Pending[Tensor]:
        (positions,) = plan.extras
        return self._start(ops.sum_rows(*terms, skip_idle=True)).then(lambda rows: ops.sum_rows(rows, positions))

    def syncs_anyway(self, device: torch.device) -> bool:
        return not handshake.uses_nccl(self.group, device)

    def _start(self, items: Tensor) -> Pending[Tensor]:
        self._sent.bytes += items.nbytes - items.nbytes // self.group.size()
        return start_all_to_all(self.group, items)
