"""Planning a call over a link. The plan has the rows, the order and so the bits that `AllToAll`'s has."""

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.types import Departures, fp8_row_layout
from ep_moe.kernels.types.streams import (
    MOST_PEERS,
    MOST_STREAMED_TOP_K,
    RECORD_WORDS,
    STREAMED_ROW_ALIGNMENT,
    TAIL_WORDS,
)
from ep_moe.layout.slots import Slots
from ep_moe.transport import header
from ep_moe.transport.all_to_all import EXPERT_COUNTS, verify_headers
from ep_moe.transport.base import Plan
from ep_moe.transport.header import FIXED_WORDS, WAVES_WORD, WORDS, CountsWanted, Signature
from ep_moe.transport.streaming.exchange import StreamedRoutes, start_dispatch
from ep_moe.transport.streaming.link import Link
from ep_moe.transport.streaming.memory import Room
from ep_moe.transport.traffic import Traffic

_MOST_EXPERTS_ON_A_RANK = WORDS - TAIL_WORDS - EXPERT_COUNTS
_CLEARED_WORD = WORDS - TAIL_WORDS
_MOST_OFFERED_ROWS = 2**31 - 1
_RECORD_BYTES = RECORD_WORDS * torch.int32.itemsize


class _Messages(NamedTuple):
    """What the host needs of the messages. All ranks find the same, but for the last two."""

    waves: int  # This is the least count that any rank has proposed.
    least_excess: int  # This is the least that any rank has set, or else 0.
    rows: Sequence[Sequence[int]]  # [receiver, sender]
    records: Sequence[Sequence[int]]
    rows_received: Sequence[int]  # [sender]
    records_received: Sequence[int]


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
    link.start_swap(words.repeat(link.ranks, 1), None, slots)
    headers = link.await_messages().tolist()
    link.require_arrival(headers)
    return headers


def plan_streams(
    link: Link,
    slots: Slots,
    ids: Tensor,
    weights: Tensor,
    signature: Signature,
    traffic: Traffic,
    rows: Tensor | None = None,
) -> Plan[StreamedRoutes] | None:
    """None, on all ranks, if the buffers cannot grow to hold the call. All raise `CountsWanted` if loans would pay.

    If all ranks give their `rows`, those get a head start.
    """
    ops = link.ops
    device = ids.device
    rank = link.rank
    top_k = ids.shape[1]
    sent = ids.new_empty(link.ranks, WORDS, dtype=torch.int32)
    if slots.count < link.ranks * slots.most_on_a_rank:
        sent.zero_()  # No kernel writes the counts of the experts that a rank lacks.
    fixed_words = header.fixed_words(signature, device)
    positions, records = ops.write_records(ids, weights, slots.homes[device], fixed_words, sent, True)
    # No GEMM runs from the sync until the host has launched the first, so all that can be done earlier is done here.
    split_counts = np.empty((2, link.ranks), dtype=np.int64)
    splits = torch.from_numpy(split_counts)
    if rows is None:
        starts = link.start_swap(sent, records, slots)
    else:
        starts = _swap_with_head_start(link, slots, sent, records, top_k, rows)

    words = link.await_messages()  # This is the only host sync.
    if rows is not None and words[rank, _CLEARED_WORD] != 1:
        link.cancel_transfer()
    messages = _read_messages(link, words)
    loads = list(map(sum, messages.records))
    if messages.least_excess and max(loads) - cdiv(sum(loads), link.ranks) >= messages.least_excess:
        raise CountsWanted
    assignments_by_rank = list(map(sum, zip(*messages.records, strict=True)))
    needed = room_for(signature, top_k, messages.rows, max(assignments_by_rank))
    if not link.room.holds(needed):
        if not link.grow(needed):
            return None
        starts = link.start_swap(sent, records, slots)
        _read_messages(link, link.await_messages())

    send = [to_peer[rank] for to_peer in messages.rows]
    receive = messages.rows_received
    computed = sum(messages.records_received)
    split_counts[:] = send, receive
    assignments = assignments_by_rank[rank]
    traffic.assignments += assignments
    traffic.rows += sum(send)
    traffic.computed += computed
    traffic.bytes += (assignments - messages.records_received[rank]) * _RECORD_BYTES

    places = ids.new_empty(computed, dtype=torch.int64)
    grouping, weights = ops.read_records(*link.received(), FIXED_WORDS, slots.local_count, sum(receive), top_k, places)
    waves = torch.tensor(messages.waves, dtype=torch.int32, device="cpu") if signature.waves > 1 else None
    routes = StreamedRoutes(positions, splits, waves=waves, records=records, starts=starts, places=places)
    return Plan(grouping, weights, routes)


def _swap_with_head_start(link: Link, slots: Slots, sent: Tensor, records: Tensor, top_k: int, rows: Tensor) -> Tensor:
    """`start_swap`, and then the dispatch, which runs while the host wakes up and launches the GEMMs.

    The device checks that the rows fit. Any other fault that the host then finds only leaves the dispatch unanswered.
    """
    offer = min(link.room.arriving_bytes // (rows.shape[1] * rows.itemsize), _MOST_OFFERED_ROWS)
    starts = link.start_swap(sent, records, slots, offer)
    start_dispatch(link, rows, Departures(records, starts, top_k, is_tentative=True), slots, is_inline=False)
    link.head_start = starts
    return starts


def _read_messages(link: Link, words: np.ndarray) -> _Messages:
    """Raises on all ranks if one has failed, or if their signatures differ."""
    ranks = link.ranks
    fields = zip(*_message_format(ranks).iter_unpack(words.data), strict=True)
    flags, signatures, waves, excesses, steps, rows, records, *counts = fields
    if any(flags) or len(set(signatures)) > 1 or len(set(steps)) > 1:
        headers = words.tolist()
        link.require_arrival(headers)
        verify_headers(headers)
    least_excess = min(filter(None, excesses), default=0)
    return _Messages(min(waves), least_excess, counts[:ranks], counts[ranks:], rows, records)


@functools.cache
def _message_format(ranks: int) -> struct.Struct:
    """One unpacking takes a fraction of the time of a few calls of numpy."""
    header_words = f"i {4 * (WAVES_WORD - 1)}s i i i"
    counts = f"{ranks}i {4 * (MOST_PEERS - ranks)}x"
    return struct.Struct(f"={header_words} i i {4 * _MOST_EXPERTS_ON_A_RANK}x 4x {counts} {counts}")


def room_for(signature: Signature, top_k: int, row_counts: Sequence[Sequence[int]], most_assignments: int) -> Room:
    """For `row_counts [receiver, sender]`. It suits the backward too, whose rows may be wider than fp8's."""
    row_bytes = signature.hidden_size * signature.dtype.itemsize
    dispatched_bytes = max(row_bytes, fp8_row_layout(signature.hidden_size).row_bytes) if signature.fp8 else row_bytes
    most_received = max(map(sum, row_counts))
    most_sent = max(map(sum, zip(*row_counts, strict=True)))
    return Room(most_assignments, most_received * dispatched_bytes, most_sent * row_bytes, most_sent * top_k * 4)
