"""All-to-alls of a fixed size, so that the host never needs to know the routing."""

import functools
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from ep_moe.distributed.collective import uses_nccl
from ep_moe.distributed.pending import Pending, start_all_to_all
from ep_moe.kernels import Kernels, select
from ep_moe.kernels.types import SECTIONS, UnreducedRows
from ep_moe.transport import handshake
from ep_moe.transport.base import Plan
from ep_moe.transport.collective_waves import BACK, OUT, CollectiveWaves, Piece, nccl_sms
from ep_moe.transport.fixed import FixedLayout
from ep_moe.transport.handshake import Signature
from ep_moe.transport.wave_count import Sizes
from ep_moe.transport.waves import Waves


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
        positions, records = ops.address_tokens(ids, weights, homes, ranks, self.share_for(signature), tally)
        return positions, self._start(records).wait().transpose(0, 1).contiguous().flatten(1, 2)

    def agree(self, signature: Signature, device: torch.device) -> None:
        """Over NCCL this asserts on the device, before any transfer whose size the ranks could disagree on."""
        if self.syncs_anyway(device):
            super().agree(signature, device)
        else:
            mine, ops = handshake.header(signature, device), select("auto", device, torch.int32)
            ops.assert_agreement(mine, handshake.exchange(self.group, mine), handshake.COMPLAINTS)

    def dispatch(self, ops: Kernels, plan: Plan, rows: Tensor, keep: bool) -> Pending[Tensor]:
        return self._start(ops.spread_rows(rows, plan.extras[0], plan.weights.shape[0]))

    def combine(self, ops: Kernels, plan: Plan, terms: UnreducedRows) -> Pending[Tensor]:
        positions = plan.extras[0]
        return self._start(ops.sum_rows(*terms, skip_idle=True)).then(lambda rows: ops.sum_rows(rows, positions))

    def start_waves(self, ops: Kernels, plan: Plan, rows: Tensor, count: int) -> Waves:
        return _StaticWaves(self, ops, plan, rows, count)

    def spare_sms(self, device: torch.device, sms: int) -> int:
        return nccl_sms(self.group, device, sms)

    def count_waves(self, sizes: Sizes, device: torch.device) -> int:
        """By the size of the transfers, which is the same on every rank."""
        return super().count_waves(sizes._replace(tokens=self.share), device)

    def early_waves(self, sizes: Sizes, count: int) -> int:
        """Its pieces have sizes of their own, and half of the waves wait for one."""
        return (count + 1) // 2

    def syncs_anyway(self, device: torch.device) -> bool:
        return not uses_nccl(self.group, device)

    def _start(
        self, items: Tensor, send: list[int] | None = None, receive: list[int] | None = None, out: Tensor | None = None
    ) -> Pending[Tensor]:
        self._sent.bytes += items.nbytes - items.nbytes // self.group.size()
        return start_all_to_all(self.group, items, send, receive, out)


class _StaticWaves(CollectiveWaves):
    """The pieces have fixed sizes, so it is the waves' bounds that follow the routing, on the device.

    On the way out, each rank's block is sorted by the rows' first sections, and travels in pieces that double in size.
    The early waves each run the sections that have arrived whole. The way back mirrors that over the late waves.
    """

    def __init__(self, transport: StaticAllToAll, ops: Kernels, plan: Plan, rows: Tensor, count: int) -> None:
        slots, device = transport.slots, rows.device
        self.ranks, self.share = slots.world_size, transport.share_of(plan)
        self.cuts = _doubling(self.share, count // 2 + 1), _doubling(self.share, count - count // 2)
        pieces = [
            [Piece(count - 1 - i if way == BACK else i, *[[size] * self.ranks] * 2) for i, size in enumerate(sizes)]
            for way, sizes in enumerate([end - start for start, end in pairwise(cuts)] for cuts in self.cuts)
        ]
        self._section_starts = handshake.constant(slots.starts_of(range(SECTIONS + 1)), device)
        sms = transport.spare_sms(device, ops.count_sms(device))
        super().__init__(ops, plan, rows, pieces, transport._start, sms)
        (_, arrived), (_, undone) = self._sorted_rows
        inner = torch.cat([arrived, SECTIONS - undone]).sort().values
        self.bounds = self._section_starts[pad(pad(inner, (1, 0)), (0, 1), value=SECTIONS)]

    def place_tokens(self, way: int) -> Tensor:
        return self._sort(self.plan.extras[1][way], way)[0]

    def place_rows(self, way: int) -> Tensor:
        return self._sorted_rows[way][0]

    @functools.cached_property
    def _sorted_rows(self) -> list[tuple[Tensor, Tensor]]:
        sections = self.ops.find_waves(self.plan.grouping, self._section_starts).view(2, self.ranks, self.share)
        sources = torch.arange(self.ranks, dtype=torch.int32, device=sections.device)[:, None]
        keys = torch.where(sections < 0, -1, sources * SECTIONS + sections).view(2, -1, 1)
        return [self._sort(keys[way], way) for way in (OUT, BACK)]

    def _sort(self, keys: Tensor, way: int) -> tuple[Tensor, Tensor]:
        """The place of each `rank * SECTIONS + section`, and how many sections lie wholly before each inner cut."""
        keys = keys if way == OUT else (keys ^ SECTIONS - 1).clamp_(min=-1)  # the last section first
        _, positions, offsets, _ = self.ops.group_by_key(keys, self.ranks * SECTIONS)
        cuts, rank, block_starts = (
            handshake.constant(self.cuts[way], keys.device),
            keys // SECTIONS,
            offsets[::SECTIONS],
        )
        index = positions - block_starts[rank]
        piece = torch.bucketize(index, cuts[1:-1], right=True)
        places = index + (self.ranks - 1 - rank) * cuts[piece] + rank * cuts[piece + 1]
        fullest = (offsets[1:].view(self.ranks, SECTIONS) - block_starts[:-1, None]).amax(0)
        return places.masked_fill_(keys < 0, -1), torch.bucketize(cuts[1:-1], fullest, right=True)


def _doubling(length: int, pieces: int) -> tuple[int, ...]:
    """Where each piece starts, and the end."""
    return tuple(length * (2**i - 1) // (2**pieces - 1) for i in range(pieces + 1))
