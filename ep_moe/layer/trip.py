"""The transfers of one call, chunk by chunk."""

from collections.abc import Iterator, Sequence
from itertools import compress
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_moe import kernels
from ep_moe.experts.operators import Call
from ep_moe.kernels.types import Terms, accumulator_dtype
from ep_moe.transport.base import Plan, Transport, in_chunks
from ep_moe.transport.handshake import Signature
from ep_moe.transport.pending import Pending


class Trip(NamedTuple):
    ops: ModuleType
    transport: Transport
    plans: Sequence[Plan]  # one for each chunk

    @classmethod
    def plan(cls, call: Call, transport: Transport) -> "Trip":
        """Agree with the other ranks on the call, and learn what will arrive."""
        with transport.shared_errors(call.x.device):
            transport.check(call.ids, len(call.experts.w2))
            ops = kernels.select(call.backend, call.x.device, call.x.dtype)
        weights = call.weights.detach().to(accumulator_dtype(call.x.dtype))
        return cls(ops, transport, transport.plan_chunks(ops, call.ids, weights, _signature(call, transport)))

    def tokens(self, x: Tensor, keep: bool, unpack: bool = True) -> Iterator[tuple[Plan, Any]]:
        """`arrivals` in the transport's wire format. Unless `unpack`, rows in fp8 stay so."""
        if not self.transport.fp8:
            yield from self.arrivals(x, keep)
            return
        rounded = self.ops.quantize_rows(x)
        for plan, packed in self.arrivals(rounded.packed, keep=False):
            rows = rounded._replace(packed=packed)
            yield plan, self.ops.dequantize_rows(rows, plan.grouping.positions) if unpack else rows

    def arrivals(self, rows: Tensor, keep: bool) -> Iterator[tuple[Plan, Tensor]]:
        """Each chunk's plan and what arrives of its `rows`. The next chunk travels while the caller works."""
        ops, transport, plans = self
        keep, chunks = keep or len(plans) > 1, in_chunks(rows, len(plans))
        transfers = (transport.dispatch(ops, plan, chunk, keep) for plan, chunk in zip(plans, chunks, strict=True))
        upcoming: Any = next(transfers)
        for plan in plans:
            current, upcoming = upcoming, next(transfers, None)
            yield plan, current.wait()

    def combine(self, plan: Plan, terms: Terms) -> Pending[Tensor]:
        return self.transport.combine(self.ops, plan, terms)

    def send_back(self, plan: Plan, rows: Tensor) -> Pending[Tensor]:
        """Combine `rows [R, width]` as they are."""
        positions = plan.grouping.positions
        own = torch.arange(len(rows), dtype=positions.dtype, device=rows.device)[:, None]
        if self.transport.has_idle_rows:
            own = own.masked_fill(positions.amax(1, keepdim=True) < 0, -1)
        return self.combine(plan, Terms(rows, own))


def joined(chunks: Sequence[Pending[Tensor]]) -> Tensor:
    return chunks[0].wait() if len(chunks) == 1 else torch.cat([chunk.wait() for chunk in chunks])


def _signature(call: Call, transport: Transport) -> Signature:
    trained = 0
    if transport.slots.has_replicas:
        inputs, _ = call.experts.split(None, None)
        trained = sum(tensor.shape[1:].numel() for tensor in compress(inputs.of_experts, call.needs.of_experts))
    return Signature(
        num_experts=transport.num_experts,
        hidden_size=call.x.shape[1],
        top_k=call.ids.shape[1],
        dtype=call.x.dtype,
        x_requires_grad=call.needs.x,
        weights_require_grad=call.needs.weights,
        output_requires_grad=any(call.needs),
        max_tokens=transport.max_tokens or 0,
        chunks=transport.chunks,
        fp8=transport.fp8,
        placement=transport.slots.digest,
        replica_gradient_size=trained % 2**31,
    )
