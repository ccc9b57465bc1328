"""Planning a call over a link. The plan has the rows, the order and so the bits that `AllToAll`'s has."""

import numpy as np
import torch
from torch import Tensor

from ep_moe.kernels.types import fp8_row_layout
from ep_moe.kernels.types.streams import MOST_PEERS, MOST_STREAMED_TOP_K, RECORD_WORDS, STREAMED_ROW_ALIGNMENT
from ep_moe.layout.slots import Slots
from ep_moe.transport import header
from ep_moe.transport.all_to_all import EXPERT_COUNTS, RECORD_COUNT, ROW_COUNT, verify_headers
from ep_moe.transport.base import Plan
from ep_moe.transport.header import FIXED_WORDS, WAVES_WORD, WORDS, Signature
from ep_moe.transport.streaming.exchange import StreamedRoutes
from ep_moe.transport.streaming.link import Link
from ep_moe.transport.streaming.memory import Room
from ep_moe.transport.traffic import Traffic

# `swap_messages` ends each message with these words.
_ASSIGNMENTS = WORDS - MOST_PEERS - 1
_ROWS_FOR_EACH = WORDS - MOST_PEERS
_MOST_EXPERTS_ON_A_RANK = _ASSIGNMENTS - EXPERT_COUNTS
_RECORD_BYTES = RECORD_WORDS * torch.int32.itemsize


def can_stream(signature: Signature, slots: Slots) -> bool:
    """Whether the kernels take calls of this form."""
    return (
        signature.dtype != torch.float64
        and signature.hidden_size * signature.dtype.itemsize % STREAMED_ROW_ALIGNMENT == 0
        and signature.top_k <= MOST_STREAMED_TOP_K
        and slots.most_on_a_rank <= _MOST_EXPERTS_ON_A_RANK
    )


def swap_headers(link: Link, slots: Slots, words: Tensor) -> list[list[int]]:
    """Only the headers. It pairs up with the other ranks' `plan_streams`."""
    messages, _ = link.swap_messages(words.repeat(link.ranks, 1), None, slots)
    return messages.tolist()


def plan_streams(
    link: Link, slots: Slots, ids: Tensor, weights: Tensor, signature: Signature, traffic: Traffic
) -> Plan[StreamedRoutes] | None:
    """None, on all ranks, if the buffers cannot grow to hold the call."""
    ops = link.ops
    device = ids.device
    top_k = ids.shape[1]
    sent = ids.new_empty(link.ranks, WORDS, dtype=torch.int32)
    if slots.count < link.ranks * slots.most_on_a_rank:
        sent.zero_()  # No kernel writes the counts of the experts that a rank lacks.
    fixed_words = header.fixed_words(signature, device)
    positions, records = ops.write_records(ids, weights, slots.homes[device], fixed_words, sent, True)
    messages, starts = link.swap_messages(sent, records, slots)  # This is the only host sync.
    headers = messages[:, :FIXED_WORDS].tobytes()
    if messages[0, 0] or headers != headers[: 4 * FIXED_WORDS] * link.ranks:
        verify_headers(messages.tolist())

    # Every rank has the counts of rows between all pairs of ranks.
    row_counts = messages[:, _ROWS_FOR_EACH : _ROWS_FOR_EACH + link.ranks].tolist()
    assignments_by_rank = messages[:, _ASSIGNMENTS].tolist()
    needed = room_for(signature, top_k, row_counts, max(assignments_by_rank))
    if not link.room.holds(needed):
        if not link.grow(needed):
            return None
        messages, starts = link.swap_messages(sent, records, slots)

    send = row_counts[link.rank]
    receive = messages[:, ROW_COUNT].tolist()
    records_received = messages[:, RECORD_COUNT].tolist()
    assignments = assignments_by_rank[link.rank]
    traffic.assignments += assignments
    traffic.rows += sum(send)
    traffic.computed += sum(records_received)
    traffic.bytes += (assignments - records_received[link.rank]) * _RECORD_BYTES

    places = ids.new_empty(sum(records_received), dtype=torch.int64)
    grouping, weights = ops.read_records(*link.received(), FIXED_WORDS, slots.local_count, sum(receive), top_k, places)
    splits = torch.from_numpy(np.array([send, receive], dtype=np.int64))
    waves = torch.tensor(messages[:, WAVES_WORD].min(), device="cpu") if signature.waves > 1 else None
    routes = StreamedRoutes(positions, splits, waves=waves, records=records[:assignments], starts=starts, places=places)
    return Plan(grouping, weights, routes)


def room_for(signature: Signature, top_k: int, row_counts: list[list[int]], most_assignments: int) -> Room:
    """It suits the backward too, whose rows may be wider than the forward's fp8."""
    row_bytes = signature.hidden_size * signature.dtype.itemsize
    dispatched_bytes = max(row_bytes, fp8_row_layout(signature.hidden_size).row_bytes) if signature.fp8 else row_bytes
    most_sent = max(map(sum, row_counts))
    most_received = max(map(sum, zip(*row_counts, strict=True)))
    return Room(most_assignments, most_received * dispatched_bytes, most_sent * row_bytes, most_sent * top_k * 4)
