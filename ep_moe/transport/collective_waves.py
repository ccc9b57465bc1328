"""Waves over all-to-alls: each buffer is a run of pieces, and each piece is one collective.

Rows lie in one order on the way out and in another on the way back. Both ends of a transfer work that order out for
themselves, so nothing more is exchanged.
"""

import contextlib
import os
import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.distributed.collective import uses_nccl
from ep_moe.distributed.pending import Pending
from ep_moe.kernels import Kernels
from ep_moe.kernels.integers import power_of_two
from ep_moe.kernels.types import UnreducedRows
from ep_moe.transport.base import Plan
from ep_moe.transport.exchange import Exchange, ReturnedGradients

# On the way out a row travels with the wave of its first expert, and on the way back with that of its last.
OUT = 0
BACK = 1

_NCCL_CTAS = 32  # NCCL runs an all-to-all on this many SMs, unless the user has capped them.
_ctas: "weakref.WeakKeyDictionary[ProcessGroup, int]" = weakref.WeakKeyDictionary()

# This starts an all-to-all, given the rows, the counts to send and to receive, and the receive buffer.
StartTransfer = Callable[[Tensor, list[int], list[int], Tensor], Pending[Tensor]]


class Piece(NamedTuple):
    """The rows of one collective.

    Attributes:
        wave: In a dispatch, the wave that needs this piece. In a combine, the wave that produces it.
        token_side: For each rank, how many of this rank's tokens the piece has.
        expert_side: For each rank, how many of that rank's tokens the piece has for this rank's experts.
    """

    wave: int
    token_side: list[int]
    expert_side: list[int]


class _Departure(NamedTuple):
    """A piece of the combine, with its parts of the tensors."""

    piece: Piece
    positions: Tensor
    weights: Tensor
    target: Tensor


def nccl_sms(group: ProcessGroup, device: torch.device, sms: int) -> int:
    """NCCL's programs cannot share an SM with a GEMM's, and whichever found none would wait for the other to end."""
    if not uses_nccl(group, device):
        return 0
    if group not in _ctas:
        caps = [os.environ.get(name, "") for name in ("NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS")]
        # torch has no public way to read a group's own cap. Without it, the GEMMs only leave more SMs than they must.
        with contextlib.suppress(AttributeError):
            caps.append(str(group._get_backend(device).options.config.max_ctas))  # type: ignore[attr-defined]
        cap = min([_NCCL_CTAS, *(int(cap) for cap in caps if cap.isdecimal() and int(cap))])
        _ctas[group] = power_of_two(cap)  # NCCL rounds an all-to-all's channels up to a power of two.
    return min(_ctas[group], sms // 4)


class CollectiveWaves(Exchange):
    def __init__(
        self,
        ops: Kernels,
        plan: Plan[Any],
        rows: Tensor,
        pieces: Sequence[Sequence[Piece]],
        start_transfer: StartTransfer,
        sms: int,
    ) -> None:
        """`pieces` has those of each direction, in the order of that direction's buffer."""
        self.ops = ops
        self.plan = plan
        self.start_transfer = start_transfer
        self.spare_sms = sms

        sent_sizes, arriving_sizes = piece_sizes(pieces[OUT])
        sent = ops.spread_rows(rows, self.place_tokens(OUT), sum(sent_sizes))
        arrived = rows.new_empty(sum(arriving_sizes), rows.shape[1])
        send = self.open_direction(OUT, rows)
        self.arrivals = []
        for piece, source, target in zip(
            pieces[OUT], sent.split(sent_sizes), arrived.split(arriving_sizes), strict=True
        ):
            transfer = send(source, piece.token_side, piece.expert_side, target)
            self.arrivals.append(transfer.then(lambda _: arrived))
        # There may be fewer pieces than waves. The later waves then wait for the last piece.
        count = max(piece.wave for piece in pieces[BACK]) + 1
        self.arrivals += [self.arrivals[-1]] * (count - len(self.arrivals))

        self._places = self.place_rows(OUT)
        self.grouping, self.weights = ops.reorder_rows(plan.grouping, plan.weights, self._places)
        self._returning_pieces = pieces[BACK]
        self._waves_sent = 0
        self._returns: list[Pending[Tensor]] = []

    @abstractmethod
    def place_tokens(self, direction: int) -> Tensor:
        """`[T, K]`: where this rank's tokens lie in its buffer, once for each rank and otherwise -1."""

    @abstractmethod
    def place_rows(self, direction: int) -> Tensor:
        """`[R, 1]`: where the plan's rows lie in the experts' buffer, or -1 if they are idle."""

    def open_direction(self, direction: int, like: Tensor) -> StartTransfer:
        """The function that moves this direction's pieces, whose rows are `like` these."""
        return self.start_transfer

    def send_ahead(self, outputs: UnreducedRows, waves: int) -> None:
        if not self._waves_sent:
            self._prepare_return(outputs.rows)
        for piece, positions, weights, target in self._departures:
            if self._waves_sent <= piece.wave < waves:
                scales = None if outputs.weights is None else weights
                sums = self.ops.sum_rows(outputs.rows, positions, scales, skip_idle=True)
                self._returns.append(self._send_back(sums, piece.expert_side, piece.token_side, target))
        self._waves_sent = waves

    def combine(self, outputs: UnreducedRows) -> Pending[Tensor]:
        self.send_ahead(outputs, len(self.arrivals))
        # `finish` must not hold `self`, which holds the rows that arrived.
        ops = self.ops
        returns = self._returns
        returned = self._returned
        places = self.place_tokens(BACK)

        def finish() -> Tensor:
            for transfer in returns:
                transfer.wait()
            return ops.sum_rows(returned, places)

        return Pending(finish)

    def combine_gradients(
        self, rows: UnreducedRows | None, weights: Tensor | None, combine_reduced: Callable[[Tensor], Pending[Tensor]]
    ) -> ReturnedGradients:
        in_plan_order = None if weights is None else weights[self._places[:, 0]]
        return super().combine_gradients(rows, in_plan_order, combine_reduced)

    def _prepare_return(self, like: Tensor) -> None:
        """This waits until the first wave's GEMMs are launched, so that the host does not hold them up."""
        returning_sizes, leaving_sizes = piece_sizes(self._returning_pieces)
        grouping, weights = self.ops.reorder_rows(self.plan.grouping, self.plan.weights, self.place_rows(BACK))
        self._returned = like.new_empty(sum(returning_sizes), like.shape[1])
        self._send_back = self.open_direction(BACK, like)
        departures = map(
            _Departure,
            self._returning_pieces,
            grouping.positions.split(leaving_sizes),
            weights.split(leaving_sizes),
            self._returned.split(returning_sizes),
        )
        self._departures = sorted(departures, key=lambda departure: departure.piece.wave)


def piece_sizes(pieces: Sequence[Piece]) -> tuple[list[int], list[int]]:
    """Each piece's rows on the token side, and on the expert side."""
    return [sum(piece.token_side) for piece in pieces], [sum(piece.expert_side) for piece in pieces]
