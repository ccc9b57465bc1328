"""A dispatch and its combine, each in one launch beside the GEMMs, whose tiles wait for their own rows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe.distributed.pending import Pending
from ep_moe.kernels.types import SECTIONS, Departures, Signals, Transfer, UnreducedRows
from ep_moe.kernels.types.streams import ARRIVED, RETURNED, STREAMED_ROW_ALIGNMENT
from ep_moe.transport.base import Plan
from ep_moe.transport.exchange import Exchange, ReturnedGradients
from ep_moe.transport.streaming.link import Link
from ep_moe.transport.traffic import Traffic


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


class StreamedExchange(Exchange):
    """Unless it `overlaps`, the GEMMs wait for the whole dispatch, and the combine for the whole GEMM."""

    def __init__(
        self, link: Link, plan: Plan[StreamedRoutes], rows: Tensor, section_size: int, overlaps: bool, traffic: Traffic
    ) -> None:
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
        if not rows.is_contiguous() or rows.data_ptr() % STREAMED_ROW_ALIGNMENT:
            rows = rows.clone(memory_format=torch.contiguous_format)

        link.finish_exchange()
        link.transfers += 1
        self._transfer = Transfer(link.transfers, section_size, link.sms, link.timeout)
        departures = Departures(routes.records, routes.starts, plan.grouping.top_k)
        send_rows = functools.partial(link.ops.send_rows, rows, departures, link.peers, self._transfer)
        link.run_beside(send_rows, after_current=True)
        self._send_rows = send_rows
        link.unfinished = Pending(functools.partial(_join, link, send_rows))

        self._arrived = link.rows("rows", width, rows.dtype)[: sum(receive)]
        await_sections = functools.partial(link.ops.await_peers, link.peers, self._transfer, ARRIVED)
        await_all = functools.partial(await_sections, SECTIONS, link.must_arrive)
        if overlaps:
            self.signals = Signals(link.peers.signals, await_all)
            self.spare_sms = link.sms
        self.arrivals = [Pending(functools.partial(_arrive, self._arrived, self.signals, await_sections, await_all))]

    def combine(self, outputs: UnreducedRows) -> Pending[Tensor]:
        return self._return(outputs, None).then(_first)

    def combine_gradients(
        self, rows: UnreducedRows | None, weights: Tensor | None, combine_reduced: Callable[[Tensor], Pending[Tensor]]
    ) -> ReturnedGradients:
        if rows is None or weights is None:
            return super().combine_gradients(rows, weights, combine_reduced)
        returning = self._return(rows, weights.contiguous())
        return ReturnedGradients(returning.then(_first), returning.then(_last))

    def lasting(self, rows: Tensor) -> Tensor:
        return rows.clone() if rows is self._arrived else rows

    def _return(self, outputs: UnreducedRows, grad_weights: Tensor | None) -> Pending[list[Tensor]]:
        """The sums of the tokens' rows, and then those of the `grad_weights`."""
        link = self._link
        positions = self._routes.positions
        places = self._routes.places
        assert places is not None
        follows_progress = self.signals is not None and self.signals.has_progress
        arguments = outputs, grad_weights, self.grouping, places, link.peers, self._transfer, follows_progress
        return_rows = functools.partial(link.ops.return_rows, *arguments)
        link.run_beside(return_rows, after_current=not follows_progress)

        # The sums are allocated now, since another call may be the one that waits, under other modes.
        sums = []
        for part, values in (("returned", outputs.rows), ("returned_weights", grad_weights)):
            if values is not None:
                width = values.shape[1]
                sums.append(_Sum(link.rows(part, width, values.dtype), values.new_empty(positions.shape[0], width)))
                self._traffic.bytes += self._rows_to_return * width * values.itemsize
        in_flight = self._send_rows, return_rows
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


def _join(link: Link, in_flight: object) -> None:
    link.join()


def _finish(link: Link, transfer: Transfer, positions: Tensor, sums: list[_Sum], in_flight: object) -> list[Tensor]:
    """This rank's own flag is among those awaited, so the link's stream has ended too."""
    link.current_stream()
    link.ops.await_peers(link.peers, transfer, RETURNED, 0, link.must_arrive)
    link.release()
    return [link.ops.sum_rows(returned, positions, out=out) for returned, out in sums]


def _first(sums: list[Tensor]) -> Tensor:
    return sums[0]


def _last(sums: list[Tensor]) -> Tensor:
    return sums[-1]
