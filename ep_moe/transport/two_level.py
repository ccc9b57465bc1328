"""The transport for groups that span machines: a token crosses the network once for each node that it needs.

It goes first to its relay on that node, which is the rank with the sender's local number, and from there to its
experts' ranks. On the way back, the relay sums the node's results. Headers and records are small, and go straight to
the experts' ranks as they do in `AllToAll`. A notice ahead of the header tells the relays what to expect.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.config import WaveCount, require_at_most
from ep_moe.distributed.collective import usable_device
from ep_moe.distributed.pending import Pending, Ready
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import SECTIONS, UnreducedRows
from ep_moe.layout.placement import Placement, count_nodes
from ep_moe.transport import handshake
from ep_moe.transport.all_to_all import AllToAll, ExactWaves
from ep_moe.transport.base import Plan
from ep_moe.transport.collective_waves import Exchange
from ep_moe.transport.handshake import WORDS, Refusal, Signature
from ep_moe.transport.nodes import find_ranks_per_node
from ep_moe.transport.relay import Relay
from ep_moe.transport.waves import Waves

_MOST_RANKS_PER_NODE, _MOST_IN_WAVES = 128, 8  # whose counts fit in a notice: in all, and by section
_ACROSS, _WITHIN = _SEND, _RECEIVE = 0, 1


class _Hop(NamedTuple):
    """One row for each token and each rank that it goes to."""

    sections: Tensor  # [2, T, K], as `find_sections` gives them
    counts: Tensor  # [ranks, 2, SECTIONS], likewise

    def positions(self, ops: Kernels) -> Tensor:
        """`[T, K]`, by rank and then by token."""
        return ops.group_by_key(self.sections[0] // SECTIONS, len(self.counts), strict=False).positions


class TwoLevelAllToAll(AllToAll):
    """`AllToAll` for nodes that each have `ranks_per_node` consecutive ranks of `group`.

    Without that number, building it is a collective, which tells nodes apart by host name and torchrun's node rank.
    """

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
    ) -> None:
        super().__init__(num_experts, group, chunks=chunks, fp8=fp8, placement=placement, waves=waves)
        ranks_per_node = find_ranks_per_node(group) if ranks_per_node is None else ranks_per_node
        require_at_most(_MOST_RANKS_PER_NODE, ranks_per_node=ranks_per_node)
        self.ranks_per_node, self.nodes = ranks_per_node, count_nodes(group.size(), ranks_per_node)
        self.crosses_network |= self.nodes > 1
        self._node, self._local = divmod(group.rank(), ranks_per_node)
        self._sections, self._section_size = SECTIONS, self.slots.section_size
        if ranks_per_node > _MOST_IN_WAVES:
            if waves not in ("auto", 1):
                raise ValueError(f"nodes of over {_MOST_IN_WAVES} ranks run as one wave; leave out waves")
            self.most_waves, self._sections, self._section_size = 1, 1, self.slots.most_on_a_rank
        self.key += f" {ranks_per_node}"

    def plan(self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature) -> Plan:
        """The extras are each hop's positions and splits, and for waves their sections and the counts of those."""
        homes = self.slots.homes(ids.device)
        relays = torch.stack([homes[0] - homes[0] % self.ranks_per_node + self._local, homes[1]])
        across = self._address(ops, ids, relays)
        to_relays = across.positions(ops)
        notices = self._notify(across.counts, self._address(ops, ids, homes).counts)
        notices = notices.to("cpu", non_blocking=True)  # the header's sync ends this copy too
        direct = super().plan(ops, ids, weights, signature)

        counts = self._read(notices)
        splits, arriving = counts[..., :SECTIONS].sum(-1), direct.extras[1][_RECEIVE].view(self.nodes, -1)
        splits[_WITHIN, _RECEIVE, self._neighbours] = arriving.sum(0)
        self._sent.cross_node_rows += int(splits[_ACROSS, _SEND].sum() - splits[_ACROSS, _SEND, self.slots.rank])
        relayed = self._hop(ops, ids.int(), to_relays, *splits[_ACROSS].tolist())
        start, stop = self.slots.on(self._neighbours.start).start, self.slots.on(self._neighbours.stop - 1).stop
        relayed = relayed.masked_fill((relayed < start) | (relayed >= stop), -1)
        within = self._address(ops, relayed, homes)
        grouping, weights = ops.reorder_rows(direct.grouping, direct.weights, _by_relay(arriving, ids.device))
        extras = [to_relays, within.positions(ops), splits]
        if self.needs_sections(signature):
            *_, direct_counts, waves = direct.extras
            counts[_WITHIN, _RECEIVE, self._neighbours] = direct_counts[_RECEIVE].unflatten(0, arriving.shape).sum(0)
            at_relay = ops.find_sections(relayed, relays, self._section_size).amax(2, keepdim=True)
            extras += [at_relay, within.sections, across.sections, counts, waves]
        return Plan(grouping, weights, tuple(extras))

    def dispatch(self, ops: Kernels, plan: Plan, rows: Tensor, keep: bool) -> Pending[Tensor]:
        to_relays, to_ranks, splits, *_ = plan.extras
        across, within = splits.tolist()
        return Ready(self._hop(ops, self._hop(ops, rows, to_relays, *across), to_ranks, *within))

    def combine(self, ops: Kernels, plan: Plan, terms: UnreducedRows) -> Pending[Tensor]:
        to_relays, to_ranks, splits, *_ = plan.extras
        across, within = splits.tolist()
        results = self._start(ops.sum_rows(*terms), within[_RECEIVE], within[_SEND], overlap=False).wait()
        returning = self._start(ops.sum_rows(results, to_ranks), across[_RECEIVE], across[_SEND])
        return returning.then(lambda rows: ops.sum_rows(rows, to_relays))

    def empty_plan(self, ids: Tensor, weights: Tensor) -> Plan:
        grouping, weights, (to_relays, splits, *for_waves) = super().empty_plan(ids, weights)
        to_ranks = to_relays.new_empty(torch.library.get_ctx().new_dynamic_size(), ids.shape[1])
        extras = [to_relays, to_ranks, splits.new_empty(2, *splits.shape)]
        if for_waves:
            sections, counts, waves = for_waves
            extras += [sections.new_empty(2, to_ranks.shape[0], width) for width in (1, ids.shape[1])]
            extras += [sections, splits.new_empty(2, *counts.shape), waves]
        return Plan(grouping, weights, tuple(extras))

    def start_waves(self, ops: Kernels, plan: Plan, rows: Tensor, count: int) -> Waves:
        *_, sections, counts, _ = plan.extras
        at_the_ends = torch.stack([counts[_ACROSS, _SEND], counts[_WITHIN, _RECEIVE]])
        return _RelayedWaves(self, ops, plan, rows, count, sections, at_the_ends)

    def agree(self, signature: Signature, device: torch.device) -> None:
        self._notify_of_nothing(device)
        super().agree(signature, device)

    def refuse(self, error: Exception, device: torch.device) -> None:
        self._notify_of_nothing(usable_device(self.group, device))
        super().refuse(error, device)

    @property
    def _neighbours(self) -> slice:
        return slice(self._node * self.ranks_per_node, (self._node + 1) * self.ranks_per_node)

    @property
    def _relays(self) -> slice:
        return slice(self._local, None, self.ranks_per_node)

    def _address(self, ops: Kernels, ids: Tensor, homes: Tensor) -> _Hop:
        counts = homes.new_zeros(self.slots.world_size, 2 * SECTIONS)
        sections = ops.find_sections(ids, homes, self._section_size, counts)
        return _Hop(sections, counts.unflatten(1, (2, SECTIONS)))

    def _hop(self, ops: Kernels, rows: Tensor, positions: Tensor, send: list[int], receive: list[int]) -> Tensor:
        return self._start(ops.spread_rows(rows, positions, sum(send)), send, receive, overlap=False).wait()

    def _notify(self, to_relays: Tensor, to_ranks: Tensor) -> Tensor:
        """Send each node the counts for its relay and its ranks. Returns `[sent or received, rank, WORDS]`."""
        counts = torch.cat([to_relays[self._relays, None], to_ranks.unflatten(0, (self.nodes, -1))], dim=1)
        words = counts[..., : self._sections].flatten(1)
        sent = words.new_full((self.slots.world_size, WORDS), self.ranks_per_node)
        sent[self._relays, : words.shape[1]] = words
        return torch.stack([sent, handshake.exchange(self.group, sent)])

    def _notify_of_nothing(self, device: torch.device) -> None:
        """A rank that plans sends a notice before its header, so one that only sends a header must too."""
        handshake.exchange(self.group, torch.zeros(WORDS, dtype=torch.int32, device=device))

    def _read(self, notices: Tensor) -> Tensor:
        """`[hop, send or receive, rank, 2 * SECTIONS]`, less what arrives within the node, which the headers tell."""
        if len(set(opinions := notices[_RECEIVE, :, -1].tolist())) > 1:
            raise Refusal(f"the ranks disagree on ranks_per_node: they have {opinions}")
        shape = 1 + self.ranks_per_node, 2, self._sections
        told = notices[:, self._relays, : torch.Size(shape).numel()].unflatten(2, shape)
        counts = notices.new_zeros(2, 2, self.slots.world_size, 2, SECTIONS, dtype=torch.int64)
        counts[_ACROSS, :, self._relays, :, : self._sections] = told[:, :, 0]
        counts[_WITHIN, _SEND, self._neighbours, :, : self._sections] = told[_RECEIVE, :, 1:].sum(0)
        return counts.flatten(3)


def pays_off(ranks: int, ranks_per_node: int, top_k: int, waves: WaveCount) -> bool:
    """Whether it can run, and would send less over the network than `AllToAll`."""
    most = _MOST_RANKS_PER_NODE if waves in ("auto", 1) else _MOST_IN_WAVES
    return top_k > 1 and 1 < ranks_per_node < ranks and ranks_per_node <= most


class _RelayedWaves(ExactWaves):
    """A row crosses with the wave of its first expert on the node, and returns after that of its last."""

    def start_way(self, way: int, like: Tensor) -> Exchange:
        *_, at_relay, to_ranks, _, counts, _ = self.plan.extras
        pieces = self.cut_pieces(torch.stack([counts[_ACROSS, _RECEIVE], counts[_WITHIN, _SEND]]))[way]
        places, by_rank = (self.ops.group_by_key(self.keys[keys[way]], self.groups) for keys in (at_relay, to_ranks))
        return Relay(self.ops, self.exchange, way, pieces, places.positions, by_rank, like)


def _by_relay(arriving: Tensor, device: torch.device) -> Tensor:
    """`[R, 1]`: where each row of `arriving [nodes, ranks_per_node]` lands, since they come relay by relay."""
    counts, total = arriving.flatten(), int(arriving.sum())
    shifts = arriving.T.flatten().cumsum(0).view(arriving.T.shape).T.flatten() - counts.cumsum(0)
    shifts, counts = torch.stack([shifts, counts]).int().to(device, non_blocking=True)
    rows = torch.arange(total, dtype=torch.int32, device=device)
    return (rows + shifts.repeat_interleave(counts, output_size=total)).unsqueeze(1)
