"""The transport for groups that span machines: a token crosses the network once for each node that it needs.

It goes first to its relay on that node, which is the rank with the sender's local number, and from there to its
experts' ranks. On the way back, the relay sums the node's results. Headers and records are small, and go straight to
the experts' ranks as they do in `AllToAll`. A notice ahead of the header tells the relays what to expect.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.config import Borrow, WaveCount, require_at_most
from ep_moe.distributed.collective import usable_device
from ep_moe.distributed.pending import Pending, Ready
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import SECTIONS, UnreducedRows
from ep_moe.layout.placement import Placement, count_nodes
from ep_moe.support import require_compatible
from ep_moe.transport import header
from ep_moe.transport.all_to_all import RECEIVED, SENT, ExactHandshake, ExactSizeTransport, ExactWaves
from ep_moe.transport.base import Plan, borrower_for
from ep_moe.transport.collective_waves import StartTransfer
from ep_moe.transport.exchange import Exchange
from ep_moe.transport.header import WORDS, Refusal, Signature
from ep_moe.transport.nodes import find_ranks_per_node
from ep_moe.transport.relay import Relay

# A notice has room for the row counts of this many ranks, and for the counts by section of this many.
_MOST_RANKS_PER_NODE = 128
_MOST_RANKS_IN_WAVES = 8

# A row's first hop crosses the network, and its second stays within a node.
_ACROSS = 0
_WITHIN = 1


class RelayedRoutes(NamedTuple):
    """The extras of `TwoLevelAllToAll`'s plans. Only a plan that may run in waves has the last five."""

    to_relays: Tensor  # [T, K] each token's row in the first hop's buffer, once for each node and otherwise -1
    to_ranks: Tensor  # [relayed rows, K] each relayed row's place in the second hop's buffer, likewise
    splits: Tensor  # [hop, sent or received, ranks] the counts of rows, on the CPU
    sections_to_relays: Tensor | None = None  # [2, T, K] from `find_sections`, for the first hop
    sections_at_relay: Tensor | None = None  # [2, relayed rows, 1] the same, as the relay sees them
    sections_to_ranks: Tensor | None = None  # [2, relayed rows, K] the same for the second hop
    section_counts: Tensor | None = None  # [hop, sent or received, ranks, 2 * SECTIONS], on the CPU
    waves: Tensor | None = None  # [] the least count that any rank proposed, on the CPU


class _Hop(NamedTuple):
    """A hop has one row for each token and each rank that the token goes to."""

    sections: Tensor  # [2, T, K] from `find_sections`
    counts: Tensor  # [ranks, 2, SECTIONS] the rows of each section

    def positions(self, ops: Kernels) -> Tensor:
        """`[T, K]`: each token's rows in a buffer that is ordered by rank and then by token."""
        ranks = self.sections[0] // SECTIONS
        return ops.group_by_key(ranks, len(self.counts), strict=False).positions


class _NoticeFirst(ExactHandshake):
    """A rank that plans sends a notice before its header, so a rank that only sends a header must send one too."""

    def agree(self, signature: Signature, device: torch.device) -> None:
        self._send_empty_notice(device)
        super().agree(signature, device)

    def refuse(self, error: Exception, device: torch.device) -> None:
        self._send_empty_notice(usable_device(self.group, device))
        super().refuse(error, device)

    def _send_empty_notice(self, device: torch.device) -> None:
        header.exchange(self.group, torch.zeros(WORDS, dtype=torch.int32, device=device))


class TwoLevelAllToAll(ExactSizeTransport):
    """`AllToAll` for nodes that each have `ranks_per_node` consecutive ranks of `group`.

    Without that number, building it is a collective, which tells nodes apart by host name and torchrun's node rank.
    """

    extras_type = RelayedRoutes
    handshake_type = _NoticeFirst

    def __init__(
        self,
        num_experts: int,
        group: ProcessGroup,
        ranks_per_node: int | None = None,
        *,
        chunks: int = 1,
        fp8: bool = False,
        placement: Placement | None = None,
        waves: WaveCount = "auto",
        borrow: Borrow = "auto",
    ) -> None:
        super().__init__(num_experts, group, chunks=chunks, fp8=fp8, placement=placement, waves=waves, borrow=borrow)
        if ranks_per_node is None:
            ranks_per_node = find_ranks_per_node(group)
        require_at_most(_MOST_RANKS_PER_NODE, ranks_per_node=ranks_per_node)
        self.ranks_per_node = ranks_per_node
        self.nodes = count_nodes(group.size(), ranks_per_node)
        self.crosses_network |= self.nodes > 1
        self.key += f" {ranks_per_node}"
        self.borrower = borrower_for(self, ranks_per_node)

        node, self._local_rank = divmod(group.rank(), ranks_per_node)
        self._neighbours = slice(node * ranks_per_node, (node + 1) * ranks_per_node)
        self._relays = slice(self._local_rank, None, ranks_per_node)

        has_wide_nodes = ranks_per_node > _MOST_RANKS_IN_WAVES
        require_compatible(waves=waves not in ("auto", 1), wide_nodes=has_wide_nodes)
        if has_wide_nodes:
            self.most_waves = 1
        self._sections = 1 if has_wide_nodes else SECTIONS

    @property
    def _section_size(self) -> int:
        return self.slots.most_on_a_rank if self._sections == 1 else self.slots.section_size

    def plan(self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature) -> Plan[RelayedRoutes]:
        if not self.handshake.speed.is_settled and ids.is_cuda:
            self.handshake.measure_speed(signature, ids.device)
        homes = self.slots.homes[ids.device]
        home_ranks, indices = homes
        relays = torch.stack([home_ranks - home_ranks % self.ranks_per_node + self._local_rank, indices])
        first_hop = self._address(ops, ids, relays)
        to_relays = first_hop.positions(ops)
        notices = self._notify(first_hop.counts, self._address(ops, ids, homes).counts)
        notices = notices.to("cpu", non_blocking=True)  # The header's sync ends this copy too.
        direct = self.plan_directly(ops, ids, weights, signature)

        counts = self._read_notices(notices)
        splits = counts[..., :SECTIONS].sum(-1)
        arriving = direct.extras.splits[RECEIVED].view(self.nodes, -1)
        splits[_WITHIN, RECEIVED, self._neighbours] = arriving.sum(0)
        sent_to_relays = splits[_ACROSS, SENT]
        self.counter.on_host.cross_node_rows += int(sent_to_relays.sum() - sent_to_relays[self.slots.rank])

        # A relay gets each token's ids, and keeps those of its own node's slots.
        relayed = self._hop(ops, ids.int(), to_relays, splits[_ACROSS])
        first_slot = self.slots.on(self._neighbours.start).start
        end_slot = self.slots.on(self._neighbours.stop - 1).stop
        relayed = relayed.masked_fill((relayed < first_slot) | (relayed >= end_slot), -1)
        second_hop = self._address(ops, relayed, homes)
        grouping, weights = ops.reorder_rows(direct.grouping, direct.weights, _by_relay(arriving, ids.device))
        routes = RelayedRoutes(to_relays, second_hop.positions(ops), splits)

        if direct.extras.section_counts is not None:
            by_sender = direct.extras.section_counts[RECEIVED].unflatten(0, arriving.shape)
            counts[_WITHIN, RECEIVED, self._neighbours] = by_sender.sum(0)
            routes = routes._replace(
                sections_to_relays=first_hop.sections,
                sections_at_relay=ops.find_sections(relayed, relays, self._section_size).amax(2, keepdim=True),
                sections_to_ranks=second_hop.sections,
                section_counts=counts,
                waves=direct.extras.waves,
            )
        return Plan(grouping, weights, routes)

    def dispatch(self, ops: Kernels, plan: Plan[RelayedRoutes], rows: Tensor, keep: bool) -> Pending[Tensor]:
        routes = plan.extras
        relayed = self._hop(ops, rows, routes.to_relays, routes.splits[_ACROSS])
        return Ready(self._hop(ops, relayed, routes.to_ranks, routes.splits[_WITHIN]))

    def combine(self, ops: Kernels, plan: Plan[RelayedRoutes], outputs: UnreducedRows) -> Pending[Tensor]:
        routes = plan.extras
        across, within = routes.splits.tolist()
        at_relay = self.start_transfer(ops.sum_rows(*outputs), within[RECEIVED], within[SENT], overlap=False).wait()
        returning = self.start_transfer(ops.sum_rows(at_relay, routes.to_ranks), across[RECEIVED], across[SENT])
        return returning.then(functools.partial(ops.sum_rows, positions=routes.to_relays))

    def empty_plan(self, ids: Tensor, weights: Tensor) -> Plan[RelayedRoutes]:
        grouping, weights, direct = self.empty_direct_plan(ids, weights)
        relayed_rows = torch.library.get_ctx().new_dynamic_size()
        to_ranks = direct.positions.new_empty(relayed_rows, ids.shape[1])
        routes = RelayedRoutes(direct.positions, to_ranks, direct.splits.new_empty(2, *direct.splits.shape))
        if direct.section_counts is not None:
            routes = routes._replace(
                sections_to_relays=direct.sections,
                sections_at_relay=to_ranks.new_empty(2, relayed_rows, 1),
                sections_to_ranks=to_ranks.new_empty(2, *to_ranks.shape),
                section_counts=direct.splits.new_empty(2, *direct.section_counts.shape),
                waves=direct.waves,
            )
        return Plan(grouping, weights, routes)

    def start_waves(self, ops: Kernels, plan: Plan[RelayedRoutes], rows: Tensor, count: int) -> Exchange:
        routes = plan.extras
        assert routes.sections_to_relays is not None
        assert routes.section_counts is not None
        at_the_ends = torch.stack([routes.section_counts[_ACROSS, SENT], routes.section_counts[_WITHIN, RECEIVED]])
        return _RelayedWaves(self, ops, plan, rows, count, routes.sections_to_relays, at_the_ends)

    def _address(self, ops: Kernels, ids: Tensor, homes: Tensor) -> _Hop:
        counts = homes.new_zeros(self.slots.world_size, 2 * SECTIONS)
        sections = ops.find_sections(ids, homes, self._section_size, counts)
        return _Hop(sections, counts.unflatten(1, (2, SECTIONS)))

    def _hop(self, ops: Kernels, rows: Tensor, positions: Tensor, splits: Tensor) -> Tensor:
        send, receive = splits.tolist()
        return self.start_transfer(ops.spread_rows(rows, positions, sum(send)), send, receive, overlap=False).wait()

    def _notify(self, to_relays: Tensor, to_ranks: Tensor) -> Tensor:
        """Send each node the counts for its relay and its ranks. Returns `[sent or received, rank, WORDS]`."""
        counts = torch.cat([to_relays[self._relays, None], to_ranks.unflatten(0, (self.nodes, -1))], dim=1)
        words = counts[..., : self._sections].flatten(1)
        # The unused words carry `ranks_per_node`, so that the ranks can compare it.
        sent = words.new_full((self.slots.world_size, WORDS), self.ranks_per_node)
        sent[self._relays, : words.shape[1]] = words
        return torch.stack([sent, header.exchange(self.group, sent)])

    def _read_notices(self, notices: Tensor) -> Tensor:
        """`[hop, sent or received, rank, 2 * SECTIONS]`, less what arrives within the node, which the headers tell."""
        opinions = notices[RECEIVED, :, -1].tolist()
        if len(set(opinions)) > 1:
            raise Refusal(f"the ranks disagree on ranks_per_node: they have {opinions}")
        shape = torch.Size([1 + self.ranks_per_node, 2, self._sections])
        told = notices[:, self._relays, : shape.numel()].unflatten(2, shape)
        counts = notices.new_zeros(2, 2, self.slots.world_size, 2, SECTIONS, dtype=torch.int64)
        counts[_ACROSS, :, self._relays, :, : self._sections] = told[:, :, 0]
        counts[_WITHIN, SENT, self._neighbours, :, : self._sections] = told[RECEIVED, :, 1:].sum(0)
        return counts.flatten(3)


def pays_off(ranks: int, ranks_per_node: int, top_k: int, waves: WaveCount) -> bool:
    """Whether `TwoLevelAllToAll` can run, and would send less over the network than `AllToAll`."""
    most = _MOST_RANKS_PER_NODE if waves in ("auto", 1) else _MOST_RANKS_IN_WAVES
    return top_k > 1 and 1 < ranks_per_node < ranks and ranks_per_node <= most


class _RelayedWaves(ExactWaves):
    """A row crosses with the wave of its first expert on the node, and returns after that of its last."""

    def open_direction(self, direction: int, like: Tensor) -> StartTransfer:
        routes = self.plan.extras
        at_relay = torch.stack([routes.section_counts[_ACROSS, RECEIVED], routes.section_counts[_WITHIN, SENT]])
        pieces = self.cut_pieces(at_relay)[direction]
        places = self.ops.group_by_key(self.keys[routes.sections_at_relay[direction]], self.groups).positions
        by_rank = self.ops.group_by_key(self.keys[routes.sections_to_ranks[direction]], self.groups)
        return Relay(self.ops, self.start_transfer, direction, pieces, places, by_rank, like)


def _by_relay(arriving: Tensor, device: torch.device) -> Tensor:
    """`[R, 1]`: where each row of `arriving [nodes, ranks_per_node]` lands, since the rows come relay by relay."""
    counts = arriving.flatten()
    total = int(arriving.sum())
    ends_by_relay = arriving.T.flatten().cumsum(0).view(arriving.T.shape).T.flatten()
    shifts = ends_by_relay - counts.cumsum(0)
    shifts, counts = torch.stack([shifts, counts]).int().to(device, non_blocking=True)
    rows = torch.arange(total, dtype=torch.int32, device=device)
    return (rows + shifts.repeat_interleave(counts, output_size=total)).unsqueeze(1)
