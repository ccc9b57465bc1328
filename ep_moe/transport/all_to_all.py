"""The default transport: exact-size all-to-alls over NCCL or gloo, for one host sync a forward.

A token travels once to each rank that holds any of its experts. Ahead of the rows go records, one for each
assignment and sorted by expert, that name a slot among those rows and carry its routing weight. The counts of both
ride on the header.
"""

import contextlib
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from ep_moe.kernels.checks import first_bad_id, invalid_ids
from ep_moe.kernels.permutation import generate_permute_indices
from ep_moe.kernels.types import Grouping, Terms
from ep_moe.placement.layout import Placement
from ep_moe.transport import handshake
from ep_moe.transport.base import Plan, Transport
from ep_moe.transport.handshake import FIXED_WORDS, WORDS, Signature
from ep_moe.transport.pending import Pending, start_all_to_all

_COUNTS = FIXED_WORDS + 2  # where the count for each expert starts, after those of rows and of records


class _Sizes(NamedTuple):
    """What the exchange of counts tells a rank."""

    rows: list[list[int]]  # how many go to each rank, and how many come from each
    records: list[list[int]]  # the same
    rows_from: Tensor  # [ranks]
    counts: Tensor  # [ranks, experts per rank] of the records to come


class _Refused(Exception):
    """Some rank's header has the failure flag."""


class AllToAll(Transport):
    """Expert parallelism over `group`, where rank r holds the r-th contiguous block of experts.

    If the ranks do not divide `num_experts`, the first ones hold one more. `local_experts` is this rank's block,
    and `traffic` counts what it has sent. A `placement` arranges them otherwise. `TransportConfig` explains the rest.
    """

    def __init__(
        self,
        num_experts: int,
        group: ProcessGroup,
        *,
        chunks: int = 1,
        fp8: bool = False,
        placement: Placement | None = None,
    ) -> None:
        super().__init__(num_experts, group, chunks=chunks, fp8=fp8, placement=placement)
        blocks = [self.slots.on(rank) for rank in range(group.size())]
        # Each table maps -1 to "none" through one more entry at the end of what is indexed.
        self._rank_of_slot = (*(rank for rank, block in enumerate(blocks) for _ in block), -1)
        width = max(map(len, blocks))
        self._slots_by_rank = tuple(slot for block in blocks for slot in [*block, *[-1] * (width - len(block))])

    def plan(self, ops: ModuleType, ids: Tensor, weights: Tensor, signature: Signature) -> Plan:
        ranks, invalid = self.group.size(), invalid_ids(ids, self.slots.count)
        ids = ids.masked_fill(invalid, -1)
        by_expert = ops.group_by_key(ids, self.slots.count)
        destinations = handshake.constant(self._rank_of_slot, ids.device)[ids]
        by_rank, addresses = _one_row_per_destination(ops, destinations, ranks)
        counts = pad(by_expert.offsets.diff(), (0, 1))[handshake.constant(self._slots_by_rank, ids.device)]
        sizes = self._exchange_counts(signature, by_rank.offsets.diff(), counts.view(ranks, -1), invalid.any())
        self._sent.assignments += (assignments := sum(sizes.records[0]))
        self._sent.rows += sum(sizes.rows[0])

        records = torch.cat([weights.contiguous().view(-1, 1).view(torch.int32), addresses.view(-1, 1)], dim=1)
        arrived = self._start(records[by_expert.slots[:assignments]], *sizes.records).wait()
        extras = by_rank.positions, torch.tensor(sizes.rows, device="cpu")
        return Plan(*self._read_records(ops, arrived, sizes, weights), extras)

    def dispatch(self, ops: ModuleType, plan: Plan, rows: Tensor, keep: bool) -> Pending[Tensor]:
        positions, (send, receive) = plan.extras[0], plan.extras[1].tolist()
        return self._start(ops.spread_rows(rows, positions, sum(send)), send, receive)

    def combine(self, ops: ModuleType, plan: Plan, terms: Terms) -> Pending[Tensor]:
        positions, (receive, send) = plan.extras[0], plan.extras[1].tolist()
        return self._start(ops.sum_rows(*terms), send, receive).then(lambda rows: ops.sum_rows(rows, positions))

    def empty_plan(self, ids: Tensor, weights: Tensor) -> Plan:
        rows, records = (torch.library.get_ctx().new_dynamic_size() for _ in range(2))
        indices, top_k = ids.new_empty(ids.shape, dtype=torch.int32), ids.shape[1]
        grouping = Grouping.empty(indices, records, rows, top_k, self.slots.local_count)
        splits = torch.empty(2, self.group.size(), dtype=torch.int64, device="cpu")
        return Plan(grouping, weights.new_empty(rows, top_k), (indices, splits))

    def finds_bad_ids(self, device: torch.device) -> bool:
        return True

    def plan_chunks(self, ops: ModuleType, ids: Tensor, weights: Tensor, signature: Signature) -> list[Plan]:
        """A failure takes two rounds: a bad id is found on the device, and explained only after the first."""
        with contextlib.suppress(_Refused):
            return super().plan_chunks(ops, ids, weights, signature)
        handshake.explain(self.group, first_bad_id(ids, self.num_experts), ids.device)

    def agree(self, signature: Signature, device: torch.device) -> None:
        _verify(handshake.exchange(self.group, handshake.header(signature, device)).tolist())

    def refuse(self, error: Exception, device: torch.device) -> None:
        handshake.exchange(self.group, handshake.refusal(error, handshake.usable_device(self.group, device)))
        handshake.explain(self.group, error, device)

    def _exchange_counts(self, signature: Signature, rows: Tensor, counts: Tensor, has_bad_ids: Tensor) -> _Sizes:
        """Tell each rank its `rows [ranks]` and `counts [ranks, experts per rank]`, with one host sync."""
        (ranks, width), room = counts.shape, WORDS - _COUNTS
        fixed = torch.cat([has_bad_ids.int().view(1), handshake.header(signature, rows.device)[1:FIXED_WORDS]])
        totals = torch.stack([rows, counts.sum(1, dtype=torch.int32)], dim=1)
        sent = torch.cat([fixed.expand(ranks, -1), totals, pad(counts, (0, room - width))], dim=1)
        received = handshake.exchange(self.group, sent)
        both = torch.stack([sent[:, :_COUNTS], received[:, :_COUNTS]]).cpu()
        _verify(both[1].tolist())
        counts = received[:, _COUNTS:][:, :width] if width <= room else start_all_to_all(self.group, counts).wait()
        row_sizes, record_sizes = both.permute(2, 0, 1)[FIXED_WORDS:].tolist()
        return _Sizes(row_sizes, record_sizes, received[:, FIXED_WORDS], counts)

    def _read_records(self, ops: ModuleType, records: Tensor, sizes: _Sizes, like: Tensor) -> tuple[Grouping, Tensor]:
        """The assignments of the rows that will arrive, by local expert, and their routing weights."""
        rows, top_k, local = sum(sizes.rows[1]), like.shape[1], self.slots.local_count
        first_row = sizes.rows_from.cumsum(0, dtype=torch.int32) - sizes.rows_from
        slots = records[:, -1] + top_k * first_row.repeat_interleave(sizes.counts.sum(1), output_size=len(records))
        weights = like.new_zeros(rows, top_k)
        weights.view(-1, 1).view(torch.int32)[slots] = records[:, :-1]
        order, _, ends = generate_permute_indices(
            sizes.counts[:, :local], local, self.group.size(), len(slots), alignment=1, pad_empty=False, backend=ops
        )
        return Grouping.from_slots(slots[order], pad(ends, (1, 0)), rows, top_k), weights

    def _start(self, items: Tensor, send: list[int], receive: list[int]) -> Pending[Tensor]:
        self._sent.bytes += (len(items) - send[self.group.rank()]) * items.shape[1] * items.itemsize
        return start_all_to_all(self.group, items, send, receive)


def _verify(headers: list[list[int]]) -> None:
    if any(failed for failed, *_ in headers):
        raise _Refused
    handshake.verify(headers)


def _one_row_per_destination(ops: ModuleType, destinations: Tensor, ranks: int) -> tuple[Grouping, Tensor]:
    """Group tokens by the ranks in `destinations [T, K]`, and renumber each slot within the rows its rank gets."""
    top_k = destinations.shape[1]
    k = torch.arange(top_k, dtype=torch.int32, device=destinations.device)
    first_alike = (destinations[:, :, None] == destinations[:, None, :]).byte().argmax(2)
    by_rank = ops.group_by_key(destinations.masked_fill(first_alike != k, -1), ranks)
    row = by_rank.positions.gather(1, first_alike) - by_rank.offsets[destinations]
    return by_rank, row * top_k + k
