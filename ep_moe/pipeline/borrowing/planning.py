"""Planning a chunk that may borrow. The ranks share their counts and plan the loans, and then the transport plans.

A rank cannot know without a sync whether the others will share counts, so all expect what their last calls did. If
that proves wrong, it costs syncs, but changes no result and no shape. A transport that `sees_loads` needs no counts
until its plan shows an uneven load, so even routing costs it nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe.pipeline.form import Call
from ep_moe.transport.base import Plan, Transport, with_scratch_slots
from ep_moe.transport.constants import constant
from ep_moe.transport.handshake import Handshake
from ep_moe.transport.header import CountsWanted, Signature

_WANTS_LOANS = -2  # A rank's counts end with this word, and then the digest of its terms.
_PATIENCE = 16  # After this many calls in a row with no loan, a transport that sees the loads stops sharing counts.


class Planned(NamedTuple):
    """A chunk's plan, the transport that made it, and the chunk's `loans` if it has scratch slots."""

    transport: Transport
    plan: Plan
    loans: Tensor | None = None


def plan_with_loans(
    call: Call, slots: Tensor, weights: Tensor, signature: Signature, wants_loans: bool, counts_are_wanted: bool
) -> Planned:
    """A collective. Raises `CountsWanted` on all ranks if the chunk needs counts that they did not expect to share."""
    transport = call.transport
    handshake = transport.handshake
    ops = call.form.ops
    terms = call.form.loan_terms
    device = slots.device
    # With several chunks, the earlier ones would have been planned and counted in vain.
    sees_loads = transport.borrow == "auto" and transport.chunks == 1 and transport.sees_loads(signature, device)
    if handshake.loan_counts is None:
        if terms is not None and sees_loads and not counts_are_wanted:
            watchful = signature._replace(least_excess=terms.limits.least_excess)
            return Planned(transport, transport.plan(ops, slots, weights, watchful))
        if transport.borrow == "auto" and not counts_are_wanted:
            handshake.refuse(CountsWanted(), device)
        handshake.agree(signature, device)  # No rank may send counts unless all do.

    grouping = ops.group_by_key(slots, transport.slots.count, strict=False)
    wishes = constant((int(wants_loans), 0 if terms is None else terms.digest), device)
    counts = handshake.gather_loan_counts(torch.cat([grouping.offsets, wishes]))
    if not wants_loans and not counts[:, _WANTS_LOANS].any():
        handshake.loan_counts = None
    if handshake.loan_counts is None or terms is None or transport.borrower is None:
        return Planned(transport, transport.plan(ops, slots, weights, signature))

    slots, loans = transport.borrower.choose(ops, slots, grouping.positions, counts, terms)
    if transport.max_tokens is None:
        loans = loans.to("cpu", non_blocking=True)  # The plan's sync ends this copy too.
    transport = with_scratch_slots(transport)
    plan = transport.plan(ops, slots, weights, signature._replace(placement=transport.slots.digest))
    if sees_loads:
        _stop_sharing_if_even(handshake, loans)
    return Planned(transport, plan, loans)


def _stop_sharing_if_even(handshake: Handshake, loans: Tensor) -> None:
    has_loans = max(map(max, loans.tolist())) >= 0
    handshake.calls_without_loans = 0 if has_loans else handshake.calls_without_loans + 1
    if handshake.calls_without_loans == _PATIENCE:
        handshake.calls_without_loans = 0
        handshake.loan_counts = None
