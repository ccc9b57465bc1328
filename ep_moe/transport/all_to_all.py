"""The default transport: exact-size all-to-alls over NCCL or gloo, for one host sync per forward.

A token travels once to each rank that holds any of its experts. Ahead of the rows go records, one for each assignment
and sorted by expert, that name its row and carry its routing weight. The counts of rows and records ride on the header.
So do each rank's count of waves, of which all take the least, and the count of rows in each section.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.config import Borrow, WaveCount
from ep_moe.distributed.collective import start_all_to_all, usable_device
from ep_moe.distributed.pending import Pending
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import SECTIONS, Grouping, UnreducedRows
from ep_moe.layout.expert_layout import ExpertLayout
from ep_moe.layout.placement import Placement
from ep_moe.transport import header
from ep_moe.transport.base import Plan, Transport
from ep_moe.transport.collective_waves import BACK, OUT, CollectiveWaves, Piece, nccl_sms
from ep_moe.transport.constants import constant
from ep_moe.transport.exchange import Exchange, needs_sections, wave_keys
from ep_moe.transport.handshake import Flagged, Handshake
from ep_moe.transport.header import ANY, FIXED_WORDS, LEAST_EXCESS_WORD, WAVES_WORD, WORDS, Signature
from ep_moe.transport.speed import measure, speed_of
from ep_moe.transport.traffic import TrafficCounter
from ep_moe.transport.wave_count import cut

# A message to one rank has these words after its fixed ones. `write_records` writes the first three kinds.
ROW_COUNT = FIXED_WORDS
RECORD_COUNT = FIXED_WORDS + 1
EXPERT_COUNTS = FIXED_WORDS + 2
_SECTION_COUNTS = WORDS - 2 * SECTIONS

# Counts for both directions have these two indices along their first dimension.
SENT = 0
RECEIVED = 1

# A transfer within either of these sizes is shorter than the host's work of moving it to another stream.
_FEW_ROWS = 256
_FEW_BYTES = 2**20


class Routes(NamedTuple):
    """The extras of `AllToAll`'s plans. Only a plan that may run in waves has the last three."""

    positions: Tensor  # [T, K] each token's row in the send buffer, once for each rank and otherwise -1
    splits: Tensor  # [sent or received, ranks] the counts of rows, on the CPU
    sections: Tensor | None = None  # [2, T, K] from `find_sections`
    section_counts: Tensor | None = None  # [sent or received, ranks, 2 * SECTIONS], on the CPU
    waves: Tensor | None = None  # [] the least count that any rank proposed, on the CPU


class ExactHandshake(Handshake):
    """A kernel finds a bad id, so the first header only flags a failure. A second one carries the error's text."""

    def __init__(self, layout: ExpertLayout, counter: TrafficCounter) -> None:
        super().__init__(layout, counter)
        self.speed = speed_of(self.group)

    def measure_speed(self, signature: Signature, device: torch.device) -> None:
        """This comes before the plan of the group's first call on a GPU."""
        self.agree(signature, device)  # No rank may start to measure unless all do.
        measure(self.speed, self.group, device)

    def agree(self, signature: Signature, device: torch.device) -> None:
        verify_headers(header.exchange(self.group, header.whole(signature, device)).tolist())

    def agreed_waves(self, extras: Any, proposed: int) -> int:
        return int(extras.waves)

    def finds_bad_ids(self, device: torch.device) -> bool:
        return True

    def refuse(self, error: Exception, device: torch.device) -> None:
        header.exchange(self.group, header.refusal(error, usable_device(self.group, device)))
        header.explain(self.group, error, device)


class ExactSizeTransport(Transport):
    """What the transports share that sync with the host, in order to send only real rows."""

    handshake_type = ExactHandshake
    handshake: ExactHandshake
    has_idle_rows = False

    def spare_sms(self, device: torch.device, sms: int) -> int:
        return nccl_sms(self.group, device, sms)

    def plan_directly(self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature) -> Plan[Routes]:
        """The plan for rows that go straight to their experts' ranks."""
        slots = self.slots
        device = ids.device
        homes = slots.homes[device]
        headers = torch.empty(2, slots.world_size, WORDS, dtype=torch.int32, device=device)
        sent, received = headers.unbind()

        # A header has a fixed size. Counts that outgrow it follow in a message of their own.
        message_words = EXPERT_COUNTS + slots.most_on_a_rank
        counts_fit = message_words <= _SECTION_COUNTS
        messages = sent if counts_fit else sent.new_empty(slots.world_size, max(message_words, WORDS))
        positions, records = ops.write_records(ids, weights, homes, header.fixed_words(signature, device), messages)
        if not counts_fit:
            sent.copy_(messages[:, :WORDS])
        sections = None
        if needs_sections(signature, self.most_waves):
            sections = ops.find_sections(ids, homes, slots.section_size, sent[:, _SECTION_COUNTS:].zero_())
        start_all_to_all(self.group, sent, out=received, overlap=False)

        words = headers.cpu().numpy()  # This is the only host sync.
        has_failed = words[SENT, 0, 0]
        if has_failed or words[RECEIVED, :, :FIXED_WORDS].tobytes() != words[SENT, :, :FIXED_WORDS].tobytes():
            verify_headers(words[RECEIVED].tolist())
        splits = words[:, :, ROW_COUNT].astype("int64")
        rows_sent, rows_received = map(sum, splits.tolist())
        records_sent, records_received = words[:, :, RECORD_COUNT].tolist()
        assignments = sum(records_sent)
        traffic = self.counter.on_host
        traffic.assignments += assignments
        traffic.rows += rows_sent
        traffic.computed += sum(records_received)

        if not counts_fit:
            received = start_all_to_all(self.group, messages, overlap=False).wait()
        records = self.start_transfer(records[:assignments], records_sent, records_received, overlap=False).wait()
        top_k = ids.shape[1]
        grouping, weights = ops.read_records(records, received, FIXED_WORDS, slots.local_count, rows_received, top_k)
        if sections is None:
            return Plan(grouping, weights, Routes(positions, torch.from_numpy(splits)))
        section_counts = torch.tensor(words[:, :, _SECTION_COUNTS:], device="cpu")
        waves = torch.tensor(words[RECEIVED, :, WAVES_WORD].min(), device="cpu")
        return Plan(grouping, weights, Routes(positions, torch.from_numpy(splits), sections, section_counts, waves))

    def empty_direct_plan(self, ids: Tensor, weights: Tensor) -> Plan[Routes]:
        rows = torch.library.get_ctx().new_dynamic_size()
        records = torch.library.get_ctx().new_dynamic_size()
        top_k = ids.shape[1]
        positions = ids.new_empty(ids.shape, dtype=torch.int32)
        splits = torch.empty(2, self.group.size(), dtype=torch.int64, device="cpu")
        routes = Routes(positions, splits)
        if self.most_waves > 1:
            routes = routes._replace(
                sections=positions.new_empty(2, *ids.shape),
                section_counts=splits.new_empty(*splits.shape, 2 * SECTIONS, dtype=torch.int32),
                waves=splits.new_empty((), dtype=torch.int32),
            )
        grouping = Grouping.empty(positions, records, rows, top_k, self.slots.local_count)
        return Plan(grouping, weights.new_empty(rows, top_k), routes)

    def start_transfer(
        self, items: Tensor, send: list[int], receive: list[int], out: Tensor | None = None, overlap: bool = True
    ) -> Pending[Tensor]:
        """An all-to-all of `items [N, width]` that counts its bytes."""
        length, width = items.shape
        self.counter.on_host.bytes += (length - send[self.slots.rank]) * width * items.itemsize
        return start_all_to_all(self.group, items, send, receive, out, overlap)


class AllToAll(ExactSizeTransport):
    """Expert parallelism over `group`, where rank r holds the r-th contiguous block of experts.

    If the ranks do not divide `num_experts`, the first ones hold one more. `local_experts` is this rank's block,
    and `traffic` counts what it has sent. A `placement` arranges them otherwise. `TransportConfig` explains the rest.
    """

    extras_type: type[tuple[Any, ...]] = Routes

    def __init__(
        self,
        num_experts: int,
        group: ProcessGroup,
        *,
        chunks: int = 1,
        fp8: bool = False,
        placement: Placement | None = None,
        waves: WaveCount = "auto",
        borrow: Borrow = "auto",
    ) -> None:
        super().__init__(num_experts, group, chunks=chunks, fp8=fp8, placement=placement, waves=waves, borrow=borrow)

    def plan(self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature) -> Plan[Routes]:
        if not self.handshake.speed.is_settled and ids.is_cuda:
            self.handshake.measure_speed(signature, ids.device)
        return self.plan_directly(ops, ids, weights, signature)

    def empty_plan(self, ids: Tensor, weights: Tensor) -> Plan[Routes]:
        return self.empty_direct_plan(ids, weights)

    def dispatch(self, ops: Kernels, plan: Plan[Routes], rows: Tensor, keep: bool) -> Pending[Tensor]:
        send, receive = plan.extras.splits.tolist()
        spread = ops.spread_rows(rows, plan.extras.positions, sum(send))
        return self.start_transfer(spread, send, receive, overlap=False)

    def combine(self, ops: Kernels, plan: Plan[Routes], outputs: UnreducedRows) -> Pending[Tensor]:
        return self._send_back(ops, plan.extras, ops.sum_rows(*outputs))

    def combine_reduced(self, ops: Kernels, plan: Plan[Routes], rows: Tensor) -> Pending[Tensor]:
        if self.has_own_transfers:
            return super().combine_reduced(ops, plan, rows)
        return self._send_back(ops, plan.extras, rows)

    def start_waves(self, ops: Kernels, plan: Plan[Routes], rows: Tensor, count: int) -> Exchange:
        routes = plan.extras
        assert routes.sections is not None
        assert routes.section_counts is not None
        return ExactWaves(self, ops, plan, rows, count, routes.sections, routes.section_counts)

    def _send_back(self, ops: Kernels, routes: Routes, rows: Tensor) -> Pending[Tensor]:
        receive, send = routes.splits.tolist()
        is_short = rows.is_cuda and (sum(send) <= _FEW_ROWS or rows.nbytes <= _FEW_BYTES)
        returning = self.start_transfer(rows, send, receive, overlap=not is_short)
        return returning.then(functools.partial(ops.sum_rows, positions=routes.positions))


class ExactWaves(CollectiveWaves):
    """There is one piece for each wave and direction. It has just that wave's rows, by rank and then by token."""

    bounds: Tensor

    def __init__(
        self,
        transport: ExactSizeTransport,
        ops: Kernels,
        plan: Plan[Any],
        rows: Tensor,
        count: int,
        sections: Tensor,
        section_counts: Tensor,
    ) -> None:
        slots = transport.slots
        device = rows.device
        self.sections = sections
        self.count = count
        self.cuts = cut(slots.sections, count)
        self.groups = count * slots.world_size
        self.keys = wave_keys(self.cuts, slots.world_size, None, device)
        self.bounds = constant(slots.starts_of(self.cuts), device)
        sms = transport.spare_sms(device, ops.count_sms(device))
        super().__init__(ops, plan, rows, self.cut_pieces(section_counts), transport.start_transfer, sms)

    def cut_pieces(self, section_counts: Tensor) -> list[list[Piece]]:
        """The pieces of each direction, from `section_counts [token side or expert side, ranks, 2 * SECTIONS]`."""
        by_section = section_counts.numpy().reshape(2, -1, 2, SECTIONS)
        by_wave = np.add.reduceat(by_section, self.cuts[:-1], axis=3)
        return [
            [Piece(wave, *by_wave[:, :, direction, wave].tolist()) for wave in range(self.count)]
            for direction in (OUT, BACK)
        ]

    def place_tokens(self, direction: int) -> Tensor:
        return self.ops.group_by_key(self.keys[self.sections[direction]], self.groups).positions

    def place_rows(self, direction: int) -> Tensor:
        waves = self.ops.find_waves(self.plan.grouping, self.bounds)[direction]
        return self.ops.group_by_key(waves, self.count).positions


def verify_headers(headers: list[list[int]]) -> None:
    if header.any_failed(headers):
        raise Flagged
    for words in headers:
        words[WAVES_WORD] = ANY
        words[LEAST_EXCESS_WORD] = ANY
    header.verify(headers)
