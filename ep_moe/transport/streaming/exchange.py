"""A dispatch and its combine, each in one launch. Long ones run beside the GEMMs, whose tiles wait for their rows."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe.distributed.pending import Pending, Ready
from ep_moe.kernels.types import SECTIONS, Departures, Signals, Transfer, UnreducedRows
from ep_moe.kernels.types.streams import ARRIVED, PROGRESS, RETURNED, STREAMED_ROW_ALIGNMENT
from ep_moe.layout.slots import Slots
from ep_moe.transport.base import Plan
from ep_moe.transport.constants import constant
from ep_moe.transport.exchange import Exchange, ReturnedGradients
from ep_moe.transport.streaming.link import Link
from ep_moe.transport.traffic import Traffic
from ep_moe.transport.wave_count import cut


class StreamedRoutes(NamedTuple):
    """The extras of `StreamedAllToAll`'s plans. The first five are `Routes`, so NCCL can move any plan's rows."""

    positions: Tensor
    splits: Tensor
    sections: Tensor | None = None
    section_counts: Tensor | None = None
    waves: Tensor | None = None
    records: Tensor | None = None  # This and the next are as in `Departures`.
    starts: Tensor | None = None
    places: Tensor | None = None  # [A] from `read_records`

    @property
    def is_streamed(self) -> bool:
        return self.starts is not None and self.starts.shape[0] > 0


def start_dispatch(link: Link, rows: Tensor, departures: Departures, slots: Slots, is_inline: bool) -> None:
    """It runs on the current stream if it `is_inline`, and otherwise on the link's."""
    if not rows.is_contiguous() or rows.data_ptr() % STREAMED_ROW_ALIGNMENT:
        rows = rows.clone(memory_format=torch.contiguous_format)
    transfer = link.start_transfer(slots.section_size, is_inline)
    link.ops.send_rows(rows, departures, link.peers, transfer)
    if not is_inline:
        link.unfinished = Pending(functools.partial(_end_dispatch, link, transfer, (rows, departures)))


class StreamedExchange(Exchange):
    """Building one starts the dispatch, unless that has had a head start."""

    is_inline: bool

    def __init__(self, link: Link, plan: Plan[StreamedRoutes], rows: Tensor, slots: Slots, traffic: Traffic) -> None:
        routes = plan.extras
        assert routes.records is not None
        assert routes.starts is not None
        send, receive = routes.splits.tolist()
        self.grouping = plan.grouping
        self.weights = plan.weights
        self._link = link
        self._routes = routes
        self._traffic = traffic
        self._rows_to_return = sum(receive) - receive[link.rank]
        width = rows.shape[1]
        traffic.bytes += (sum(send) - send[link.rank]) * width * rows.itemsize
        if link.head_start is routes.starts:
            link.fork()  # The combine runs on the link's stream, and reads the parts of the plan that came after.
        else:
            departures = Departures(routes.records, routes.starts, plan.grouping.top_k)
            start_dispatch(link, rows, departures, slots, self.is_inline)
        link.head_start = None
        self._transfer = link.transfer
        self._dispatch = link.unfinished  # This holds the tensors that the link's stream still reads.
        self._arrived = link.rows("rows", width, rows.dtype)[: sum(receive)]

    def combine(self, outputs: UnreducedRows) -> Pending[Tensor]:
        return self.start_return(outputs, None).then(_first)

    def combine_gradients(
        self, rows: UnreducedRows | None, weights: Tensor | None, combine_reduced: Callable[[Tensor], Pending[Tensor]]
    ) -> ReturnedGradients:
        # With waves, the first results leave before the routing weights' gradient exists.
        if rows is None or weights is None or self.bounds is not None:
            return super().combine_gradients(rows, weights, combine_reduced)
        returning = self.start_return(rows, weights.contiguous())
        return ReturnedGradients(returning.then(_first), returning.then(_last))

    def lasting(self, rows: Tensor) -> Tensor:
        return rows.clone() if rows is self._arrived else rows

    @abstractmethod
    def start_return(self, outputs: UnreducedRows, grad_weights: Tensor | None) -> Pending[list[Tensor]]:
        """The sums of the tokens' rows, and then those of the `grad_weights`."""

    def _return_rows(self, outputs: UnreducedRows, grad_weights: Tensor | None, follows_progress: bool) -> list[Tensor]:
        """Returns the buffers in which the peers' rows and gradients will arrive."""
        link = self._link
        places = self._routes.places
        assert places is not None
        link.ops.return_rows(outputs, grad_weights, self.grouping, places, link.peers, self._transfer, follows_progress)
        buffers = []
        for part, values in (("returned", outputs.rows), ("returned_weights", grad_weights)):
            if values is not None:
                width = values.shape[1]
                buffers.append(link.rows(part, width, values.dtype))
                self._traffic.bytes += self._rows_to_return * width * values.itemsize
        return buffers


class InlineExchange(StreamedExchange):
    """Each transfer also waits for the peers'. That takes the fewest launches, and hides nothing."""

    is_inline = True

    def __init__(self, link: Link, plan: Plan[StreamedRoutes], rows: Tensor, slots: Slots, traffic: Traffic) -> None:
        super().__init__(link, plan, rows, slots, traffic)
        self.arrivals = [Ready(self._arrived)]

    def start_return(self, outputs: UnreducedRows, grad_weights: Tensor | None) -> Pending[list[Tensor]]:
        buffers = self._return_rows(outputs, grad_weights, follows_progress=False)
        return Ready([self._link.ops.sum_rows(returned, self._routes.positions) for returned in buffers])


class OverlappedExchange(StreamedExchange):
    """Unless it `overlaps_gemms`, they wait for the whole dispatch, and the combine waits for the whole GEMM.

    Waves cut only the GEMMs and their waits. The transfers stay one launch each.
    """

    is_inline = False

    def __init__(
        self,
        link: Link,
        plan: Plan[StreamedRoutes],
        rows: Tensor,
        slots: Slots,
        traffic: Traffic,
        waves: int = 1,
        overlaps_gemms: bool = False,
    ) -> None:
        super().__init__(link, plan, rows, slots, traffic)
        await_sections = functools.partial(link.ops.await_peers, link.peers, self._transfer, ARRIVED)
        await_all = functools.partial(await_sections, SECTIONS)
        if overlaps_gemms:
            self.signals = Signals(link.peers.signals, await_all)
            self.spare_sms = link.sms
        self.arrivals = []
        if waves > 1:
            cuts = cut(slots.sections, waves)
            self.bounds = constant(slots.starts_of(cuts), rows.device)
            for end in cuts[1:-1]:
                self.arrivals.append(Pending(functools.partial(_arrive_up_to, self._arrived, await_sections, end)))
        self.arrivals.append(
            Pending(functools.partial(_arrive, self._arrived, self.signals, await_sections, await_all))
        )

    def start_return(self, outputs: UnreducedRows, grad_weights: Tensor | None) -> Pending[list[Tensor]]:
        link = self._link
        positions = self._routes.positions
        signals = self.signals
        follows_progress = False
        if signals is None or not signals.has_progress:
            link.fork()
        else:
            follows_progress = True
            if signals.has_uncounted_results:  # This follows the last GEMM, and then all sections are complete.
                signals.words[PROGRESS : PROGRESS + SECTIONS].fill_(torch.iinfo(torch.int64).max)
        buffers = self._return_rows(outputs, grad_weights, follows_progress)

        # The sums are allocated now, since another call may be the one that waits, under other modes.
        sums = [_Sum(returned, returned.new_empty(positions.shape[0], returned.shape[1])) for returned in buffers]
        in_flight = self._dispatch, outputs, grad_weights, self.grouping, self._routes
        returning = Pending(functools.partial(_finish, link, self._transfer, positions, sums, in_flight))
        link.unfinished = returning
        return returning


class _Sum(NamedTuple):
    returned: Tensor
    out: Tensor


# These functions do not hold the exchange, since that cycle would keep its rows alive. Their `in_flight` holds the
# tensors that the link's stream still reads.


def _arrive(
    rows: Tensor, signals: Signals | None, await_sections: Callable[[int], None], await_all: Callable[[], None]
) -> Tensor:
    if signals is not None and signals.rows_are_arriving:
        await_sections(1)
    else:
        await_all()
    return rows


def _arrive_up_to(rows: Tensor, await_sections: Callable[[int], None], section: int) -> Tensor:
    await_sections(section)
    return rows


def _end_dispatch(link: Link, transfer: Transfer, in_flight: object) -> None:
    """For a dispatch that no combine has answered, as after an error. The peers' rows may still be on their way."""
    link.join()
    link.ops.await_peers(link.peers, transfer, ARRIVED, SECTIONS)


def _finish(link: Link, transfer: Transfer, positions: Tensor, sums: list[_Sum], in_flight: object) -> list[Tensor]:
    """This rank's own flag is among those awaited, so the link's stream has ended too."""
    link.current_stream()
    link.ops.await_peers(link.peers, transfer, RETURNED, 0)
    link.release()
    return [link.ops.sum_rows(returned, positions, out=out) for returned, out in sums]


def _first(sums: list[Tensor]) -> Tensor:
    return sums[0]


def _last(sums: list[Tensor]) -> Tensor:
    return sums[-1]
