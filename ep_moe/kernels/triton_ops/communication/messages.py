"""Opening a streamed call: each rank's message and records go to every peer, and the messages come to the host."""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.triton_ops.blocks import padded_range
from ep_moe.kernels.triton_ops.communication import lanes
from ep_moe.kernels.triton_ops.communication.signals import (
    ABSENT,
    CLEARED,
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
    require_arrival,
)
from ep_moe.kernels.triton_ops.runtime import WITH_ASSERTS, await_previous_kernel, launch
from ep_moe.kernels.types import Peers

_WORDS_AT_ONCE = tl.constexpr(8192)


def swap_messages(
    messages: Tensor,
    records: Tensor | None,
    header_words: int,
    experts: int,
    section_size: int,
    offer: int,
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
        offer,
        header_words,
        words,
        experts,
        ranks,
        num_warps=8,
    )
    return starts


def gather_words(words: Tensor, peers: Peers, number: int, timeout: float) -> Tensor:
    ranks, _, message_words = peers.messages.shape
    count = words.shape[0]
    gathered = words.new_empty(ranks, count)
    launch(
        _gather_words,
        words.device,
        (ranks,),
        words.contiguous(),
        gathered,
        peers.signals,
        peers.messages,
        peers.addresses,
        number,
        int(timeout * 1e9),
        count,
        message_words,
        ranks,
        num_warps=1,
        **WITH_ASSERTS,
    )
    return gathered


@triton.jit(do_not_specialize=["number", "timeout", "capacity", "section_size", "offer"])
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
    offer: tl.tensor,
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
    tl.store(target + TAIL, offer)
    tl.store(target + TAIL + 1 + rank, row_counts)
    tl.store(target + TAIL + 1 + MOST_PEERS + rank, record_counts)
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
        cleared = ((absent == 0) & _offers_hold(received + TAIL, WORDS, RANKS)).to(tl.int32)
        for source in tl.range(RANKS, loop_unroll_factor=8):
            words = tl.load(received + source * 2 * WORDS + word, word < WORDS, volatile=True)
            words = tl.where((absent >> source) & 1 == 1, ABSENT, tl.where(word == TAIL, cleared, words))
            tl.store(on_host + source * WORDS + word, words, word < WORDS)
        arriving = tl.load(received + rank * 2 * WORDS + HEADER, rank < RANKS, 0, volatile=True)
        tl.store(starts + rank * START_WORDS + FIRST_ROW, tl.cumsum(arriving, 0) - arriving, rank < RANKS)
        tl.store(starts + rank * START_WORDS + CLEARED, cleared, rank < RANKS)


@triton.jit
def _offers_hold(tails: tl.tensor, WORDS: tl.constexpr, RANKS: tl.constexpr) -> tl.tensor:
    """Whether no rank gets more rows than any has offered."""
    sender = padded_range(RANKS)
    receiver = tl.arange(0, MOST_PEERS)
    tails += sender * 2 * WORDS
    offers = tl.load(tails, sender < RANKS, 2**31 - 1, volatile=True)
    row_counts = tl.load(tails[:, None] + 1 + receiver[None, :], sender[:, None] < RANKS, 0, volatile=True)
    return tl.max(tl.sum(row_counts.to(tl.int64), 0)) <= tl.min(offers)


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


@triton.jit(do_not_specialize=["number", "timeout"])
def _gather_words(
    words: tl.tensor,
    gathered: tl.tensor,
    signals: tl.tensor,
    received: tl.tensor,
    addresses: tl.tensor,
    number: tl.tensor,
    timeout: tl.tensor,
    COUNT: tl.constexpr,
    WORDS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """Each program is one warp, and writes to one peer. The last one then waits for all peers."""
    await_previous_kernel()
    peer = tl.program_id(0)
    half = number % 2
    word = padded_range(COUNT)
    target = tl.load(addresses + MESSAGE * MOST_PEERS + peer).to(tl.pointer_type(tl.int32)) + half * WORDS
    tl.store(target + word, tl.load(words + word, word < COUNT), word < COUNT)
    lanes.converge()
    lanes.store_release(flags_at(addresses, peer) + PLANNED, flag_value(number, 0), lanes.my_lane() == 0)

    if peer == RANKS - 1:
        require_arrival(await_flags(signals, PLANNED, flag_value(number, 0), timeout, EVERY_PEER), 1, RANKS)
        for source in tl.range(RANKS, loop_unroll_factor=8):
            theirs = tl.load(received + (2 * source + half) * WORDS + word, word < COUNT, volatile=True)
            tl.store(gathered + source * COUNT + word, theirs, word < COUNT)
