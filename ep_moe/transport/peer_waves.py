"""Waves over peer memory. Rows keep their places, and each wave has a list of them, which a few SMs move.

A rank's own rows need no link, so the current stream moves them, at the two points where it would otherwise idle.

A dispatch's barriers count the sections that it has sent. So ranks with different numbers of waves still pair up, and
each can go by its own tokens with no host sync.
"""

import functools

from torch import Tensor

from ep_moe.distributed.pending import Pending
from ep_moe.kernels.types import Inbox, Listed, UnreducedRows
from ep_moe.transport.base import Plan
from ep_moe.transport.constants import constant
from ep_moe.transport.exchange import Exchange, wave_keys
from ep_moe.transport.fixed import FixedRoutes, FixedSizeTransport
from ep_moe.transport.wave_count import cut
from ep_moe.transport.workspace import Workspace


class PeerWaves(Exchange):
    def __init__(
        self,
        transport: FixedSizeTransport,
        space: Workspace,
        plan: Plan[FixedRoutes],
        rows: Tensor,
        count: int,
        timeout: float,
    ) -> None:
        ops = space.ops
        slots = transport.slots
        ranks = slots.world_size
        device = rows.device
        cuts = cut(slots.sections, count)
        share = transport.share_of(plan)
        sms = ops.count_sms(device)
        positions, sections = plan.extras
        assert sections is not None

        self.grouping = plan.grouping
        self.weights = plan.weights
        self.spare_sms = transport.spare_sms(device, sms)
        self._space = space
        self._count = count
        self._timeout = timeout
        self._positions = positions
        self._byte_counters = transport.counter.byte_counters(device)
        self._own_rows = slice(slots.rank * share, (slots.rank + 1) * share)
        self._inbox = space.inbox("dispatch", share, rows.shape[1], rows.dtype)

        # The rows are listed by wave and rank. This rank's own rows come after all waves.
        leaving = ops.group_by_key(wave_keys(cuts, ranks, slots.rank, device)[sections[0]], (count + 1) * ranks)
        # `send_wave` must not hold `self`, which holds `send_wave`: that cycle would keep the rows alive.
        inbox = self._inbox
        byte_counters = self._byte_counters
        spare_sms = self.spare_sms

        def send_wave(wave: int) -> Tensor:
            if wave == 0:
                space.before_dispatch(timeout)
            listed = Listed(leaving, wave * ranks, (wave + 1) * ranks)
            ops.send_listed(rows, listed, inbox, byte_counters, spare_sms, positions)
            space.barrier(timeout, steps=cuts[wave + 1] - cuts[wave])
            return inbox.rows

        self.arrivals = space.start_each([functools.partial(send_wave, wave) for wave in range(count)])
        staying = Listed(leaving, count * ranks, (count + 1) * ranks)
        ops.send_listed(rows, staying, inbox, None, max(sms - spare_sms, 1), positions)

        self.bounds = constant(slots.starts_of(cuts), device)
        keys, self._sources, self._scales = ops.plan_returns(self.grouping, self.weights, self.bounds)
        keys[self._own_rows].fill_(-1)
        # The first `count` groups list all rows by their last wave. The others list those that have several terms.
        self._returning = ops.group_by_key(keys, 2 * count)
        self._returns: list[Pending[None]] = []
        self._waves_sent = 0

    def send_ahead(self, outputs: UnreducedRows, waves: int) -> None:
        space = self._space
        inbox = self._combine_inbox(outputs)
        first = self._waves_sent
        self._waves_sent = waves
        space.last_written = "combine"
        # The sums run here, on every SM. The link's few SMs could not read several terms for each row fast enough.
        space.ops.sum_listed(outputs, Listed(self._returning, self._count + first, self._count + waves), self._sources)
        send = functools.partial(
            space.ops.send_listed,
            outputs.rows,
            Listed(self._returning, first, waves),
            inbox,
            self._byte_counters,
            self.spare_sms,
            None,
            self._sources,
            None if outputs.weights is None else self._scales,
        )
        self._returns.append(space.start(send))

    def combine(self, outputs: UnreducedRows) -> Pending[Tensor]:
        self.send_ahead(outputs, self._count)
        space = self._space
        timeout = self._timeout
        positions = self._positions
        own = self._own_rows
        returned = self._combine_inbox(outputs).rows
        own_weights = None if outputs.weights is None else outputs.weights[own]
        space.ops.sum_rows(outputs.rows, outputs.positions[own], own_weights, skip_idle=True, out=returned[own])

        # `finish` holds the transfers in flight. Dropping one would make the current stream wait for it now.
        def finish(_in_flight: list[Pending[None]]) -> Tensor:
            space.barrier(timeout)
            return space.ops.sum_rows(returned, positions)

        return space.start(functools.partial(finish, self._returns))

    def lasting(self, rows: Tensor) -> Tensor:
        if rows is self._inbox.rows:
            return self._space.ops.copy_busy_rows(rows, self.grouping.positions)
        return rows

    def _combine_inbox(self, outputs: UnreducedRows) -> Inbox:
        return self._space.inbox("combine", self._inbox.share, outputs.rows.shape[1], outputs.rows.dtype)
