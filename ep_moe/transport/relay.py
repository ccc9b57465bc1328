"""Passing one direction's waves on between the network and a node's ranks.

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
from ep_moe.transport.collective_waves import OUT, Piece, StartTransfer, piece_sizes


class Relay:
    """A `StartTransfer` over both hops, to be called for each wave in turn."""

    def __init__(
        self,
        ops: Kernels,
        start_transfer: StartTransfer,
        direction: int,
        pieces: Sequence[Piece],
        places: Tensor,
        by_rank: Grouping,
        like: Tensor,
    ) -> None:
        """`places [rows, 1]` says where its rows lie in the network's buffer, and `by_rank` where in the node's."""
        self.ops = ops
        self.start_transfer = start_transfer
        self.direction = direction
        network_sizes, node_sizes = piece_sizes(pieces)
        self.network_buffer = like.new_empty(sum(network_sizes), like.shape[1])
        self.node_buffer = like.new_empty(sum(node_sizes), like.shape[1])
        # For each row of the second hop, the sources are the rows of the first hop that it is made of.
        if direction == OUT:
            rows = by_rank.assignments[: sum(node_sizes)] // by_rank.top_k
            sources = places[rows, 0].split(node_sizes)
        else:
            sources = ops.spread_rows(by_rank.positions, places, sum(network_sizes)).split(network_sizes)
        self.waves = zip(
            pieces, sources, self.network_buffer.split(network_sizes), self.node_buffer.split(node_sizes), strict=True
        )

    def __call__(self, items: Tensor, send: list[int], receive: list[int], out: Tensor) -> Pending[Tensor]:
        piece, sources, on_network, in_node = next(self.waves)
        if self.direction == OUT:
            first_hop = self.start_transfer(items, send, piece.token_side, on_network)
        else:
            first_hop = self.start_transfer(items, send, piece.expert_side, in_node)
        with torch.cuda.stream(_stream(items.device)) if items.is_cuda else contextlib.nullcontext():
            first_hop.wait()
            if self.direction == OUT:
                torch.index_select(self.network_buffer, 0, sources, out=in_node)
                second_hop = self.start_transfer(in_node, piece.expert_side, receive, out)
            else:
                sums = self.ops.sum_rows(self.node_buffer, sources, out=on_network)
                second_hop = self.start_transfer(sums, piece.token_side, receive, out)
        return second_hop.then(functools.partial(_keeping_alive, (self, items)))


def _keeping_alive(_buffers: object, rows: Tensor) -> Tensor:
    return rows


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
