"""Planning a call, and the transfers of each of its chunks."""

from collections.abc import Iterable, Sequence
from itertools import compress

from torch import Tensor

from ep_moe import kernels
from ep_moe.experts.compute import Saved
from ep_moe.experts.weights import ExpertWeights
from ep_moe.kernels import Kernels
from ep_moe.kernels.checks import check_ids
from ep_moe.kernels.types import Fp8Rows, Grouping, Rows, UnreducedRows
from ep_moe.pipeline.checks import Call
from ep_moe.transport.base import Plan, Transport
from ep_moe.transport.handshake import Refusal, Signature
from ep_moe.transport.local import LocalTransport
from ep_moe.transport.pending import Pending


class Dispatcher:
    """A transport, bound to the plan of one chunk."""

    def __init__(self, ops: Kernels, transport: Transport, plan: Plan, call: int = 0) -> None:
        self.ops, self.transport, self.plan = ops, transport, plan
        self.call = call  # its number on the group, or 0 where the ranks' order is not checked

    def dispatch(self, rows: Tensor, keep: bool) -> Pending[Tensor]:
        """With several chunks, the next one travels while this one is read, so each needs memory of its own."""
        return self.transport.dispatch(self.ops, self.plan, rows, keep or self.transport.chunks > 1)

    def dispatch_tokens(self, x: Tensor, keep: bool, as_fp8: bool) -> Pending[Rows]:
        """`dispatch` in the transport's wire format. Rows that travel in fp8 are widened again, unless `as_fp8`."""
        if not self.transport.fp8:
            return self.dispatch(x, keep)
        ops, positions, (packed, width, dtype) = self.ops, self.plan.grouping.positions, self.ops.quantize_rows(x)
        arrived = self.dispatch(packed, keep=False).then(lambda packed: Fp8Rows(packed, width, dtype))
        return arrived if as_fp8 else arrived.then(lambda rows: ops.dequantize_rows(rows, positions))

    def combine(self, results: UnreducedRows | Tensor) -> Pending[Tensor]:
        if isinstance(results, UnreducedRows):
            return self.transport.combine(self.ops, self.plan, results)
        return self.transport.combine_reduced(self.ops, self.plan, results)

    def note_backward(self) -> None:
        if self.call:
            self.transport.call_order.note_backward(self.call)

    def sum_replicas(self, gradients: Iterable[Tensor | None]) -> None:
        for gradient in gradients if self.transport.slots.has_replicas else ():
            if gradient is not None:
                self.transport.sum_replicas(gradient)


def admit(call: Call, transport: Transport) -> Kernels:
    """Raise on every rank unless the call suits the transport and the backend. Returns the backend's kernels."""
    x, ids = call.x, call.ids
    if type(transport) is LocalTransport:
        ops = kernels.select(call.backend, x.device, x.dtype)
        if not ids.is_cuda or ops.NAME == "torch":  # otherwise the first kernel asserts this, with no host sync
            check_ids(ids, transport.num_experts)
        return ops
    with transport.shared_errors(x.device):
        transport.check(ids, call.experts.w2.shape[0])
        return kernels.select(call.backend, x.device, x.dtype)


def plan(ops: Kernels, call: Call, transport: Transport) -> list[Dispatcher]:
    """Agree with the other ranks on the call, and learn what will arrive."""
    x, ids, weights, experts, _, _, needs, layer = call
    if type(transport) is LocalTransport:
        return [Dispatcher(ops, transport, transport.plan(ops, ids, weights, None))]
    order, trained = transport.call_order, 0
    if transport.slots.has_replicas:
        trained = sum(w.shape[1:].numel() for w in compress(experts.tensors(), needs[2:]) if w is not None)
    signature = Signature(
        transport.num_experts, x.shape[1], ids.shape[1], x.dtype, needs.x, needs.weights, any(needs),
        transport.max_tokens or 0, transport.chunks, transport.fp8, transport.slots.digest, trained % 2**31,
        order.next_call(transport.serial_number + 97 * layer, x.device),
    )  # fmt: skip
    try:
        plans = transport.plan_chunks(ops, ids, weights, signature)
    except BaseException as error:
        abandon(transport, error)
        raise
    return [Dispatcher(ops, transport, plan, order.calls) for plan in plans]


def abandon(transport: Transport, error: BaseException) -> None:
    if not (type(transport) is LocalTransport or isinstance(error, Refusal)):
        transport.call_order.abandon_call(error, transport.collectives_started)


def flatten(plans: Iterable[Plan], saved: Iterable[Saved]) -> list[Tensor]:
    """All that the backward needs of each chunk, as the list that autograd and custom operators take."""
    chunks = [
        (*kept, plan.weights, *plan.grouping.tensors, *plan.extras) for plan, kept in zip(plans, saved, strict=True)
    ]
    return [tensor for chunk in chunks for tensor in chunk if tensor is not None]


def unflatten(
    tensors: Sequence[Tensor], experts: ExpertWeights, ops: Kernels, transport: Transport, headroom: int, call: int = 0
) -> tuple[list[Dispatcher], list[Saved]]:
    chunks, saved, size, kept = [], [], len(tensors) // transport.chunks, 2 if experts.lora13 is None else 3
    for first in range(0, len(tensors), size):
        weights, assignments, positions, offsets, *extras = tensors[first + kept : first + size]
        plan = Plan(Grouping(assignments, positions, offsets, headroom), weights, tuple(extras))
        chunks.append(Dispatcher(ops, transport, plan, call))
        saved.append(Saved(*tensors[first : first + kept]))
    return chunks, saved
