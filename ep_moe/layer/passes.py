"""The fused experts across ranks. Each pass is a round trip for each chunk: dispatch, products, combine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ep_moe.experts import compute
from ep_moe.experts.compute import Gradients
from ep_moe.experts.weights import Experts
from ep_moe.kernels.types import Grouping, Terms, accumulator_dtype
from ep_moe.transport.base import Plan, Transport
from ep_moe.transport.handshake import Signature
from ep_moe.transport.pending import Pending


@dataclass(frozen=True)
class Trip:
    """The transfers of one call."""

    ops: ModuleType
    transport: Transport
    plans: Sequence[Plan]  # one for each chunk

    @classmethod
    def agree(
        cls, ops: ModuleType, transport: Transport, x: Tensor, ids: Tensor, weights: Tensor, needs: Sequence[bool]
    ) -> "Trip":
        """All chunks are planned first: a plan may sync with the host, which would stall the pipeline."""
        options = transport.max_tokens or 0, transport.chunks, transport.fp8
        signature = Signature(
            transport.num_experts, x.shape[1], ids.shape[1], x.dtype, *needs[:2], any(needs), *options
        )  # type: ignore[call-arg, arg-type]
        chunks = (in_chunks(tensor, transport) for tensor in (ids, weights.detach().to(accumulator_dtype(x.dtype))))
        return cls(ops, transport, [transport.plan(ops, *chunk, signature) for chunk in zip(*chunks, strict=True)])

    def arrivals(self, rows: Tensor, keep: bool, in_fp8: bool = False) -> Iterator[tuple[Plan, Tensor]]:
        """Each chunk's plan and what arrives of its `rows`. The next chunk travels while the caller works."""
        ops, transport, plans = self.ops, self.transport, self.plans
        keep = (keep and not in_fp8) or len(plans) > 1
        chunks = in_chunks(ops.quantize_rows(rows) if in_fp8 else rows, transport)
        transfers = (transport.dispatch(ops, plan, chunk, keep) for plan, chunk in zip(plans, chunks, strict=True))
        upcoming: Any = next(transfers)
        for plan in plans:
            current, upcoming = upcoming, next(transfers, None)
            arrived = current.wait()
            yield (
                plan,
                ops.dequantize_rows(arrived, plan.grouping.positions, rows.shape[1], rows.dtype) if in_fp8 else arrived,
            )

    def send_back(self, plan: Plan, rows: Tensor) -> Pending[Tensor]:
        """Combine `rows [R, width]` as they are."""
        positions = plan.grouping.positions
        own = torch.arange(len(rows), dtype=positions.dtype, device=rows.device)[:, None]
        terms = Terms(rows, own.masked_fill(positions.amax(1, keepdim=True) < 0, -1))
        return self.transport.combine(self.ops, plan, terms)


def in_chunks(tensor: Tensor, transport: Transport) -> list[Tensor]:
    tokens, chunks = tensor.shape[0], transport.chunks
    return (
        [tensor[tokens * i // chunks : tokens * (i + 1) // chunks] for i in range(chunks)] if chunks > 1 else [tensor]
    )


def joined(chunks: Sequence[Pending[Tensor]]) -> Tensor:
    return chunks[0].wait() if len(chunks) == 1 else torch.cat([chunk.wait() for chunk in chunks])


def forward(trip: Trip, x: Tensor, experts: Experts, keep: bool) -> tuple[Pending[Tensor], list[Tensor]]:
    """The output, with its last combine in flight; and if `keep`, what `backward` needs."""
    results: list[Pending[Tensor]] = []
    kept = []
    for plan, rows in trip.arrivals(x, keep, trip.transport.fp8):
        terms, pre = compute.forward(trip.ops, rows, experts, plan.grouping, plan.weights, keep)
        if results:
            results[-1].wait()  # which frees that chunk's memory
        results.append(trip.transport.combine(trip.ops, plan, terms))
        kept += [rows, pre, *plan.tensors] if keep else []
        del terms, rows
    return Pending(lambda: joined(results)), kept


def backward(
    ops: ModuleType, transport: Transport, experts: Experts, kept: Sequence[Tensor], grad: Tensor, needs: Sequence[bool]
) -> Gradients:
    """The gradients that `needs` asks for. That of the routing weights is in the accumulator's dtype."""
    size = len(kept) // transport.chunks
    chunks = [kept[first : first + size] for first in range(0, len(kept), size)]
    plans = [Plan(Grouping(c[2], c[3], c[4], transport.headroom), c[5], tuple(c[6:])) for c in chunks]
    trip, totals = Trip(ops, transport, plans), None
    grad_x: list[Any] = []
    grad_weights = []
    for (plan, arrived), (rows, pre, *_) in zip(trip.arrivals(grad, keep=False), chunks, strict=True):
        of_x, of_weights, of_experts = compute.backward(
            ops, rows, experts, plan.grouping, plan.weights, pre, arrived, needs,
            lambda terms, plan=plan: transport.combine(ops, plan, terms),  # type: ignore[misc]
        )  # fmt: skip
        if grad_x and needs[0]:
            grad_x[-1].wait()
        grad_x.append(of_x)
        if of_weights is not None:
            grad_weights.append(trip.send_back(plan, of_weights))
        totals = (
            of_experts
            if totals is None
            else [t if g is None else t.add_(g) for t, g in zip(totals, of_experts, strict=True)]
        )  # type: ignore[union-attr]
    return [joined(grad_x) if needs[0] else None, joined(grad_weights) if needs[1] else None, *(totals or ())]


def start(trip: Trip, x: Tensor, experts: Experts, weights: Tensor, keep: bool) -> Pending[Tensor]:
    """`forward` under autograd. The graph's node is made at the wait, so that other work can come in between."""
    with torch.no_grad():
        out, kept = forward(trip, x, experts, keep)
    if not keep:
        return out
    return Pending(lambda: _Recorded.apply(trip, experts.form, out, kept, x, weights, *experts.tensors))


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: Trip, form: Any, out: Pending[Tensor], kept: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs[2:], *kept)
        ctx.ops, ctx.transport, ctx.form, ctx.weights_dtype = trip.ops, trip.transport, form, inputs[1].dtype
        return out.wait()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs, saved = ctx.needs_input_grad[4:], ctx.saved_tensors
        experts, kept = Experts.of(saved[: len(needs) - 2], *ctx.form), saved[len(needs) - 2 :]
        return None, None, None, None, *backward(ctx.ops, ctx.transport, experts, kept, grad, needs)
