"""Planning a chunk that may borrow. The ranks share their counts and plan the loans, and then the transport plans.

A rank cannot know without a sync whether the others will share counts, so all expect what their last calls did. If
that proves wrong, it costs syncs, but changes no result and no shape. A handshake that `sees_loads` needs no counts
while the load is even, and such a call has no scratch slots.
"""

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe.kernels.types.routing import EVEN
from ep_moe.pipeline.form import Call
from ep_moe.transport.base import Plan, Transport, with_scratch_slots
from ep_moe.transport.constants import constant
from ep_moe.transport.header import CountsWanted, Signature

_WANTS_LOANS = -2  # A rank's counts end with this word, and then the digest of its terms.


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
    if handshake.loan_counts is None:
        if terms is not None and not counts_are_wanted and _watches_loads(transport, signature, device):
            watchful = signature._replace(least_excess=terms.limits.least_excess)
            return Planned(transport, call.plan(transport, slots, weights, watchful))
        if transport.borrow == "auto" and not counts_are_wanted:
            handshake.refuse(CountsWanted(), device)
        handshake.agree(signature, device)  # No rank may send counts unless all do.

    grouping = ops.group_by_key(slots, transport.slots.count, strict=False)
    wishes = constant((int(wants_loans), 0 if terms is None else terms.digest), device)
    counts = handshake.gather_loan_counts(torch.cat([grouping.offsets, wishes]))
    if not wants_loans and not counts[:, _WANTS_LOANS].any():
        handshake.loan_counts = None
    if handshake.loan_counts is None or terms is None or transport.borrower is None:
        return Planned(transport, call.plan(transport, slots, weights, signature))

    destinations, loans = transport.borrower.choose(ops, slots, grouping.positions, counts, terms)
    if transport.max_tokens is None:
        loans = loans.to("cpu", non_blocking=True)  # The plan's sync ends this copy too.
    earlier_traffic = copy.copy(transport.counter.on_host)
    twin = with_scratch_slots(transport)
    plan = call.plan(twin, destinations, weights, signature._replace(placement=twin.slots.digest))
    if _watches_loads(transport, signature, device) and loans.tolist()[0][0] == EVEN:
        # A recomputation of this call might share no counts, and must still save the same tensors.
        handshake.loan_counts = None
        transport.counter.on_host = earlier_traffic
        return Planned(transport, call.plan(transport, slots, weights, signature))
    return Planned(twin, plan, loans)


def _watches_loads(transport: Transport, signature: Signature, device: torch.device) -> bool:
    """With several chunks, a later one's load would undo the plans of the earlier ones."""
    return transport.borrow == "auto" and transport.chunks == 1 and transport.handshake.sees_loads(signature, device)
