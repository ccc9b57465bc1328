"""Opening a streamed call: each rank's message and records go to every peer, and the messages come to the host."""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.triton_ops.blocks import padded_range
from ep_moe.kernels.triton_ops.communication import lanes
from ep_moe.kernels.triton_ops.communication.signals import (
    ABSENT,
    EVERY_PEER,
    FIRST_ROW,
    MESSAGE,
    MOST_PEERS,
    PLANNED,
    RECORD_WORDS,
    RECORDS,
    SECTIONS,
    START_WORDS,
    TAIL_WORDS,
    await_flags,
    flag_value,
    flags_at,
)
from ep_moe.kernels.triton_ops.runtime import await_previous_kernel, launch
from ep_moe.kernels.types import Peers

_WORDS_AT_ONCE = tl.constexpr(8192)


def swap_messages(
    messages: Tensor,
    records: Tensor | None,
    header_words: int,
    experts: int,
    section_size: int,
    peers: Peers,
    number: int,
    timeout: float,
    on_host: Tensor,
) -> Tensor:
    ranks, words = messages.shape
    starts = messages.new_empty(ranks, START_WORDS.value)
    launch(
        _swap_messages,
        messages.device,
        (ranks,),
        messages,
        records,
        starts,
        peers.signals,
        peers.messages,
        peers.addresses,
        on_host,
        number,
        int(timeout * 1e9),
        peers.targets[0].records.shape[1],
        section_size,
        header_words,
        words,
        experts,
        ranks,
        num_warps=8,
    )
    return starts


@triton.jit(do_not_specialize=["number", "timeout", "capacity", "section_size"])
def _swap_messages(
    messages: tl.tensor,
    records: tl.tensor,
    starts: tl.tensor,
    signals: tl.tensor,
    received: tl.tensor,
    addresses: tl.tensor,
    on_host: tl.tensor,
    number: tl.tensor,
    timeout: tl.tensor,
    capacity: tl.tensor,
    section_size: tl.tensor,
    HEADER: tl.constexpr,
    WORDS: tl.constexpr,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """Each program writes to one peer. The last one then waits for all peers."""
    await_previous_kernel()
    peer = tl.program_id(0)
    half = number % 2
    rank = tl.arange(0, MOST_PEERS)
    word = padded_range(WORDS)
    row_counts = tl.load(messages + rank * WORDS + HEADER, rank < RANKS, 0)
    record_counts = tl.load(messages + rank * WORDS + HEADER + 1, rank < RANKS, 0)

    TAIL: tl.constexpr = WORDS - TAIL_WORDS
    message = messages + peer * WORDS
    target = tl.load(addresses + MESSAGE * MOST_PEERS + peer).to(tl.pointer_type(tl.int32)) + half * WORDS
    tl.store(target + word, tl.load(message + word, word < TAIL), word < TAIL)
    tl.store(target + TAIL + rank, row_counts)
    tl.store(target + TAIL + MOST_PEERS + rank, record_counts)
    if records is not None:
        first = tl.sum(tl.where(rank < peer, record_counts, 0))
        _write_section_starts(starts + peer * START_WORDS, first, message + HEADER + 2, section_size, EXPERTS)
        count = tl.load(message + HEADER + 1)
        if count <= capacity:
            theirs = tl.load(addresses + RECORDS * MOST_PEERS + peer).to(tl.pointer_type(tl.int32))
            theirs = tl.multiple_of(theirs, 16) + half.to(tl.int64) * capacity * RECORD_WORDS
            _copy_records(theirs, records + first.to(tl.int64) * RECORD_WORDS, count)
    tl.debug_barrier()
    is_one_thread = lanes.my_lane() + lanes.my_warp() == 0
    lanes.store_release(flags_at(addresses, peer) + PLANNED, flag_value(number, 0), is_one_thread)

    if peer == RANKS - 1:
        absent = await_flags(signals, PLANNED, flag_value(number, 0), timeout, EVERY_PEER)
        received += half * WORDS
        for source in tl.range(RANKS, loop_unroll_factor=8):
            words = tl.load(received + source * 2 * WORDS + word, word < WORDS, volatile=True)
            words = tl.where((absent >> source) & 1 == 1, ABSENT, words)
            tl.store(on_host + source * WORDS + word, words, word < WORDS)
        arriving = tl.load(received + rank * 2 * WORDS + HEADER, rank < RANKS, 0, volatile=True)
        tl.store(starts + rank * START_WORDS + FIRST_ROW, tl.cumsum(arriving, 0) - arriving, rank < RANKS)


@triton.jit
def _write_section_starts(
    starts: tl.tensor, first: tl.tensor, counts: tl.tensor, section_size: tl.tensor, EXPERTS: tl.constexpr
) -> None:
    section = padded_range(SECTIONS + 1)
    expert = padded_range(EXPERTS)[None, :]
    count = tl.load(counts + expert, expert < EXPERTS, 0)
    earlier = tl.sum(tl.where(expert < section[:, None] * section_size, count, 0), 1)
    tl.store(starts + section, first + earlier, section <= SECTIONS)


@triton.jit
def _copy_records(target: tl.tensor, source: tl.tensor, count: tl.tensor) -> None:
    words = count.to(tl.int64) * RECORD_WORDS
    for first in range(0, words, _WORDS_AT_ONCE):
        word = first + tl.arange(0, _WORDS_AT_ONCE)
        tl.store(target + word, tl.load(source + word, word < words), word < words)
