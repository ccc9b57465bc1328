"""Waves of experts: which rows each one needs, and which it completes."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ep_moe.kernels.checks import invalid_ids
from ep_moe.kernels.types import SECTIONS, Grouping, Returns


def find_sections(ids: Tensor, homes: Tensor, size: int, counts: Tensor | None = None) -> Tensor:
    """For each row that `ids [T, K]` send, where its first and its last expert are: `rank * SECTIONS + section`.

    A section has `size` experts. The result `[2, T, K]` is -1 except at a token's first assignment to each rank.
    `counts [ranks, 2 * SECTIONS]` grows by the rows that start in each section, and then by those that end there.
    """
    rank, index = pad(homes, (0, 1), value=-1)[:, ids.masked_fill(invalid_ids(ids, homes.shape[1]), -1)]
    together = rank[:, :, None] == rank[:, None, :]
    section = (index // size)[:, None, :]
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
    moved = places[:, 0] >= 0
    top_k = grouping.top_k
    positions = torch.full_like(grouping.positions, -1)
    new_weights = torch.empty_like(weights)
    positions[places[moved, 0]] = grouping.positions[moved]
    new_weights[places[moved, 0]] = weights[moved]
    assignments = torch.empty_like(grouping.assignments)
    used = grouping.assignments[: grouping.offsets[-1]]
    assignments[: len(used)] = places[used // top_k, 0] * top_k + used % top_k
    return grouping._replace(assignments=assignments, positions=positions), new_weights


def plan_returns(grouping: Grouping, weights: Tensor, bounds: Tensor) -> Returns:
    last = find_waves(grouping, bounds)[1]
    is_term = grouping.positions >= 0
    several = is_term.sum(1) > 1
    keys = torch.cat([last, torch.where(several[:, None], last + len(bounds) - 1, -1)], dim=1)
    scales = weights.masked_fill(~is_term, 0).sum(1).masked_fill(several, 1)
    return Returns(keys, grouping.positions.amax(1), scales)
