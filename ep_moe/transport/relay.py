"""Passing one way's waves on between the network and a node's ranks.

A relay has a buffer for each hop, ordered by wave. Its kernels run on a stream of their own, so that the experts wait
for neither hop of a later wave. The experts' stream owns the buffers, so they are held until it has waited.
"""

import contextlib
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ep_moe.distributed.pending import Pending
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import Grouping
from ep_moe.transport.collective_waves import OUT, Exchange, Piece, piece_sizes


class Relay:
    """An `Exchange` over both hops, to be called for each wave in turn."""

    def __init__(
        self, ops: Kernels, start: Exchange, way: int, pieces: Sequence[Piece], places: Tensor, by_rank: Grouping,
        like: Tensor,
    ) -> None:  # fmt: skip
        """`places [rows, 1]` and `by_rank` say where its rows lie in the network's buffer and in the node's."""
        self.ops, self.start, self.way = ops, start, way
        across, within = piece_sizes(pieces)
        self.across, self.within = (like.new_empty(sum(sizes), like.shape[1]) for sizes in (across, within))
        if way == OUT:
            sources = places[by_rank.assignments[: sum(within)] // by_rank.top_k, 0].split(within)
        else:
            sources = ops.spread_rows(by_rank.positions, places, sum(across)).split(across)
        self.steps = list(zip(pieces, sources, self.across.split(across), self.within.split(within), strict=True))
        self.waves_started = 0

    def __call__(self, items: Tensor, send: list[int], receive: list[int], out: Tensor) -> Pending[Tensor]:
        piece, sources, across, within = self.steps[self.waves_started]
        self.waves_started += 1
        if self.way == OUT:
            first = self.start(items, send, piece.of_tokens, across)
        else:
            first = self.start(items, send, piece.of_experts, within)
        with torch.cuda.stream(_stream(items.device)) if items.is_cuda else contextlib.nullcontext():
            first.wait()
            if self.way == OUT:
                torch.index_select(self.across, 0, sources, out=within)
                second = self.start(within, piece.of_experts, receive, out)
            else:
                second = self.start(self.ops.sum_rows(self.within, sources, out=across), piece.of_tokens, receive, out)
        return second.then(functools.partial(_holding, (self, items)))


def _holding(_: object, rows: Tensor) -> Tensor:
    return rows


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
