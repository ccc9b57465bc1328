"""The records of `AllToAll`: one for each assignment, with its routing weight and its address among the rows sent."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ep_moe.kernels.checks import invalid_ids
from ep_moe.kernels.torch_ops.indices import group_by_key, permute_indices
from ep_moe.kernels.types import Grouping
from ep_moe.kernels.types.streams import MOST_PEERS, PLACE, TOKEN


def write_records(
    ids: Tensor, weights: Tensor, homes: Tensor, header: Tensor, messages: Tensor, streamed: bool = False
) -> tuple[Tensor, Tensor]:
    """Give each token one row for each rank that holds any of its experts. Rows are sorted by rank, then by token.

    `homes [2, E]` has each expert's rank, and its index there. Returns `positions [T, K]` among those rows, once for
    each destination and otherwise -1; and int32 `records [T * K, words]`, sorted by expert, of which those past the
    last assignment are undefined. A record has the bits of the weight, then `row * K + k`, where each rank's rows count
    from 0. A `streamed` record also has the words `TOKEN` and `PLACE`.

    Row `r` of `messages [ranks, any]` gets: `header`, with its first word set if an id is invalid; the number of rows
    for rank `r`; the number of records for it; and how many of those are for each of its experts.
    """
    ranks = len(messages)
    top_k = ids.shape[1]
    invalid = invalid_ids(ids, homes.shape[1])
    ids = ids.masked_fill(invalid, -1)
    rank = pad(homes[0], (0, 1), value=-1)[ids]
    k = torch.arange(top_k, dtype=torch.int32, device=ids.device)
    first_alike = (rank[:, :, None] == rank[:, None, :]).byte().argmax(2)
    by_expert = group_by_key(ids, homes.shape[1])
    by_rank = group_by_key(rank.masked_fill(first_alike != k, -1), ranks)
    addresses = (by_rank.positions.gather(1, first_alike) - by_rank.offsets[rank]) * top_k + k
    # A fresh copy has unit strides, which a view as a narrower dtype needs. `contiguous` ignores those of size 0 or 1.
    bits = weights.reshape(-1, 1).clone(memory_format=torch.contiguous_format).view(torch.int32)
    words = [bits, addresses.view(-1, 1)]
    if streamed:
        is_alike = rank[:, :, None] == rank[:, None, :]
        order = by_expert.positions
        is_first = ~(is_alike & (order[:, None, :] < order[:, :, None])).any(2)
        is_last = ~(is_alike & (order[:, None, :] > order[:, :, None])).any(2)
        token = torch.arange(len(ids), dtype=torch.int32, device=ids.device)[:, None]
        words.append(token.where(is_first, -1).view(-1, 1))
        words.append(by_rank.positions.gather(1, first_alike).where(is_last, -1).view(-1, 1))
    records = torch.cat(words, dim=1)

    fixed, rows, totals, counts = messages.zero_().tensor_split([len(header) + i for i in range(3)], dim=1)
    fixed[:] = header
    rows[:, 0] = by_rank.offsets.diff()
    counts[homes[0], homes[1]] = by_expert.offsets.diff()
    fixed[:, 0] = invalid.any()
    totals[:, 0] = counts.sum(1)
    return by_rank.positions, records[by_expert.assignments]


def read_records(
    records: Tensor,
    messages: Tensor,
    header_words: int,
    experts: int,
    rows: int,
    top_k: int,
    places: Tensor | None = None,
) -> tuple[Grouping, Tensor]:
    """The assignments of the `rows` that will arrive, grouped by local expert, and their weights `[rows, K]`.

    `records` and `messages` are what each rank's `write_records` made for this one, in the order of the ranks. A weight
    is undefined where the assignment is another rank's.

    Streamed records come as `[ranks, capacity, words]`, with int64 `places [A]` to fill. The sorted position of a row's
    last expert gets `PLACE * MOST_PEERS` plus the rank that sent the row, and any other position a negative number.
    """
    rows_from = messages[:, header_words]
    records_from = messages[:, header_words + 1]
    if places is not None:
        records = torch.cat([block[:count] for block, count in zip(records, records_from.tolist(), strict=True)])
        sender = torch.arange(len(messages), device=records.device).repeat_interleave(records_from)
        unsorted_places = records[:, PLACE].long() * MOST_PEERS + sender
        records = records[:, :TOKEN]
    first_row = rows_from.cumsum(0, dtype=torch.int32) - rows_from
    assignments = records[:, -1] + top_k * first_row.repeat_interleave(records_from, output_size=len(records))
    bits = records.new_zeros(rows * top_k, records.shape[1] - 1)
    bits[assignments] = records[:, :-1]
    weights = bits.view(torch.float32 if bits.shape[1] == 1 else torch.float64).view(rows, top_k)
    order, _, ends = permute_indices(messages[:, header_words + 2 :][:, :experts], len(assignments), 1, 0)
    if places is not None:
        places.copy_(unsorted_places[order])
    positions = records.new_full((rows * top_k,), -1)
    positions[assignments[order]] = torch.arange(len(order), dtype=torch.int32, device=records.device)
    return Grouping(assignments[order], positions.view(rows, top_k), pad(ends, (1, 0))), weights
