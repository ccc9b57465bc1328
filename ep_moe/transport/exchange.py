"""The transfers of one pass over one chunk: a dispatch, and the combine that answers it.

They may be cut into waves of whole experts, so that rows travel while the experts work. A row arrives with the wave of
its first expert on the receiving rank, and returns after the wave of its last. So it still crosses once each way, and
every sum has the terms and the order that it has with one wave.
"""

import bisect
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_moe.distributed.pending import Pending
from ep_moe.kernels.types import SECTIONS, Grouping, Signals, UnreducedRows
from ep_moe.transport.constants import constant
from ep_moe.transport.header import Signature


class ReturnedGradients(NamedTuple):
    x: Pending[Tensor] | None
    routing_weights: Pending[Tensor] | None


class Exchange(ABC):
    """Building one starts every wave's dispatch.

    Attributes:
        grouping: The plan's grouping, for the rows in the order in which they arrive.
        weights: The plan's routing weights, in that order.
        arrivals: One for each wave. Each gives all `[R, width]` rows, of which those that its wave needs have arrived.
        bounds: `[waves + 1]`, the local expert at which each wave starts, and the end. None with one wave.
        spare_sms: The SMs that the GEMMs must leave to the transfers.
        early_waves: How many waves of a backward hide its dispatch. None leaves that to the sizes.
        signals: How the GEMMs keep in step with an exchange that streams its rows within one wave, or else None.
    """

    grouping: Grouping
    weights: Tensor
    arrivals: list[Pending[Any]]
    bounds: Tensor | None = None
    spare_sms = 0
    early_waves: int | None = None
    signals: Signals | None = None

    def send_ahead(self, outputs: UnreducedRows, waves: int) -> None:  # noqa: B027
        """Start to send back the rows that the first `waves` have completed. This may overwrite their `outputs`."""

    @abstractmethod
    def combine(self, outputs: UnreducedRows) -> Pending[Tensor]:
        """Start to send back the remaining rows. The sum for each token will arrive."""

    def lasting(self, rows: Tensor) -> Tensor:
        """The `rows` that arrived, in memory that no later dispatch overwrites."""
        return rows

    def combine_gradients(
        self, rows: UnreducedRows | None, weights: Tensor | None, combine_reduced: Callable[[Tensor], Pending[Tensor]]
    ) -> ReturnedGradients:
        """The backward's combine, of whichever gradients are needed. `combine_reduced` is the transport's."""
        grad_weights = None if weights is None else combine_reduced(weights)
        return ReturnedGradients(None if rows is None else self.combine(rows), grad_weights)


class OneWave(Exchange):
    """Any transport's plain dispatch and combine."""

    def __init__(
        self,
        grouping: Grouping,
        weights: Tensor,
        arrival: Pending[Tensor],
        combine: Callable[[UnreducedRows], Pending[Tensor]],
    ) -> None:
        self.grouping = grouping
        self.weights = weights
        self.arrivals = [arrival]
        self._combine = combine

    def combine(self, outputs: UnreducedRows) -> Pending[Tensor]:
        return self._combine(outputs)


def needs_sections(signature: Signature, most_waves: int) -> bool:
    """Whether a plan must have the result of `find_sections`, from which waves are cut.

    In training that must not depend on the sizes, because a compiled graph fixes which tensors the forward saves.
    """
    return signature.waves > 1 or (signature.output_requires_grad and most_waves > 1)


@functools.cache
def wave_keys(cuts: tuple[int, ...], ranks: int, last_rank: int | None, device: torch.device) -> Tensor:
    """A table from the values of `find_sections` to `wave * ranks + rank`. The `last_rank` comes after all waves."""
    count = len(cuts) - 1
    wave_of_section = [bisect.bisect(cuts[1:-1], section) for section in range(SECTIONS)]
    keys = [(count if rank == last_rank else wave) * ranks + rank for rank in range(ranks) for wave in wave_of_section]
    return constant((*keys, -1), device)
