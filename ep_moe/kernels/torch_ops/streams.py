"""Streaming rows through peer memory. `types.streams` has the meaning of each word.

Here a transfer runs to its end before the call returns, and the host does the waiting.
"""

import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ep_moe.kernels.torch_ops.rows import sum_rows
from ep_moe.kernels.types import SECTIONS, Copies, Departures, Grouping, Peers, Transfer, UnreducedRows
from ep_moe.kernels.types.streams import (
    ABSENT,
    ARRIVED,
    CLEARED,
    COPIED,
    EVERY_PEER,
    FIRST_ROW,
    FLAGS,
    MOST_PEERS,
    PLANNED,
    PROGRESS,
    READY,
    RETURNED,
    SECTION_SIZE,
    START_WORDS,
    TAIL_WORDS,
    TIMEOUT,
    TOKEN,
    TRANSFER,
)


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
    """Send each peer its row of `messages` and its `records`, both from `write_records`, and wait for theirs.

    They land in the half `number % 2` of its buffers. Records that exceed its capacity are left out. A message's last
    `TAIL_WORDS` are replaced by this rank's `offer`, and its counts of rows and of records for every rank.
    `on_host` gets the messages that arrived, with `CLEARED` in place of each offer. A rank whose message did not come
    within the `timeout` has `ABSENT` there. Returns the `starts` of `Departures`, from counts for `experts` experts in
    each message.
    """
    ranks = len(messages)
    half = number % 2
    row_counts = messages[:, header_words]
    record_counts = messages[:, header_words + 1]
    totals = pad(torch.stack([row_counts, record_counts]), (0, MOST_PEERS - ranks)).flatten()
    starts = messages.new_zeros(ranks, START_WORDS)
    first = 0
    for peer, target in enumerate(peers.targets):
        target.message[half] = messages[peer]
        target.message[half, -TAIL_WORDS] = offer
        target.message[half, -len(totals) :] = totals
        if records is not None:
            count = int(record_counts[peer])
            if count <= target.records.shape[1]:
                target.records[half, :count] = records[first : first + count]
            ends = pad(messages[peer, header_words + 2 :][:experts].cumsum(0), (1, 0))
            starts[peer, :FIRST_ROW] = first + ends[(torch.arange(SECTIONS + 1) * section_size).clamp(max=experts)]
            first += count
        target.flags[PLANNED] = _flag_value(number, 0)

    absent = _await_flags(peers, PLANNED, _flag_value(number, 0), timeout)
    received = peers.messages[:, half]
    offers, row_totals, _ = received[:, -TAIL_WORDS:].split([1, MOST_PEERS, MOST_PEERS], dim=1)
    is_cleared = not absent and bool(row_totals.sum(0).max() <= offers.min())
    on_host.copy_(received)
    on_host[:, -TAIL_WORDS] = is_cleared
    on_host[absent] = ABSENT
    arriving = received[:, header_words]
    starts[:, FIRST_ROW] = arriving.cumsum(0) - arriving
    starts[:, CLEARED] = is_cleared
    return starts


def gather_words(words: Tensor, peers: Peers, number: int, timeout: float) -> Tensor:
    """Every rank's int32 `words`, as `[ranks, len(words)]`. They take the place of the messages of that `number`."""
    half = number % 2
    for target in peers.targets:
        target.message[half, : len(words)] = words
        target.flags[PLANNED] = _flag_value(number, 0)
    _require_arrival(_await_flags(peers, PLANNED, _flag_value(number, 0), timeout))
    return peers.messages[:, half, : len(words)].clone(memory_format=torch.contiguous_format)


def send_rows(rows: Tensor, departures: Departures, peers: Peers, transfer: Transfer) -> None:
    """Tell every peer that this rank's buffers are free, and write contiguous `rows` to each one that says the same.

    A row goes with the section of its first expert, and the peer's `ARRIVED` flag counts the complete sections. A peer
    that is not ready within the timeout gets nothing. This also zeroes `PROGRESS`.
    """
    records, starts, top_k, is_tentative = departures
    if is_tentative and not starts[0, CLEARED]:
        return
    peers.signals[PROGRESS : PROGRESS + SECTIONS] = 0
    for target, first_row in zip(peers.targets, starts[:, FIRST_ROW].tolist(), strict=True):
        target.flags[READY] = _flag_value(transfer.number, first_row)
    absent = _await_flags(peers, READY, _flag_value(transfer.number, 0), transfer.timeout)
    for peer, target in enumerate(peers.targets):
        if peer in absent:
            continue
        first_row = int(peers.signals[peer * FLAGS + READY]) - _flag_value(transfer.number, 0)
        its_records = records[starts[peer, 0] : starts[peer, SECTIONS]]
        leaving = its_records[its_records[:, TOKEN] >= 0]
        _as_rows(target.rows, rows)[first_row + leaving[:, 1] // top_k] = rows[leaving[:, TOKEN]]
        target.flags[ARRIVED] = _flag_value(transfer.number, SECTIONS)
    if transfer.is_inline:
        await_peers(peers, transfer, ARRIVED, SECTIONS)


def return_rows(
    outputs: UnreducedRows,
    grad_weights: Tensor | None,
    grouping: Grouping,
    places: Tensor,
    peers: Peers,
    transfer: Transfer,
    follows_progress: bool,
) -> None:
    """Write `sum_rows(*outputs)` and the rows of `grad_weights [R, K]` to their `places`, which `read_records` gave.

    If `follows_progress`, the GEMM that makes `outputs` may still run, and each section waits for its `PROGRESS`.
    """
    sums = sum_rows(*outputs)
    for peer, target in enumerate(peers.targets):
        is_theirs = (places >= 0) & (places % MOST_PEERS == peer)
        row = grouping.assignments[is_theirs] // grouping.top_k
        place = places[is_theirs] // MOST_PEERS
        _as_rows(target.returned, sums)[place] = sums[row]
        if grad_weights is not None:
            _as_rows(target.returned_weights, grad_weights)[place] = grad_weights[row]
    for target in peers.targets:
        target.flags[RETURNED] = _flag_value(transfer.number, 0)
    if transfer.is_inline:
        await_peers(peers, transfer, RETURNED, 0)


def send_copies(copies: Copies, peers: Peers, transfer: Transfer, count: int) -> None:
    """Write the `copies`, and then set every peer's `COPIED` to `count`. The transfer's `send_rows` must come first."""
    for source, experts, offset, size in copies.items:
        for expert, (peer, place, length) in zip(experts, copies.targets, strict=True):
            start = offset + place * size
            run = peers.targets[peer].loans[start : start + length * size]
            run.view(source.dtype).copy_(source[expert : expert + length].flatten())
    for target in peers.targets:
        target.flags[COPIED] = _flag_value(transfer.number, count)


def await_peers(peers: Peers, transfer: Transfer, flag: int, count: int, among: int = EVERY_PEER) -> None:
    """Wait until the `flag` of each peer in the set `among` has reached `count` for this transfer."""
    peers.signals[TRANSFER] = transfer.number
    peers.signals[TIMEOUT] = int(transfer.timeout * 1e9)
    peers.signals[SECTION_SIZE] = transfer.section_size
    absent = _await_flags(peers, flag, _flag_value(transfer.number, count), transfer.timeout, among)
    if transfer.must_arrive:
        _require_arrival(absent)


def poll(find_absent: Callable[[], list[int]], timeout: float) -> list[int]:
    """The ranks that are still absent after `timeout` seconds. It returns as soon as there is none."""
    deadline = time.monotonic() + timeout
    absent = find_absent()
    while absent and time.monotonic() < deadline:
        time.sleep(1e-4)
        absent = find_absent()
    return absent


def _await_flags(peers: Peers, flag: int, value: int, timeout: float, among: int = EVERY_PEER) -> list[int]:
    flags = peers.signals[flag : len(peers.targets) * FLAGS : FLAGS]
    return poll(lambda: [peer for peer, has in enumerate(flags.tolist()) if has < value and among >> peer & 1], timeout)


def _require_arrival(absent: list[int]) -> None:
    if absent:
        raise RuntimeError(f"ep_moe: rank {absent[0]} did not arrive within the timeout")


def _flag_value(number: int, low: int) -> int:
    return (number << 32) + low


def _as_rows(buffer: Tensor, like: Tensor) -> Tensor:
    values = buffer.view(like.dtype)
    width = like.shape[1]
    return values[: len(values) // width * width].view(-1, width)
