"""All-to-alls of a fixed size, so that the host never needs to know the routing."""

import functools
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ep_moe.distributed.collective import start_all_to_all, uses_nccl
from ep_moe.distributed.pending import Pending
from ep_moe.kernels import Kernels, select
from ep_moe.kernels.types import SECTIONS, UnreducedRows
from ep_moe.transport import header
from ep_moe.transport.base import Plan
from ep_moe.transport.collective_waves import BACK, OUT, CollectiveWaves, Piece, nccl_sms
from ep_moe.transport.constants import constant
from ep_moe.transport.exchange import Exchange
from ep_moe.transport.fixed import DeviceHandshake, FixedRoutes, FixedSizeTransport
from ep_moe.transport.header import Signature
from ep_moe.transport.wave_count import Sizes


class _StaticHandshake(DeviceHandshake):
    def syncs_anyway(self, device: torch.device) -> bool:
        return not uses_nccl(self.group, device)

    def agree(self, signature: Signature, device: torch.device) -> None:
        """Over NCCL this asserts on the device, before any transfer whose size the ranks could disagree on."""
        if self.syncs_anyway(device):
            super().agree(signature, device)
            return
        mine = header.whole(signature, device)
        ops = select("auto", device, torch.int32)
        ops.assert_agreement(mine, header.exchange(self.group, mine), header.COMPLAINTS)


class StaticAllToAll(FixedSizeTransport):
    """`AllToAll` with static shapes and, over NCCL, no host sync, so a CUDA graph can hold it.

    Each rank sends every other `max_tokens` rows, used or not. Nothing is dropped, and unused rows cost the experts
    no time. `TransportConfig` explains the options.
    """

    handshake_type = _StaticHandshake

    def exchange_records(
        self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature
    ) -> tuple[Tensor, Tensor]:
        device = ids.device
        self.agree(signature, device)
        positions, records = ops.address_tokens(
            ids,
            weights,
            self.slots.homes[device],
            self.slots.world_size,
            self.share_for(signature),
            self.counter.tally(device),
        )
        by_sender = self.start_transfer(records).wait()
        return positions, by_sender.transpose(0, 1).contiguous().flatten(1, 2)

    def dispatch(self, ops: Kernels, plan: Plan[FixedRoutes], rows: Tensor, keep: bool) -> Pending[Tensor]:
        return self.start_transfer(ops.spread_rows(rows, plan.extras.positions, plan.weights.shape[0]))

    def combine(self, ops: Kernels, plan: Plan[FixedRoutes], outputs: UnreducedRows) -> Pending[Tensor]:
        returning = self.start_transfer(ops.sum_rows(*outputs, skip_idle=True))
        return returning.then(functools.partial(ops.sum_rows, positions=plan.extras.positions))

    def count_waves(self, sizes: Sizes, device: torch.device) -> int:
        """It goes by the size of the transfers, which is the same on every rank."""
        return super().count_waves(sizes._replace(tokens=self.share), device)

    def spare_sms(self, device: torch.device, sms: int) -> int:
        return nccl_sms(self.group, device, sms)

    def start_waves(self, ops: Kernels, plan: Plan[FixedRoutes], rows: Tensor, count: int) -> Exchange:
        return _StaticWaves(self, ops, plan, rows, count)

    def start_transfer(
        self, items: Tensor, send: list[int] | None = None, receive: list[int] | None = None, out: Tensor | None = None
    ) -> Pending[Tensor]:
        """An all-to-all of equal parts that counts its bytes."""
        self.counter.on_host.bytes += items.nbytes - items.nbytes // self.slots.world_size
        return start_all_to_all(self.group, items, send, receive, out)


class _Sorted(NamedTuple):
    places: Tensor  # each key's row in the buffer, or -1
    whole_sections: Tensor  # for each cut between two pieces, the sections that lie wholly before it on all ranks


class _StaticWaves(CollectiveWaves):
    """The pieces have fixed sizes, so it is the waves' bounds that follow the routing, on the device.

    On the way out, each rank's block is sorted by the rows' first sections, and travels in pieces that double in size.
    The early waves each run the sections that have arrived whole. The way back mirrors that over the late waves.
    """

    def __init__(
        self, transport: StaticAllToAll, ops: Kernels, plan: Plan[FixedRoutes], rows: Tensor, count: int
    ) -> None:
        slots = transport.slots
        device = rows.device
        self.ranks = slots.world_size
        self.share = transport.share_of(plan)
        self.early_waves = (count + 1) // 2  # Half of the waves wait for a piece.
        self.cuts = {OUT: _doubling(self.share, count // 2 + 1), BACK: _doubling(self.share, count - count // 2)}
        self._section_starts = constant(slots.starts_of(range(SECTIONS + 1)), device)
        pieces = [self._pieces(OUT, range(count)), self._pieces(BACK, range(count - 1, -1, -1))]
        sms = transport.spare_sms(device, ops.count_sms(device))
        super().__init__(ops, plan, rows, pieces, transport.start_transfer, sms)

        arrived = self._sorted_rows[OUT].whole_sections
        still_to_run = self._sorted_rows[BACK].whole_sections
        inner_bounds = torch.cat([arrived, SECTIONS - still_to_run]).sort().values
        self.bounds = self._section_starts[pad(pad(inner_bounds, (1, 0)), (0, 1), value=SECTIONS)]

    def place_tokens(self, direction: int) -> Tensor:
        return self._sort(self.plan.extras.sections[direction], direction).places

    def place_rows(self, direction: int) -> Tensor:
        return self._sorted_rows[direction].places

    def _pieces(self, direction: int, waves: range) -> list[Piece]:
        pieces = []
        for wave, (start, end) in zip(waves, pairwise(self.cuts[direction]), strict=False):
            sizes = [end - start] * self.ranks
            pieces.append(Piece(wave, sizes, sizes))
        return pieces

    @functools.cached_property
    def _sorted_rows(self) -> list[_Sorted]:
        sections = self.ops.find_waves(self.plan.grouping, self._section_starts).view(2, self.ranks, self.share)
        senders = torch.arange(self.ranks, dtype=torch.int32, device=sections.device)[:, None]
        keys = torch.where(sections < 0, -1, senders * SECTIONS + sections).view(2, -1, 1)
        return [self._sort(keys[direction], direction) for direction in (OUT, BACK)]

    def _sort(self, keys: Tensor, direction: int) -> _Sorted:
        """Each key is `rank * SECTIONS + section`, or -1."""
        if direction == BACK:
            keys = (keys ^ SECTIONS - 1).clamp_(min=-1)  # This puts each rank's last section first.
        grouping = self.ops.group_by_key(keys, self.ranks * SECTIONS)
        cuts = constant(self.cuts[direction], keys.device)
        inner_cuts = cuts[1:-1]
        rank = keys // SECTIONS
        block_starts = grouping.offsets[::SECTIONS]
        index_in_block = grouping.positions - block_starts[rank]
        piece = torch.bucketize(index_in_block, inner_cuts, right=True)
        places = index_in_block + (self.ranks - 1 - rank) * cuts[piece] + rank * cuts[piece + 1]
        section_ends = grouping.offsets[1:].view(self.ranks, SECTIONS) - block_starts[:-1, None]
        whole_sections = torch.bucketize(inner_cuts, section_ends.amax(0), right=True)
        return _Sorted(places.masked_fill_(keys < 0, -1), whole_sections)


def _doubling(length: int, pieces: int) -> tuple[int, ...]:
    """Where each piece starts, and the end. Each piece is twice as long as the one before."""
    return tuple(length * (2**i - 1) // (2**pieces - 1) for i in range(pieces + 1))
