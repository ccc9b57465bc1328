"""Waves over peer memory. Rows keep their places, and each wave has a list of them, which a few SMs move.

A rank's own rows need no link, so the current stream moves them, at the two points where it would otherwise idle.

A dispatch's barriers count the sections that it has sent. So ranks with different numbers of waves still pair up, and
each can go by its own tokens with no host sync.
"""

import functools
from typing import TYPE_CHECKING

from torch import Tensor

from ep_moe.distributed.pending import Pending
from ep_moe.kernels.types import Listed, UnreducedRows
from ep_moe.transport import handshake
from ep_moe.transport.base import Plan
from ep_moe.transport.wave_count import cut
from ep_moe.transport.waves import Waves, wave_keys
from ep_moe.transport.workspace import Workspace

if TYPE_CHECKING:
    from ep_moe.transport.peer_memory import PeerMemory


class PeerWaves(Waves):
    def __init__(self, transport: "PeerMemory", space: Workspace, plan: Plan, rows: Tensor, count: int) -> None:
        (self.grouping, self.weights, (positions, sections)), slots, device = plan, transport.slots, rows.device
        self.transport, self.space, self.positions = transport, space, positions
        ops, ranks, cuts, share = space.ops, slots.world_size, cut(slots.sections, count), transport.share_of(plan)
        self.spare_sms = transport.spare_sms(device, sms := ops.count_sms(device))
        self.sent, self.own = transport.tally(device)[2:], slice(slots.rank * share, (slots.rank + 1) * share)
        self.inbox = inbox = space.inbox("dispatch", share, rows.shape[1], rows.dtype)
        leaving = ops.group_by_key(wave_keys(cuts, ranks, slots.rank, device)[sections[0]], (count + 1) * ranks)

        def transfer(wave: int) -> Tensor:
            if wave == 0:
                transport.before_dispatch(space)
            listed = Listed(leaving, wave * ranks, (wave + 1) * ranks)
            ops.send_listed(rows, listed, inbox, self.sent, self.spare_sms, positions)
            space.barrier(transport.timeout, steps=cuts[wave + 1] - cuts[wave])
            return inbox.rows

        self.arrivals = space.start_each([functools.partial(transfer, wave) for wave in range(count)])
        staying = Listed(leaving, count * ranks, (count + 1) * ranks)
        ops.send_listed(rows, staying, inbox, None, max(sms - self.spare_sms, 1), positions)
        self.bounds = handshake.constant(slots.starts_of(cuts), device)
        keys, self.sources, self.scales = ops.plan_returns(self.grouping, self.weights, self.bounds)
        keys[self.own].fill_(-1)
        self.returning, self.count = ops.group_by_key(keys, 2 * count), count
        self.returns: list[Pending[None]] = []
        self.sent_ahead = 0

    def send_ahead(self, terms: UnreducedRows, waves: int) -> None:
        space, (_, width), dtype = self.space, terms.rows.shape, terms.rows.dtype
        inbox = space.inbox("combine", self.inbox.share, width, dtype)
        first = self.sent_ahead
        self.sent_ahead = waves
        space.last_written = "combine"
        # Here, with every SM: those of the link could not read several terms a row fast enough.
        space.ops.sum_listed(terms, Listed(self.returning, self.count + first, self.count + waves), self.sources)
        args = terms.rows, Listed(self.returning, first, waves), inbox, self.sent, self.spare_sms, None, self.sources
        scales = None if terms.weights is None else self.scales
        self.returns.append(space.start(functools.partial(space.ops.send_listed, *args, scales)))

    def combine(self, terms: UnreducedRows) -> Pending[Tensor]:
        self.send_ahead(terms, self.count)
        space, timeout, (rows, positions, weights), own = self.space, self.transport.timeout, terms, self.own
        arrived, places = space.inbox("combine", self.inbox.share, rows.shape[1], rows.dtype).rows, self.positions
        space.ops.sum_rows(rows, positions[own], None if weights is None else weights[own], True, arrived[own])

        def finish(_in_flight: list[Pending[None]]) -> Tensor:  # held, or the current stream would wait for them now
            space.barrier(timeout)
            return space.ops.sum_rows(arrived, places)

        return space.start(functools.partial(finish, self.returns))

    def lasting(self, rows: Tensor) -> Tensor:
        return self.space.ops.copy_busy_rows(rows, self.grouping.positions) if rows is self.inbox.rows else rows
