"""Sharing a chunk's counts and planning its loans, before the transport plans.

A chunk gets scratch slots if any rank's chunk is large enough. A rank cannot know that of the others without a sync, so
all expect the answer of their last call. If that proves wrong, it costs syncs, but changes no result and no shape.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe.pipeline.form import Call
from ep_moe.transport.base import Transport, with_scratch_slots
from ep_moe.transport.constants import constant
from ep_moe.transport.header import CountsWanted, Signature

_WANTS_LOANS = -2  # A rank's counts end with this word, and then the digest of its terms.


class Destinations(NamedTuple):
    """The transport that plans a chunk, with its arguments, and the chunk's `loans` if it has scratch slots."""

    transport: Transport
    slots: Tensor
    signature: Signature
    loans: Tensor | None = None


def with_loans(call: Call, plain: Destinations, wants_loans: bool, counts_are_wanted: bool) -> Destinations:
    """A collective. Raises `CountsWanted` on all ranks if this one `wants_loans` and the others do not expect that."""
    transport, slots, signature, _ = plain
    handshake = transport.handshake
    borrower = transport.borrower
    ops = call.form.ops
    terms = call.form.loan_terms
    device = slots.device
    if handshake.loan_counts is None:
        if transport.borrow == "auto" and not counts_are_wanted:
            handshake.refuse(CountsWanted(), device)
        handshake.agree(signature, device)  # No rank may send counts unless all do.

    grouping = ops.group_by_key(slots, transport.slots.count, strict=False)
    wishes = constant((int(wants_loans), 0 if terms is None else terms.digest), device)
    counts = handshake.gather_loan_counts(torch.cat([grouping.offsets, wishes]))
    if not wants_loans and not counts[:, _WANTS_LOANS].any():
        handshake.loan_counts = None
        return plain
    if terms is None or borrower is None:
        return plain

    slots, loans = borrower.choose(ops, slots, grouping.positions, counts, terms)
    if transport.max_tokens is None:
        loans = loans.to("cpu", non_blocking=True)  # The plan's sync ends this copy too.
    transport = with_scratch_slots(transport)
    return Destinations(transport, slots, signature._replace(placement=transport.slots.digest), loans)
