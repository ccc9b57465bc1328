"""Choosing the courier for a table of loans."""

from torch import Tensor

from ep_moe.transport.base import Plan, Transport
from ep_moe.transport.borrowing.collective_courier import exact_courier, static_courier
from ep_moe.transport.borrowing.courier import Courier, list_loans
from ep_moe.transport.borrowing.rule import Terms
from ep_moe.transport.streaming.courier import StreamedCourier
from ep_moe.transport.streaming.transport import StreamedAllToAll


def choose_courier(transport: Transport, plan: Plan, table: Tensor, terms: Terms | None) -> Courier | None:
    """A collective, since the buffers may grow. None if the host knows that no rank lends anything.

    A pass that gives its `terms` must start its waves next, and use the courier within that exchange.
    """
    borrower = transport.borrower
    assert borrower is not None
    traffic = transport.counter.on_host
    if transport.max_tokens is not None:
        return static_courier(borrower, transport.group, traffic, table)
    loans = list_loans(borrower, table)
    if not loans:
        return None
    link = transport.handshake.choice.link if isinstance(transport, StreamedAllToAll) else None
    if link is not None and terms is not None and plan.extras.is_streamed:
        streamed = StreamedCourier(link, borrower, traffic, loans, terms)
        if link.room.holds(streamed.room) or link.grow(streamed.room):
            return streamed
    return exact_courier(borrower, transport.group, traffic, loans, plan.weights.device)
