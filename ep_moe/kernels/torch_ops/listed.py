"""Summing and sending just the rows of a list, whose length only the device knows."""

from torch import Tensor

from ep_moe.kernels.torch_ops.peers import write_to_peers
from ep_moe.kernels.torch_ops.rows import sum_rows
from ep_moe.kernels.types import Inbox, Listed, UnreducedRows


def sum_listed(terms: UnreducedRows, listed: Listed, places: Tensor) -> None:
    """`sum_rows` for the rows of the `listed` assignments. The sum for row `r` overwrites its term at `places[r]`."""
    rows = _assignments(listed) // listed.grouping.top_k
    values, positions, weights = terms
    values[places[rows]] = sum_rows(values, positions[rows], None if weights is None else weights[rows])


def send_listed(
    x: Tensor,
    listed: Listed,
    inbox: Inbox,
    sent: Tensor | None,
    sms: int,
    positions: Tensor | None = None,
    sources: Tensor | None = None,
    scales: Tensor | None = None,
) -> None:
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
