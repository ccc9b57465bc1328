"""The records of `AllToAll`: at most three launches on the sending side, and one on the receiving side.

Writing them is two counting sorts in one pass over spans of whole tokens: of the assignments by expert, and of the
rows by rank. The second counts `kinds`: `r` for a token's first assignment to rank `r`, which takes a row;
`RANKS + r` for a further one; and `2 * RANKS` for an invalid id.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.integers import cdiv, power_of_two
from ep_moe.kernels.triton_ops.blocks import padded_range
from ep_moe.kernels.triton_ops.communication.signals import MOST_PEERS, PLACE, RECORD_WORDS, TOKEN
from ep_moe.kernels.triton_ops.permute.group import SPAN, accumulate_counts
from ep_moe.kernels.triton_ops.runtime import follow_previous_kernel, launch
from ep_moe.kernels.types import Grouping

# Each program can count this many spans for itself in less time than two more launches take.
_FEW_SPANS = 16
# It can add up this many of their counts in less time than one more launch takes.
_FEW_COUNTS = 2**15
_COUNTS_AT_ONCE = tl.constexpr(4096)
_RECORDS = tl.constexpr(1024)  # A program reads this many records at once.


class _Sizes(NamedTuple):
    """Constants of the sending side's kernels."""

    experts: int
    ranks: int
    top_k: int
    block_t: int  # the tokens in a span
    bins: int  # the size of the histogram of experts
    kinds: int  # the size of the histogram of kinds


def write_records(
    ids: Tensor, weights: Tensor, homes: Tensor, header: Tensor, messages: Tensor, streamed: bool = False
) -> tuple[Tensor, Tensor]:
    ids = ids.contiguous()
    device = ids.device
    tokens, top_k = ids.shape
    ranks, stride = messages.shape
    sizes = _sizes(homes.shape[1], ranks, top_k)
    spans = cdiv(tokens, sizes.block_t) or 1
    counts = None
    is_accumulated = spans > _FEW_SPANS and spans * sizes.bins > _FEW_COUNTS
    if spans > _FEW_SPANS:
        counts = homes.new_empty(spans + 1, sizes.bins + sizes.kinds)
        launch(_count_spans, device, (spans,), ids, homes, counts, tokens, sizes)
        if is_accumulated:
            accumulate_counts(counts)
    positions = homes.new_empty(tokens, top_k)
    records = homes.new_empty(tokens * top_k, RECORD_WORDS.value if streamed else 2)
    launch(
        _write_records,
        device,
        (spans,),
        ids,
        weights.contiguous(),
        homes,
        counts,
        header,
        messages,
        positions,
        records,
        tokens,
        sizes,
        header.shape[0],
        stride,
        streamed,
        is_accumulated,
    )
    return positions, records


@functools.cache
def _sizes(experts: int, ranks: int, top_k: int) -> _Sizes:
    block_t = max(SPAN.value // power_of_two(top_k), 1)
    bins = max(power_of_two(experts), 32)
    kinds = max(power_of_two(2 * ranks + 1), 32)
    return _Sizes(experts, ranks, top_k, block_t, bins, kinds)


def read_records(
    records: Tensor,
    messages: Tensor,
    header_words: int,
    experts: int,
    rows: int,
    top_k: int,
    places: Tensor | None = None,
) -> tuple[Grouping, Tensor]:
    ranks = messages.shape[0]
    length = records.shape[0] if places is None else places.shape[0]
    assignments = records.new_empty(length)
    offsets = records.new_empty(experts + 1)
    positions = records.new_full((rows, top_k), -1)
    weights = records.new_empty(rows, top_k, dtype=torch.float32)
    groups = experts or 1
    grid = groups, ranks, 1 + length // (groups * ranks * _RECORDS.value)
    launch(
        _read_records,
        records.device,
        grid,
        records,
        messages,
        assignments,
        positions,
        offsets,
        weights,
        places,
        None if places is None else records.stride(0),
        header_words,
        messages.stride(0),
        experts,
        ranks,
        top_k,
    )
    return Grouping(assignments, positions, offsets), weights


@triton.jit
def _read_span(ids: tl.tensor, homes: tl.tensor, span: tl.tensor, tokens: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """Each assignment's expert, rank and kind, or -1, as flat blocks with a power of two of lanes a token."""
    token, k = span * SIZES.block_t + tl.arange(0, SIZES.block_t)[:, None], padded_range(SIZES.top_k)[None, :]
    expert = tl.load(ids + token * SIZES.top_k + k, (token < tokens) & (k < SIZES.top_k), -1)
    assigned = (expert >= 0) & (expert < SIZES.experts)
    rank = tl.load(homes + expert, assigned, -1)
    repeats = tl.sum(((rank[:, :, None] == rank[:, None, :]) & (k[:, None, :] < k[:, :, None])).to(tl.int32), 2)
    kind = tl.where(repeats == 0, rank, SIZES.ranks + rank)
    kind = tl.where(assigned, kind, tl.where(expert == -1, -1, 2 * SIZES.ranks))
    return tl.ravel(tl.where(assigned, expert, -1).to(tl.int32)), tl.ravel(rank), tl.ravel(kind)


@triton.jit(do_not_specialize=["tokens"])
def _count_spans(ids: tl.tensor, homes: tl.tensor, counts: tl.tensor, tokens: tl.tensor, SIZES: tl.constexpr) -> None:
    follow_previous_kernel()
    expert, _, kind = _read_span(ids, homes, tl.program_id(0), tokens, SIZES)
    counts += tl.program_id(0).to(tl.int64) * (SIZES.bins + SIZES.kinds)
    tl.store(counts + tl.arange(0, SIZES.bins), tl.histogram(expert, SIZES.bins, expert >= 0))
    tl.store(counts + SIZES.bins + tl.arange(0, SIZES.kinds), tl.histogram(kind, SIZES.kinds, kind >= 0))


@triton.jit(do_not_specialize=["tokens"])
def _write_records(
    ids: tl.tensor,
    weights: tl.tensor,
    homes: tl.tensor,
    counts: tl.tensor,
    header: tl.tensor,
    messages: tl.tensor,
    positions: tl.tensor,
    records: tl.tensor,
    tokens: tl.tensor,
    SIZES: tl.constexpr,
    WORDS: tl.constexpr,
    STRIDE: tl.constexpr,
    STREAMED: tl.constexpr,
    ACCUMULATED: tl.constexpr,
) -> None:
    follow_previous_kernel()
    me, spans, bins, kinds = tl.program_id(0), tl.num_programs(0), tl.arange(0, SIZES.bins), tl.arange(0, SIZES.kinds)
    if counts is None:
        of_expert, of_kind = tl.zeros_like(bins), tl.zeros_like(kinds)
        earlier_of_expert, earlier_of_kind = of_expert, of_kind
        for span in range(spans):
            earlier_of_expert = tl.where(span == me, of_expert, earlier_of_expert)
            earlier_of_kind = tl.where(span == me, of_kind, earlier_of_kind)
            its_expert, _, its_kind = _read_span(ids, homes, span, tokens, SIZES)
            of_expert += tl.histogram(its_expert, SIZES.bins, its_expert >= 0)
            of_kind += tl.histogram(its_kind, SIZES.kinds, its_kind >= 0)
    elif not ACCUMULATED:
        earlier_of_expert, of_expert = _add_up(counts, bins, SIZES.bins + SIZES.kinds)
        earlier_of_kind, of_kind = _add_up(counts, SIZES.bins + kinds, SIZES.bins + SIZES.kinds)
    else:
        WIDTH: tl.constexpr = SIZES.bins + SIZES.kinds
        earlier, total = counts + me.to(tl.int64) * WIDTH, counts + spans.to(tl.int64) * WIDTH
        earlier_of_expert, earlier_of_kind = tl.load(earlier + bins), tl.load(earlier + SIZES.bins + kinds)
        of_expert, of_kind = tl.load(total + bins), tl.load(total + SIZES.bins + kinds)
    if me == 0:
        _write_messages(messages, header, homes, of_expert, of_kind, SIZES.experts, SIZES.ranks, WORDS, STRIDE)

    expert, rank, kind = _read_span(ids, homes, me, tokens, SIZES)
    BLOCK_K: tl.constexpr = expert.shape[0] // SIZES.block_t
    lane, assigned = tl.arange(0, expert.shape[0]), expert >= 0
    token, k = me * SIZES.block_t + lane // BLOCK_K, lane % BLOCK_K
    record = tl.gather(tl.cumsum(of_expert, 0) - of_expert + earlier_of_expert, tl.maximum(expert, 0), 0)
    record += tl.sum(((expert[:, None] == expert[None, :]) & (lane[:, None] < lane[None, :])).to(tl.int32), 0)
    row = tl.gather(earlier_of_kind, tl.maximum(rank, 0), 0)
    row += tl.sum(((kind[:, None] == rank[None, :]) & (token[:, None] < token[None, :])).to(tl.int32), 0)
    first_row = tl.gather(tl.cumsum(of_kind, 0) - of_kind, tl.maximum(rank, 0), 0)
    position = tl.where(assigned & (kind == rank), first_row + row, -1)
    tl.store(positions + token * SIZES.top_k + k, position, (token < tokens) & (k < SIZES.top_k))
    weight = tl.load(weights + token * SIZES.top_k + k, assigned)
    target = records + record.to(tl.int64) * (RECORD_WORDS if STREAMED else 2)
    tl.store(target, weight.to(tl.int32, bitcast=True), assigned)
    tl.store(target + 1, row * SIZES.top_k + k, assigned)
    if STREAMED:
        by_token = rank.reshape(SIZES.block_t, BLOCK_K)
        is_alike = by_token[:, :, None] == by_token[:, None, :]
        order = record.reshape(SIZES.block_t, BLOCK_K)
        first = tl.min(tl.where(is_alike, order[:, None, :], order[:, :, None]), 2).reshape(record.shape)
        last = tl.max(tl.where(is_alike, order[:, None, :], order[:, :, None]), 2).reshape(record.shape)
        tl.store(target + TOKEN, tl.where(record == first, token, -1), assigned)
        tl.store(target + PLACE, tl.where(record == last, first_row + row, -1), assigned)


@triton.jit
def _add_up(counts: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """The sums over the spans before this program's, and over all spans."""
    ROWS: tl.constexpr = max(_COUNTS_AT_ONCE // column.shape[0], 1)
    earlier = tl.zeros((ROWS, column.shape[0]), tl.int32)
    total = earlier
    for first in range(0, tl.num_programs(0), ROWS):
        span = first + tl.arange(0, ROWS)[:, None]
        count = tl.load(counts + span * WIDTH + column[None, :], span < tl.num_programs(0), 0)
        earlier += tl.where(span < tl.program_id(0), count, 0)
        total += count
    return tl.sum(earlier, 0), tl.sum(total, 0)


@triton.jit
def _write_messages(
    messages: tl.tensor,
    header: tl.tensor,
    homes: tl.tensor,
    of_expert: tl.tensor,
    of_kind: tl.tensor,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
    WORDS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    expert, rank, word = tl.arange(0, of_expert.shape[0]), tl.arange(0, of_kind.shape[0]), padded_range(WORDS)
    failed = (tl.sum(tl.where(rank == 2 * RANKS, of_kind, 0)) > 0).to(tl.int32)
    words, message = tl.where(word == 0, failed, tl.load(header + word, word < WORDS)), messages + rank * STRIDE
    tl.store(message[:, None] + word[None, :], words[None, :], (rank < RANKS)[:, None] & (word < WORDS)[None, :])
    tl.store(message + WORDS, of_kind, rank < RANKS)
    tl.store(message + WORDS + 1, of_kind + tl.gather(of_kind, tl.minimum(RANKS + rank, 2 * RANKS), 0), rank < RANKS)
    home, index = tl.load(homes + expert, expert < EXPERTS, 0), tl.load(homes + EXPERTS + expert, expert < EXPERTS, 0)
    tl.store(messages + home * STRIDE + WORDS + 2 + index, of_expert, expert < EXPERTS)


@triton.jit(do_not_specialize=["words_per_rank"])
def _read_records(
    records: tl.tensor,
    messages: tl.tensor,
    assignments: tl.tensor,
    positions: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    words_per_rank: tl.tensor,
    WORDS: tl.constexpr,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """The programs along the last axis share the run of records that one rank sent to one expert."""
    follow_previous_kernel()
    my_expert, my_rank = tl.program_id(0), tl.program_id(1)
    expert, rank = padded_range(EXPERTS)[None, :], padded_range(RANKS)[:, None]
    count = tl.load(messages + rank * STRIDE + WORDS + 2 + expert, (rank < RANKS) & (expert < EXPERTS), 0)
    first_row = tl.sum(tl.load(messages + rank * STRIDE + WORDS, rank < my_rank, 0))
    source = tl.sum(tl.where((rank == my_rank) & (expert < my_expert), count, 0))
    if places is None:
        source += tl.sum(tl.where(rank < my_rank, count, 0))
    else:
        records += my_rank.to(tl.int64) * words_per_rank
    target = tl.sum(tl.where((expert < my_expert) | ((expert == my_expert) & (rank < my_rank)), count, 0))
    length = tl.sum(tl.where((expert == my_expert) & (rank == my_rank), count, 0))
    if (my_rank == 0) & (tl.program_id(2) == 0):
        tl.store(offsets + my_expert, target)
        if my_expert == 0:
            tl.store(offsets + EXPERTS, tl.sum(count))
    for first in range(tl.program_id(2) * _RECORDS, length, tl.num_programs(2) * _RECORDS):
        number = first + tl.arange(0, _RECORDS)
        record = records + (source + number).to(tl.int64) * (2 if places is None else RECORD_WORDS)
        present = number < length
        assignment = first_row * TOP_K + tl.load(record + 1, present, 0)
        tl.store(weights + assignment, tl.load(record, present, 0).to(tl.float32, bitcast=True), present)
        tl.store(assignments + target + number, assignment, present)
        tl.store(positions + assignment, target + number, present)
        if places is not None:
            place = tl.load(record + PLACE, present, 0).to(tl.int64)
            tl.store(places + target + number, place * MOST_PEERS + my_rank, present)
