"""Waves of experts: which rows each one needs and completes, and moving just those."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ep_moe.kernels.checks import invalid_ids
from ep_moe.kernels.torch_ops.peers import write_to_peers
from ep_moe.kernels.torch_ops.rows import sum_rows
from ep_moe.kernels.types import SECTIONS, Grouping, Inbox, Listed, UnreducedRows


def find_sections(ids: Tensor, homes: Tensor, size: int, counts: Tensor | None = None) -> Tensor:
    """For each row that `ids [T, K]` send, where its first and its last expert are: `rank * SECTIONS + section`.

    A section has `size` experts. The result `[2, T, K]` is -1 except at a token's first assignment to each rank.
    `counts [ranks, 2 * SECTIONS]` grows by the rows that start in each section, and then by those that end there.
    """
    rank, index = pad(homes, (0, 1), value=-1)[:, ids.masked_fill(invalid_ids(ids, homes.shape[1]), -1)]
    together, section = rank[:, :, None] == rank[:, None, :], (index // size)[:, None, :]
    ends = torch.stack([section.masked_fill(~together, SECTIONS).amin(2), section.masked_fill(~together, 0).amax(2)])
    is_row = (rank >= 0) & ~together.tril(-1).any(2)
    if counts is not None:
        for end in range(2):
            counts.index_put_((rank[is_row], end * SECTIONS + ends[end, is_row]), counts.new_ones(()), accumulate=True)
    return (rank * SECTIONS + ends).masked_fill(~is_row, -1).contiguous()


def find_waves(grouping: Grouping, bounds: Tensor) -> Tensor:
    """Each row's first and last wave, or -1 if it is idle: `[2, R, 1]`. Wave `w` starts at expert `bounds[w]`."""
    starts = grouping.offsets[bounds[:-1]]
    waves = torch.bucketize(grouping.positions, starts, right=True, out_int32=True) - 1
    last = waves.amax(1, keepdim=True)
    return torch.stack([torch.where(waves < 0, last, waves).amin(1, keepdim=True), last])


def reorder_rows(grouping: Grouping, weights: Tensor, places: Tensor) -> tuple[Grouping, Tensor]:
    """The same groups and `weights [R, K]`, once row `r` has moved to `places[r, 0]`. An idle row may have -1."""
    moved, top_k = places[:, 0] >= 0, grouping.top_k
    positions, new_weights = torch.full_like(grouping.positions, -1), torch.empty_like(weights)
    positions[places[moved, 0]], new_weights[places[moved, 0]] = grouping.positions[moved], weights[moved]
    assignments, used = torch.empty_like(grouping.assignments), grouping.assignments[: grouping.offsets[-1]]
    assignments[: len(used)] = places[used // top_k, 0] * top_k + used % top_k
    return grouping._replace(slots=assignments, positions=positions), new_weights


def sum_listed(terms: UnreducedRows, listed: Listed, out: Tensor) -> None:
    """`sum_rows` for the `listed` rows alone. The other rows of `out` stay as they are."""
    rows, (values, positions, weights) = _assignments(listed), terms
    out[rows] = sum_rows(values, positions[rows], None if weights is None else weights[rows])


def send_listed(
    x: Tensor, positions: Tensor | None, listed: Listed, inbox: Inbox, sent: Tensor | None, sms: int
) -> None:
    """`spread_to_peers` for the `listed` assignments, on `sms` SMs. With no `positions`, row `i` has position `i`.

    `sent` counts the bytes. It is None if the rows stay on this rank.
    """
    chosen = _assignments(listed)
    targets = chosen if positions is None else positions.flatten()[chosen]
    write_to_peers(x[chosen // listed.grouping.top_k], targets, inbox, sent)


def _assignments(listed: Listed) -> Tensor:
    grouping, first, end = listed
    return grouping.assignments[grouping.offsets[first] : grouping.offsets[end]]
