"""One pass's transfers, cut into waves of whole experts so that rows travel while the experts work.

A row arrives with the wave of its first expert on the receiving rank, and returns after the wave of its last. So it
still crosses once each way, and every sum has the terms and the order that it has with one wave.
"""

import bisect
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep_moe.distributed.pending import Pending
from ep_moe.kernels.types import SECTIONS, Grouping, UnreducedRows
from ep_moe.transport.handshake import constant


class Waves(ABC):
    """Building one starts every wave's dispatch."""

    grouping: Grouping  # the plan's, for the rows in the order in which they arrive
    weights: Tensor  # likewise
    arrivals: list[Pending[Any]]  # for each wave, all `[R, width]`, of which those that it needs are there
    bounds: Tensor | None = None  # [waves + 1] the local expert at which each starts, and the end
    spare_sms = 0  # that the transfers need

    def send_ahead(self, terms: UnreducedRows, waves: int) -> None:  # noqa: B027
        """Start to send back the rows that the first `waves` have completed. It may overwrite their terms."""

    @abstractmethod
    def combine(self, terms: UnreducedRows) -> Pending[Tensor]:
        """Start to send back the rest. The sum for each token will arrive."""

    def lasting(self, rows: Tensor) -> Tensor:
        """The `rows` that arrived, in memory that no later dispatch overwrites."""
        return rows

    def in_plan_order(self, rows: Tensor) -> Tensor:
        """Values for the rows that arrived, as `Transport.combine_reduced` takes them."""
        return rows


class OneWave(Waves):
    """Any transport's plain dispatch and combine."""

    def __init__(
        self, grouping: Grouping, weights: Tensor, arrival: Pending[Tensor],
        combine: Callable[[UnreducedRows], Pending[Tensor]],
    ) -> None:  # fmt: skip
        self.grouping, self.weights, self.arrivals, self._combine = grouping, weights, [arrival], combine

    def combine(self, terms: UnreducedRows) -> Pending[Tensor]:
        return self._combine(terms)


@functools.cache
def wave_keys(cuts: tuple[int, ...], ranks: int, last_rank: int | None, device: torch.device) -> Tensor:
    """A table from the values of `find_sections` to `wave * ranks + rank`. The `last_rank` comes after all waves."""
    waves = [bisect.bisect(cuts[1:-1], section) for section in range(SECTIONS)]
    keys = [(len(cuts) - 1 if rank == last_rank else wave) * ranks + rank for rank in range(ranks) for wave in waves]
    return constant((*keys, -1), device)
