"""The default transport: exact-size all-to-alls over NCCL or gloo, for one host sync a forward.

A token travels once to each rank that holds any of its experts. Ahead of the rows go records, one for each
assignment and sorted by expert, that name its row and carry its routing weight. The counts of both
ride on the header. So does each rank's count of waves, of which all take the least, and the rows of each section.
"""

import contextlib

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.config import WaveCount
from ep_moe.distributed.collective import all_to_all, usable_device
from ep_moe.distributed.pending import Pending, start_all_to_all
from ep_moe.kernels import Kernels
from ep_moe.kernels.checks import first_bad_id
from ep_moe.kernels.types import SECTIONS, Grouping, UnreducedRows
from ep_moe.layout.placement import Placement
from ep_moe.transport import handshake
from ep_moe.transport.base import Plan, Transport
from ep_moe.transport.collective_waves import BACK, OUT, CollectiveWaves, Piece, nccl_sms
from ep_moe.transport.handshake import ANY, FIXED_WORDS, WORDS, Signature
from ep_moe.transport.wave_count import cut
from ep_moe.transport.waves import Waves, wave_keys

_ROWS, _RECORDS, _COUNTS = range(FIXED_WORDS, FIXED_WORDS + 3)  # where `write_records` puts them in a message
_WAVES, _SECTION_COUNTS = 1 + Signature._fields.index("waves"), WORDS - 2 * SECTIONS
_FEW_ROWS = 256  # whose transfer is shorter than the host's work of moving it to another stream


class _Refused(Exception):
    """Some rank's header has the failure flag."""


class AllToAll(Transport):
    """Expert parallelism over `group`, where rank r holds the r-th contiguous block of experts.

    If the ranks do not divide `num_experts`, the first ones hold one more. `local_experts` is this rank's block,
    and `traffic` counts what it has sent. A `placement` arranges them otherwise. `TransportConfig` explains the rest.
    """

    has_idle_rows = False

    def __init__(
        self,
        num_experts: int,
        group: ProcessGroup,
        *,
        chunks: int = 1,
        fp8: bool = False,
        placement: Placement | None = None,
        waves: WaveCount = "auto",
    ) -> None:
        super().__init__(num_experts, group, chunks=chunks, fp8=fp8, placement=placement, waves=waves)

    def plan(self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature) -> Plan:
        slots, device = self.slots, ids.device
        headers = torch.empty(2, slots.world_size, WORDS, dtype=torch.int32, device=device)
        sent, received = headers.unbind()
        # A header has a fixed size. Counts that outgrow it follow in a message of their own.
        fits = (width := _COUNTS + slots.most_on_a_rank) <= _SECTION_COUNTS
        messages = sent if fits else sent.new_empty(slots.world_size, max(width, WORDS))
        header = handshake.fixed_words(signature, device)
        positions, records = ops.write_records(ids, weights, slots.homes(device), header, messages)
        sent, sections = sent if fits else sent.copy_(messages[:, :WORDS]), None
        if self.needs_sections(signature):
            sections = ops.find_sections(
                ids, slots.homes(device), slots.section_size, sent[:, _SECTION_COUNTS:].zero_()
            )
        all_to_all(self.group, received, sent)

        words = headers.cpu().numpy()  # the only host sync
        if words[0, 0, 0] or words[1, :, :FIXED_WORDS].tobytes() != words[0, :, :FIXED_WORDS].tobytes():
            _verify(words[1].tolist())
        splits, (send, receive) = torch.from_numpy(words[:, :, _ROWS].astype("int64")), words[:, :, _RECORDS].tolist()
        assignments, (rows_sent, rows) = sum(send), map(sum, splits.tolist())
        self._sent.assignments += assignments
        self._sent.rows += rows_sent

        received = received if fits else start_all_to_all(self.group, messages, overlap=False).wait()
        records = self._start(records[:assignments], send, receive, overlap=False).wait()
        grouping, weights = ops.read_records(records, received, FIXED_WORDS, slots.local_count, rows, ids.shape[1])
        if sections is None:
            return Plan(grouping, weights, (positions, splits))
        counts, waves = torch.tensor(words[:, :, _SECTION_COUNTS:], device="cpu"), words[1, :, _WAVES].min()
        return Plan(grouping, weights, (positions, splits, sections, counts, torch.tensor(waves, device="cpu")))

    def dispatch(self, ops: Kernels, plan: Plan, rows: Tensor, keep: bool) -> Pending[Tensor]:
        positions, (send, receive) = plan.extras[0], plan.extras[1].tolist()
        return self._start(ops.spread_rows(rows, positions, sum(send)), send, receive, overlap=False)

    def combine(self, ops: Kernels, plan: Plan, terms: UnreducedRows) -> Pending[Tensor]:
        positions, (receive, send) = plan.extras[0], plan.extras[1].tolist()
        is_long = sum(send) > _FEW_ROWS or not terms.rows.is_cuda
        returning = self._start(ops.sum_rows(*terms), send, receive, overlap=is_long)
        return returning.then(lambda rows: ops.sum_rows(rows, positions))

    def empty_plan(self, ids: Tensor, weights: Tensor) -> Plan:
        rows, records = (torch.library.get_ctx().new_dynamic_size() for _ in range(2))
        indices, top_k = ids.new_empty(ids.shape, dtype=torch.int32), ids.shape[1]
        grouping = Grouping.empty(indices, records, rows, top_k, self.slots.local_count)
        splits = torch.empty(2, self.group.size(), dtype=torch.int64, device="cpu")
        extras = [indices, splits]
        if self.most_waves > 1:
            counts = splits.new_empty(*splits.shape, 2 * SECTIONS, dtype=torch.int32)
            extras += [indices.new_empty(2, *ids.shape), counts, counts.new_empty(())]
        return Plan(grouping, weights.new_empty(rows, top_k), tuple(extras))

    def start_waves(self, ops: Kernels, plan: Plan, rows: Tensor, count: int) -> Waves:
        return ExactWaves(self, ops, plan, rows, count, *plan.extras[2:4])

    def spare_sms(self, device: torch.device, sms: int) -> int:
        return nccl_sms(self.group, device, sms)

    def agreed_waves(self, plan: Plan, proposed: int) -> int:
        return int(plan.extras[-1]) if proposed > 1 else 1

    def finds_bad_ids(self, device: torch.device) -> bool:
        return True

    def plan_chunks(self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature) -> list[Plan]:
        """A bad id is found on the device, so the first header only flags it. A second one carries the error's text."""
        with contextlib.suppress(_Refused):
            return super().plan_chunks(ops, ids, weights, signature)
        handshake.explain(self.group, first_bad_id(ids, self.num_experts), ids.device)

    def agree(self, signature: Signature, device: torch.device) -> None:
        _verify(handshake.exchange(self.group, handshake.header(signature, device)).tolist())

    def refuse(self, error: Exception, device: torch.device) -> None:
        handshake.exchange(self.group, handshake.refusal(error, usable_device(self.group, device)))
        handshake.explain(self.group, error, device)

    def _start(
        self, items: Tensor, send: list[int], receive: list[int], out: Tensor | None = None, overlap: bool = True
    ) -> Pending[Tensor]:
        length, width = items.shape
        self._sent.bytes += (length - send[self.slots.rank]) * width * items.itemsize
        return start_all_to_all(self.group, items, send, receive, out, overlap)


class ExactWaves(CollectiveWaves):
    """One piece for each wave and way, with just its rows: by rank, and then by token."""

    def __init__(
        self, transport: AllToAll, ops: Kernels, plan: Plan, rows: Tensor, count: int, sections: Tensor, counts: Tensor
    ) -> None:
        slots, device, self.sections = transport.slots, rows.device, sections
        self.cuts, ranks = cut(slots.sections, count), slots.world_size
        self.count, self.groups, self.keys = count, count * ranks, wave_keys(self.cuts, ranks, None, device)
        self.bounds = handshake.constant(slots.starts_of(self.cuts), device)
        sms = transport.spare_sms(device, ops.count_sms(device))
        super().__init__(ops, plan, rows, self.cut_pieces(counts), transport._start, sms)

    def cut_pieces(self, counts: Tensor) -> list[list[Piece]]:
        """Those of each way, from `counts [of tokens or of experts, ranks, 2 * SECTIONS]`."""
        by_wave = np.add.reduceat(counts.numpy().reshape(2, -1, 2, SECTIONS), self.cuts[:-1], axis=3)
        waves = range(self.count)
        return [[Piece(wave, *by_wave[:, :, way, wave].tolist()) for wave in waves] for way in (OUT, BACK)]

    def place_tokens(self, way: int) -> Tensor:
        return self.ops.group_by_key(self.keys[self.sections[way]], self.groups).positions

    def place_rows(self, way: int) -> Tensor:
        assert self.bounds is not None
        return self.ops.group_by_key(self.ops.find_waves(self.plan.grouping, self.bounds)[way], self.count).positions


def _verify(headers: list[list[int]]) -> None:
    if any(failed for failed, *_ in headers):
        raise _Refused
    for words in headers:
        words[_WAVES] = ANY
    handshake.verify(headers)
