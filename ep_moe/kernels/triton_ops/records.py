"""The records of `AllToAll`: at most three launches on the sending side, and one on the receiving side.

Writing them is two counting sorts in one pass over spans of whole tokens: of the assignments by expert, and of the
rows by rank. The second counts `kinds`: `r` for a token's first assignment to rank `r`, which takes a row;
`RANKS + r` for a further one; and `2 * RANKS` for an invalid id.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.triton_ops.group import SPAN, accumulate_counts
from ep_moe.kernels.triton_ops.runtime import cdiv, follow_previous_kernel, launch, power_of_two
from ep_moe.kernels.types import Grouping

_FEW_SPANS = 16  # that each program can count for itself in less time than two more launches take
_RECORDS = tl.constexpr(1024)  # that a program reads at once


def write_records(
    ids: Tensor, weights: Tensor, homes: Tensor, header: Tensor, messages: Tensor
) -> tuple[Tensor, Tensor]:
    ids, device, (tokens, top_k), experts = ids.contiguous(), ids.device, ids.shape, homes.shape[1]
    (ranks, stride), words, block_k = messages.shape, header.shape[0], power_of_two(top_k)
    block_t, bins, kinds = max(SPAN.value // block_k, 1), max(power_of_two(experts), 32), power_of_two(2 * ranks + 1)
    spans, counts, kinds = max(cdiv(tokens, block_t), 1), None, max(kinds, 32)
    sizes = tokens, experts, ranks, top_k, block_t, block_k, bins, kinds
    if spans > _FEW_SPANS:
        counts = homes.new_empty(spans + 1, bins + kinds)
        launch(_count_spans, device, (spans,), ids, homes, counts, *sizes)
        accumulate_counts(counts)
    positions, records = homes.new_empty(tokens, top_k), homes.new_empty(tokens * top_k, 2)
    launch(
        _write_records, device, (spans,), ids, weights.contiguous(), homes, counts, header, messages, positions,
        records, *sizes, words, power_of_two(words), stride,
    )  # fmt: skip
    return positions, records


def read_records(
    records: Tensor, messages: Tensor, header_words: int, experts: int, rows: int, top_k: int
) -> tuple[Grouping, Tensor]:
    (ranks, stride), length = messages.shape, records.shape[0]
    assignments, offsets = records.new_empty(length), records.new_empty(experts + 1)
    positions, weights = records.new_full((rows, top_k), -1), records.new_empty(rows, top_k, dtype=torch.float32)
    grid = max(experts, 1), ranks, 1 + length // (max(experts, 1) * ranks * _RECORDS.value)
    launch(
        _read_records, records.device, grid, records, messages, assignments, positions, offsets, weights, header_words,
        stride, experts, power_of_two(experts), ranks, power_of_two(ranks), top_k,
    )  # fmt: skip
    return Grouping(assignments, positions, offsets), weights


@triton.jit
def _read_span(
    ids: tl.tensor,
    homes: tl.tensor,
    span: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:
    """Each assignment's expert, rank and kind, or -1, as flat blocks of `BLOCK_K` lanes a token."""
    token, k = span * BLOCK_T + tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_K)[None, :]
    expert = tl.load(ids + token * TOP_K + k, (token < tokens) & (k < TOP_K), -1)
    assigned = (expert >= 0) & (expert < EXPERTS)
    rank = tl.load(homes + expert, assigned, -1)
    repeats = tl.sum(((rank[:, :, None] == rank[:, None, :]) & (k[:, None, :] < k[:, :, None])).to(tl.int32), 2)
    kind = tl.where(assigned, tl.where(repeats == 0, rank, RANKS + rank), tl.where(expert == -1, -1, 2 * RANKS))
    return tl.ravel(tl.where(assigned, expert, -1).to(tl.int32)), tl.ravel(rank), tl.ravel(kind)


@triton.jit(do_not_specialize=["tokens"])
def _count_spans(
    ids: tl.tensor,
    homes: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BINS: tl.constexpr,
    KINDS: tl.constexpr,
) -> None:
    follow_previous_kernel()
    expert, _, kind = _read_span(ids, homes, tl.program_id(0), tokens, EXPERTS, RANKS, TOP_K, BLOCK_T, BLOCK_K)
    counts += tl.program_id(0).to(tl.int64) * (BINS + KINDS)
    tl.store(counts + tl.arange(0, BINS), tl.histogram(expert, BINS, expert >= 0))
    tl.store(counts + BINS + tl.arange(0, KINDS), tl.histogram(kind, KINDS, kind >= 0))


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
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BINS: tl.constexpr,
    KINDS: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    follow_previous_kernel()
    me, spans, bins, kinds = tl.program_id(0), tl.num_programs(0), tl.arange(0, BINS), tl.arange(0, KINDS)
    if counts is None:
        of_expert, of_kind = tl.zeros_like(bins), tl.zeros_like(kinds)
        earlier_of_expert, earlier_of_kind = of_expert, of_kind
        for span in range(spans):
            earlier_of_expert = tl.where(span == me, of_expert, earlier_of_expert)
            earlier_of_kind = tl.where(span == me, of_kind, earlier_of_kind)
            its_expert, _, its_kind = _read_span(ids, homes, span, tokens, EXPERTS, RANKS, TOP_K, BLOCK_T, BLOCK_K)
            of_expert += tl.histogram(its_expert, BINS, its_expert >= 0)
            of_kind += tl.histogram(its_kind, KINDS, its_kind >= 0)
    else:
        earlier, total = counts + me.to(tl.int64) * (BINS + KINDS), counts + spans.to(tl.int64) * (BINS + KINDS)
        earlier_of_expert, earlier_of_kind = tl.load(earlier + bins), tl.load(earlier + BINS + kinds)
        of_expert, of_kind = tl.load(total + bins), tl.load(total + BINS + kinds)
    if me == 0:
        _write_messages(messages, header, homes, of_expert, of_kind, EXPERTS, RANKS, WORDS, BLOCK_WORDS, STRIDE)

    expert, rank, kind = _read_span(ids, homes, me, tokens, EXPERTS, RANKS, TOP_K, BLOCK_T, BLOCK_K)
    lane, assigned = tl.arange(0, BLOCK_T * BLOCK_K), expert >= 0
    token, k = me * BLOCK_T + lane // BLOCK_K, lane % BLOCK_K
    record = tl.gather(tl.cumsum(of_expert, 0) - of_expert + earlier_of_expert, tl.maximum(expert, 0), 0)
    record += tl.sum(((expert[:, None] == expert[None, :]) & (lane[:, None] < lane[None, :])).to(tl.int32), 0)
    row = tl.gather(earlier_of_kind, tl.maximum(rank, 0), 0)
    row += tl.sum(((kind[:, None] == rank[None, :]) & (token[:, None] < token[None, :])).to(tl.int32), 0)
    first_row = tl.gather(tl.cumsum(of_kind, 0) - of_kind, tl.maximum(rank, 0), 0)
    position = tl.where(assigned & (kind == rank), first_row + row, -1)
    tl.store(positions + token * TOP_K + k, position, (token < tokens) & (k < TOP_K))
    tl.store(records + 2 * record, tl.load(weights + token * TOP_K + k, assigned).to(tl.int32, bitcast=True), assigned)
    tl.store(records + 2 * record + 1, row * TOP_K + k, assigned)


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
    BLOCK_WORDS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    expert, rank, word = tl.arange(0, of_expert.shape[0]), tl.arange(0, of_kind.shape[0]), tl.arange(0, BLOCK_WORDS)
    failed = (tl.sum(tl.where(rank == 2 * RANKS, of_kind, 0)) > 0).to(tl.int32)
    words, message = tl.where(word == 0, failed, tl.load(header + word, word < WORDS)), messages + rank * STRIDE
    tl.store(message[:, None] + word[None, :], words[None, :], (rank < RANKS)[:, None] & (word < WORDS)[None, :])
    tl.store(message + WORDS, of_kind, rank < RANKS)
    tl.store(message + WORDS + 1, of_kind + tl.gather(of_kind, tl.minimum(RANKS + rank, 2 * RANKS), 0), rank < RANKS)
    home, index = tl.load(homes + expert, expert < EXPERTS, 0), tl.load(homes + EXPERTS + expert, expert < EXPERTS, 0)
    tl.store(messages + home * STRIDE + WORDS + 2 + index, of_expert, expert < EXPERTS)


@triton.jit
def _read_records(
    records: tl.tensor,
    messages: tl.tensor,
    assignments: tl.tensor,
    positions: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    WORDS: tl.constexpr,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK_RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """The programs along the last axis share the run of records that one rank sent to one expert."""
    follow_previous_kernel()
    my_expert, my_rank = tl.program_id(0), tl.program_id(1)
    expert, rank = tl.arange(0, BLOCK_EXPERTS)[None, :], tl.arange(0, BLOCK_RANKS)[:, None]
    count = tl.load(messages + rank * STRIDE + WORDS + 2 + expert, (rank < RANKS) & (expert < EXPERTS), 0)
    first_row = tl.sum(tl.load(messages + rank * STRIDE + WORDS, rank < my_rank, 0))
    source = tl.sum(tl.where((rank < my_rank) | ((rank == my_rank) & (expert < my_expert)), count, 0))
    target = tl.sum(tl.where((expert < my_expert) | ((expert == my_expert) & (rank < my_rank)), count, 0))
    length = tl.sum(tl.where((expert == my_expert) & (rank == my_rank), count, 0))
    if (my_rank == 0) & (tl.program_id(2) == 0):
        tl.store(offsets + my_expert, target)
        if my_expert == 0:
            tl.store(offsets + EXPERTS, tl.sum(count))
    for first in range(tl.program_id(2) * _RECORDS, length, tl.num_programs(2) * _RECORDS):
        number = first + tl.arange(0, _RECORDS)
        record, present = records + 2 * (source + number).to(tl.int64), number < length
        assignment = first_row * TOP_K + tl.load(record + 1, present, 0)
        tl.store(weights + assignment, tl.load(record, present, 0).to(tl.float32, bitcast=True), present)
        tl.store(assignments + target + number, assignment, present)
        tl.store(positions + assignment, target + number, present)
