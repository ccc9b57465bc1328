"""Waves of experts: which rows each one needs and completes, and moving just those."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ep_moe.kernels.checks import invalid_ids
from ep_moe.kernels.torch_ops.peers import write_to_peers
from ep_moe.kernels.torch_ops.rows import sum_rows
from ep_moe.kernels.types import SECTIONS, Grouping, Inbox, Listed, Returns, UnreducedRows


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


def plan_returns(grouping: Grouping, weights: Tensor, bounds: Tensor) -> Returns:
    last, is_term = find_waves(grouping, bounds)[1], grouping.positions >= 0
    several = is_term.sum(1) > 1
    keys = torch.cat([last, torch.where(several[:, None], last + len(bounds) - 1, -1)], dim=1)
    scales = weights.masked_fill(~is_term, 0).sum(1).masked_fill(several, 1)
    return Returns(keys, grouping.positions.amax(1), scales)


def sum_listed(terms: UnreducedRows, listed: Listed, places: Tensor) -> None:
    """`sum_rows` for the rows of the `listed` assignments. The sum for row `r` overwrites its term at `places[r]`."""
    rows, (values, positions, weights) = _assignments(listed) // listed.grouping.top_k, terms
    values[places[rows]] = sum_rows(values, positions[rows], None if weights is None else weights[rows])


def send_listed(
    x: Tensor, listed: Listed, inbox: Inbox, sent: Tensor | None, sms: int, positions: Tensor | None = None,
    sources: Tensor | None = None, scales: Tensor | None = None,
) -> None:  # fmt: skip
    """`spread_to_peers` for the `listed` assignments, on `sms` SMs. `sent` is None if they stay on this rank.

    Token `t` sends row `sources[t]` times `scales[t]` to its assignment's position. These default to `t`, 1 and `t`.
    """
    chosen = _assignments(listed)
    tokens = chosen // listed.grouping.top_k
    rows = x[tokens if sources is None else sources[tokens]]
    rows = rows if scales is None else (rows * scales[tokens, None]).to(x.dtype)
    write_to_peers(rows, tokens if positions is None else positions.flatten()[chosen], inbox, sent)


def _assignments(listed: Listed) -> Tensor:
    grouping, first, end = listed
    return grouping.assignments[grouping.offsets[first] : grouping.offsets[end]]
