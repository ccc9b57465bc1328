"""Waves over all-to-alls: each buffer is a row of pieces, and each piece is one collective.

Rows lie in one order on the way out and in another on the way back. Both ends of a transfer work that order out for
themselves, so nothing more is exchanged.
"""

import contextlib
import os
import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.distributed.collective import uses_nccl
from ep_moe.distributed.pending import Pending
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import UnreducedRows
from ep_moe.transport.base import Plan
from ep_moe.transport.waves import Waves

OUT, BACK = 0, 1  # the two ways, which go by a row's first and by its last expert
_NCCL_CTAS = 32  # of an all-to-all, unless the user has capped them
_ctas: "weakref.WeakKeyDictionary[ProcessGroup, int]" = weakref.WeakKeyDictionary()
Exchange = Callable[[Tensor, list[int], list[int], Tensor], Pending[Tensor]]


class Piece(NamedTuple):
    wave: int  # that waits for it on the way out, or that it waits for on the way back
    of_tokens: list[int]  # how many of this rank's tokens it has for each rank
    of_experts: list[int]  # and how many of each rank's for this rank's experts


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
        _ctas[group] = 1 << (cap - 1).bit_length()  # NCCL rounds an all-to-all's channels up to a power of two
    return min(_ctas[group], sms // 4)


class CollectiveWaves(Waves):
    def __init__(
        self, ops: Kernels, plan: Plan, rows: Tensor, pieces: Sequence[Sequence[Piece]], exchange: Exchange, sms: int
    ) -> None:
        """`pieces` has those of each way, in the order of its buffer."""
        self.ops, self.plan, self.exchange, self.spare_sms = ops, plan, exchange, sms
        sent_sizes, arriving_sizes = piece_sizes(pieces[OUT])
        sent = ops.spread_rows(rows, self.place_tokens(OUT), sum(sent_sizes))
        arrived = rows.new_empty(sum(arriving_sizes), rows.shape[1])
        send = self.start_way(OUT, rows)
        self.arrivals = [
            send(source, piece.of_tokens, piece.of_experts, target).then(lambda _: arrived)
            for piece, source, target in zip(
                pieces[OUT], sent.split(sent_sizes), arrived.split(arriving_sizes), strict=True
            )
        ]
        self.arrivals += self.arrivals[-1:] * (max(piece.wave for piece in pieces[BACK]) + 1 - len(self.arrivals))
        self._places = self.place_rows(OUT)
        self.grouping, self.weights = ops.reorder_rows(plan.grouping, plan.weights, self._places)
        self._pieces, self._sent_ahead = pieces[BACK], 0
        self._returns: list[Pending[Tensor]] = []

    @abstractmethod
    def place_tokens(self, way: int) -> Tensor:
        """`[T, K]`: where this rank's tokens lie in its buffer of that way, once for each rank and otherwise -1."""

    @abstractmethod
    def place_rows(self, way: int) -> Tensor:
        """`[R, 1]`: where the plan's rows lie in the experts' buffer of that way, or -1 if they are idle."""

    def start_way(self, way: int, like: Tensor) -> Exchange:
        """What moves the pieces of that way, whose rows are `like` these."""
        return self.exchange

    def send_ahead(self, terms: UnreducedRows, waves: int) -> None:
        if not self._sent_ahead:
            self._prepare_return(terms.rows)
        for piece, positions, weights, target in self._departures:
            if self._sent_ahead <= piece.wave < waves:
                sums = self.ops.sum_rows(terms.rows, positions, None if terms.weights is None else weights, True)
                self._returns.append(self._send_back(sums, piece.of_experts, piece.of_tokens, target))
        self._sent_ahead = waves

    def combine(self, terms: UnreducedRows) -> Pending[Tensor]:
        self.send_ahead(terms, len(self.arrivals))
        ops, returns, returned, places = self.ops, self._returns, self._returned, self.place_tokens(BACK)

        def finish() -> Tensor:
            for transfer in returns:
                transfer.wait()
            return ops.sum_rows(returned, places)

        return Pending(finish)

    def in_plan_order(self, rows: Tensor) -> Tensor:
        return rows[self._places[:, 0]]

    def _prepare_return(self, like: Tensor) -> None:
        """Left until the first wave's GEMMs are launched, so that the host does not hold them up."""
        returning_sizes, sizes = piece_sizes(self._pieces)
        grouping, weights = self.ops.reorder_rows(self.plan.grouping, self.plan.weights, self.place_rows(BACK))
        self._returned = like.new_empty(sum(returning_sizes), like.shape[1])
        self._send_back = self.start_way(BACK, like)
        parts = grouping.positions.split(sizes), weights.split(sizes), self._returned.split(returning_sizes)
        self._departures = sorted(zip(self._pieces, *parts, strict=True), key=lambda departure: departure[0].wave)


def piece_sizes(pieces: Sequence[Piece]) -> tuple[list[int], list[int]]:
    return [sum(piece.of_tokens) for piece in pieces], [sum(piece.of_experts) for piece in pieces]
