"""Planning a call, and moving the rows of each of its chunks."""

import functools
from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor

from ep_moe.distributed.pending import Pending
from ep_moe.experts.compute import ExpertCompute, FusedCompute, Saved
from ep_moe.experts.weights import ExpertWeights
from ep_moe.kernels import Kernels
from ep_moe.kernels.checks import first_bad_id
from ep_moe.kernels.types import Fp8Rows, Grouping, accumulator_dtype
from ep_moe.pipeline.borrowing.compute import WithLoans
from ep_moe.pipeline.borrowing.joined import Joined, is_cheap_to_join
from ep_moe.pipeline.borrowing.planning import plan_with_loans
from ep_moe.pipeline.form import Call, Form
from ep_moe.transport import header
from ep_moe.transport.base import Plan, Transport
from ep_moe.transport.borrowing.borrower import Borrower
from ep_moe.transport.borrowing.courier import Courier
from ep_moe.transport.borrowing.rule import Terms
from ep_moe.transport.couriers import choose_courier
from ep_moe.transport.exchange import Exchange, OneWave
from ep_moe.transport.handshake import Flagged
from ep_moe.transport.header import CountsWanted, Signature


class Chunk:
    """A transport, bound to the plan of one part of a call's tokens.

    Attributes:
        waves: The count of waves that the ranks have agreed on.
        overlaps: Whether the transport moves the rows while the experts work.
        call_number: The call's number on its group, or 0 where the order of the ranks' calls is not checked.
        loans: The table from `plan_loans`, if the transport has scratch slots. The host has it if the transport syncs.
        compacts: Whether the backward's rows are kept by assignment, because there are fewer of those than of rows.
        kept_positions: The grouping's positions for the rows of the last `keep`, whose order waves may change.
    """

    kept_positions: Tensor

    def __init__(
        self,
        ops: Kernels,
        transport: Transport,
        plan: Plan,
        proposed_waves: int = 1,
        call_number: int = 0,
        loans: Tensor | None = None,
    ) -> None:
        self.ops = ops
        self.transport = transport
        self.plan = plan
        self.waves = 1
        if proposed_waves > 1:
            self.waves = min(transport.handshake.agreed_waves(plan.extras, proposed_waves), transport.most_waves)
        self.overlaps = self.waves > 1 or (transport.streams and not transport.has_own_transfers)
        self.call_number = call_number
        self.loans = loans
        is_bounded = transport.max_imbalance is not None
        self.compacts = is_bounded and len(plan.grouping.assignments) < len(plan.weights)

    def dispatch(self, rows: Tensor, keep: bool) -> Exchange:
        """Start to send `rows`. Unless `keep`, the next dispatch may overwrite those that arrive."""
        transport = self.transport
        plan = self.plan
        if self.overlaps:
            return transport.start_waves(self.ops, plan, rows, self.waves)
        arrival = transport.dispatch(self.ops, plan, rows, keep)
        return OneWave(plan.grouping, plan.weights, arrival, functools.partial(transport.combine, self.ops, plan))

    def dispatch_in_fp8(self, x: Tensor, keep: bool) -> Exchange:
        """`dispatch` for rows that are quantized first. They arrive as `Fp8Rows`."""
        quantized = self.ops.quantize_rows(x)
        exchange = self.dispatch(quantized.packed, keep)
        as_fp8_rows = functools.partial(Fp8Rows, width=quantized.width, dtype=quantized.dtype)
        exchange.arrivals = [arrival.then(as_fp8_rows) for arrival in exchange.arrivals]
        return exchange

    def dispatch_through_fp8(self, x: Tensor, keep: bool) -> Exchange:
        """`dispatch` for rows that travel in fp8, and are dequantized as they arrive.

        That copies them. So the transport need only `keep` them if another dispatch may come before the wait.
        """
        exchange = self.dispatch_in_fp8(x, keep)
        out = x.new_empty(exchange.weights.shape[0], x.shape[1])
        if exchange.bounds is None:
            positions_by_wave = [exchange.grouping.positions]
        else:
            first_wave = self.ops.find_waves(exchange.grouping, exchange.bounds)[0]
            positions_by_wave = [torch.where(first_wave == wave, first_wave, -1) for wave in range(self.waves)]
        exchange.arrivals = [
            arrival.then(functools.partial(self.ops.dequantize_rows, positions=positions, out=out))
            for arrival, positions in zip(exchange.arrivals, positions_by_wave, strict=True)
        ]
        return exchange

    def combine_reduced(self, rows: Tensor) -> Pending[Tensor]:
        """Start to send back one row for each that arrived, in the plan's order."""
        return self.transport.combine_reduced(self.ops, self.plan, rows)

    def keep(self, exchange: Exchange, arrived: Tensor | Fp8Rows) -> Tensor:
        """The rows that `arrived`, as the backward saves them."""
        rows = arrived.packed if isinstance(arrived, Fp8Rows) else arrived
        grouping = exchange.grouping
        self.kept_positions = grouping.positions
        if self.compacts:
            last_assignment = grouping.positions.amax(1, keepdim=True)
            return self.ops.spread_rows(rows, last_assignment, len(grouping.assignments))
        return exchange.lasting(rows)

    def expand(self, exchange: Exchange, kept: Tensor) -> Tensor:
        """The inverse of a `keep` that `compacts`."""
        last_assignment = exchange.grouping.positions.amax(1, keepdim=True)
        return self.ops.sum_rows(kept, last_assignment, skip_idle=True)

    def courier(self, form: Form) -> Courier | None:
        """For the next pass over a chunk with `loans`. This comes before the dispatch, since the buffers may grow."""
        assert self.loans is not None
        return choose_courier(self.transport, self.plan, self.loans, form.loan_terms if self.overlaps else None)

    def lend(self, courier: Courier | None, form: Form, experts: ExpertWeights) -> ExpertCompute:
        """Start to copy the lent `experts`, after the dispatch. Returns the part that also runs the borrowed ones."""
        part = cast(FusedCompute, form.compute)
        borrower = cast(Borrower, self.transport.borrower)
        terms = cast(Terms, form.loan_terms)
        if courier is not None and courier.borrowed_count and is_cheap_to_join(borrower, terms, experts.w2.device):
            return Joined(part, courier, experts)
        return WithLoans(part, courier, experts, form.dtype)

    def sum_replicas(self, gradients: Iterable[Tensor | None]) -> None:
        for gradient in gradients:
            if gradient is not None:
                self.transport.counter.on_host.bytes += self.transport.layout.sum_replicas(gradient)


def plan_chunks(call: Call, layer: int) -> list[Chunk]:
    """Agree with the other ranks on the call, and learn what will arrive.

    All chunks are planned before the first is sent, since a host sync in between would leave the device idle.
    """
    form, transport, _, ids, weights, _ = call
    if not transport.moves_rows:
        return [Chunk(form.ops, transport, transport.plan(form.ops, ids, weights, form.signature))]
    handshake = transport.handshake
    step = handshake.order.next_call(handshake.serial_number, layer, ids.device)
    signature = form.signature._replace(step=step)
    try:
        return _plan_across_ranks(call, signature, counts_are_wanted=False)
    except CountsWanted:
        return _plan_across_ranks(call, signature, counts_are_wanted=True)


def _plan_across_ranks(call: Call, signature: Signature, counts_are_wanted: bool) -> list[Chunk]:
    form, transport, _, ids, weights, _ = call
    ops = form.ops
    handshake = transport.handshake
    terms = form.loan_terms
    wants_loans = terms is not None and ids.shape[0] // transport.chunks >= terms.least_tokens
    chunks = []
    try:
        weights = weights.detach().to(accumulator_dtype(form.dtype))
        if form.splits_assignments:
            ids = ids.reshape(-1, 1)
            weights = weights.reshape(-1, 1)
        parts = zip(in_chunks(ids, transport.chunks), in_chunks(weights, transport.chunks), strict=True)
        for slots, chunk_weights in parts:
            # Each chunk is balanced by itself, because the ranks' room and time go by the chunk.
            if transport.layout.is_movable:
                slots = transport.slots.choose(ops, slots, functools.partial(handshake.gather_counts, signature))
            if wants_loans or counts_are_wanted or handshake.loan_counts is not None:
                carrier, plan, loans = plan_with_loans(
                    call, slots, chunk_weights, signature, wants_loans, counts_are_wanted
                )
            else:
                carrier = transport
                plan = call.plan(transport, slots, chunk_weights, signature)
                loans = None
            chunks.append(Chunk(ops, carrier, plan, signature.waves, handshake.order.calls, loans))
    except Flagged:
        chunks = []
    except BaseException as error:
        handshake.abandon(error)
        raise
    if not chunks:
        header.explain(transport.group, first_bad_id(call.ids, transport.num_experts), ids.device)
    return chunks


def in_chunks(tensor: Tensor, count: int) -> Sequence[Tensor]:
    """`count` runs of rows, whose lengths differ by one at most."""
    if count == 1:
        return [tensor]
    length = tensor.shape[0]
    return tensor.split([length * (part + 1) // count - length * part // count for part in range(count)])


# Autograd and custom operators save only flat lists of tensors. These two functions are each other's inverse.


def flatten(plans: Sequence[Plan], saved: Sequence[Saved]) -> list[Tensor | None]:
    """All that the backward needs of each chunk."""
    tensors: list[Tensor | None] = []
    for plan, kept in zip(plans, saved, strict=True):
        assignments, positions, offsets, _ = plan.grouping
        tensors += (*kept, plan.weights, assignments, positions, offsets, *plan.extras)
    return tensors


def unflatten(tensors: Sequence[Tensor], transport: Transport, headroom: float) -> tuple[list[Plan], list[Saved]]:
    plans = []
    saved = []
    per_chunk = len(tensors) // transport.chunks
    for start in range(0, len(tensors), per_chunk):
        plan_start = start + len(Saved._fields)
        saved.append(Saved._make(tensors[start:plan_start]))
        weights, assignments, positions, offsets, *extras = tensors[plan_start : start + per_chunk]
        grouping = Grouping(assignments, positions, offsets, headroom)
        typed_extras = tuple.__new__(transport.extras_type, extras)  # This builds a plain tuple or a named one.
        plans.append(Plan(grouping, weights, typed_extras))
    return plans, saved
