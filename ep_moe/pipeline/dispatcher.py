"""Planning a call, and the transfers of each of its chunks."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import compress

import torch
from torch import Tensor

from ep_moe import kernels
from ep_moe.config import require_unrounded_wire
from ep_moe.distributed.pending import Pending
from ep_moe.experts.compute import FusedCompute, Saved
from ep_moe.experts.weights import ExpertWeights
from ep_moe.kernels import Kernels
from ep_moe.kernels.checks import check_ids
from ep_moe.kernels.types import Fp8Rows, Grouping, TilePlan, UnreducedRows, Weight
from ep_moe.pipeline.checks import Call
from ep_moe.transport.base import Plan, Transport
from ep_moe.transport.handshake import Refusal, Signature
from ep_moe.transport.local import LocalTransport
from ep_moe.transport.wave_count import Sizes
from ep_moe.transport.waves import OneWave, Waves


class Dispatcher:
    """A transport, bound to the plan of one chunk."""

    kept_positions: Tensor  # the grouping's positions for the rows of the last `keep`, whose order waves may change

    def __init__(self, ops: Kernels, transport: Transport, plan: Plan, call: int = 0, waves: int = 1) -> None:
        self.ops, self.transport, self.plan = ops, transport, plan
        self.call = call  # its number on the group, or 0 where the ranks' order is not checked
        self.waves = transport.agreed_waves(plan, waves)

    def dispatch(self, rows: Tensor, keep: bool) -> Waves:
        if self.waves > 1:
            return self.transport.start_waves(self.ops, self.plan, rows, self.waves)
        arrival = self.transport.dispatch(self.ops, self.plan, rows, keep)
        return OneWave(self.plan.grouping, self.plan.weights, arrival, self.combine)

    def dispatch_tokens(self, x: Tensor, keep: bool, as_fp8: bool, may_wait_late: bool = False) -> Waves:
        """`dispatch` in the wire format. Rows that travel in fp8 are widened again as they arrive, unless `as_fp8`.

        That copies them, so the transport need not keep them, unless another dispatch may come before the wait.
        """
        if not (self.transport.fp8 or as_fp8):
            return self.dispatch(x, keep)
        ops, (packed, width, dtype, _) = self.ops, self.ops.quantize_rows(x)
        waves = self.dispatch(packed, keep and (as_fp8 or may_wait_late))
        waves.arrivals = [arrival.then(lambda rows: Fp8Rows(rows, width, dtype)) for arrival in waves.arrivals]
        if not as_fp8:
            out, new_rows = x.new_empty(waves.weights.shape[0], width), [waves.grouping.positions]
            if waves.bounds is not None:
                first = ops.find_waves(waves.grouping, waves.bounds)[0]
                new_rows = [torch.where(first == wave, first, -1) for wave in range(self.waves)]
            waves.arrivals = [
                arrival.then(partial(ops.dequantize_rows, positions=positions, out=out))
                for arrival, positions in zip(waves.arrivals, new_rows, strict=True)
            ]
        return waves

    def dispatch_gradient(self, grad: Tensor, as_fp8: bool) -> Waves:
        return self.dispatch_tokens(grad, False, as_fp8) if as_fp8 else self.dispatch(grad.contiguous(), keep=False)

    def plan_tiles(
        self, waves: Waves, dtype: torch.dtype, first: int, end: int, spare: bool = True,
        invariant_for: Weight | None = None,
    ) -> TilePlan:  # fmt: skip
        """For the waves from `first` up to `end`. Unless `spare`, no rows will travel while their GEMMs run."""
        bounds = None if waves.bounds is None else waves.bounds[first : end + 1]
        return self.ops.plan_tiles(waves.grouping, dtype, bounds, waves.spare_sms if spare else 0, invariant_for)

    @property
    def compacts(self) -> bool:
        """Whether rows are kept at their last assignment's position, since there are fewer of those than of rows."""
        if self.transport.max_imbalance is None:
            return False
        return self.plan.grouping.assignments.shape[0] < self.plan.weights.shape[0]

    def keep(self, waves: Waves) -> Tensor:
        """The rows that arrived, for the backward."""
        rows, (assignments, positions, _, _) = waves.arrivals[-1].wait(), waves.grouping
        rows, self.kept_positions = rows.packed if isinstance(rows, Fp8Rows) else rows, positions
        if self.compacts:
            return self.ops.spread_rows(rows, positions.amax(1, keepdim=True), assignments.shape[0])
        return waves.lasting(rows)

    def restore(self, waves: Waves, kept: Tensor) -> Tensor:
        if not (self.compacts and kept.shape[0]):
            return kept
        return self.ops.sum_rows(kept, waves.grouping.positions.amax(1, keepdim=True), skip_idle=True)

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
        if call.invariant:
            require_unrounded_wire(call.invariant, transport.fp8)
            transport.check_assignments(ids)
        return kernels.select(call.backend, x.device, x.dtype)


def count_waves(call: Call, transport: Transport) -> int:
    """This rank's proposal. A forward that autograd records is one wave."""
    if transport.most_waves == 1 or not isinstance(call.compute, FusedCompute):
        return 1
    (tokens, top_k), (_, hidden, intermediate) = call.ids.shape, call.experts.w2.shape
    fp8 = transport.fp8 or call.compute.takes_fp8(call.experts)
    sizes = Sizes(tokens // transport.chunks, top_k, hidden, intermediate, call.x.itemsize, fp8)
    return transport.count_waves(sizes, call.x.device)


def plan(ops: Kernels, call: Call, transport: Transport, in_waves: bool = True) -> list[Dispatcher]:
    """Agree with the other ranks on the call, and learn what will arrive."""
    x, ids, weights, experts, compute, _, needs, layer, invariant = call
    if type(transport) is LocalTransport:
        return [Dispatcher(ops, transport, transport.plan(ops, ids, weights, None))]
    order, trained, waves = transport.call_order, 0, count_waves(call, transport) if in_waves else 1
    if transport.slots.has_replicas:
        trained = sum(w.shape[1:].numel() for w in compress(experts.tensors(), needs[2:]) if w is not None)
    top_k = ids.shape[1]
    if invariant:  # as `assignments` explains
        ids, weights = ids.reshape(-1, 1), weights.reshape(-1, 1)
    signature = Signature(
        transport.num_experts, x.shape[1], top_k, x.dtype, needs.x, needs.weights, any(needs),
        transport.max_tokens or 0, transport.chunks, transport.fp8 or compute.takes_fp8(experts),
        transport.slots.digest, trained % 2**31, round(100 * (transport.max_imbalance or 0)), invariant,
        compute.precision == "fp8", waves, order.next_call(transport.serial_number + 97 * layer, x.device),
    )  # fmt: skip
    try:
        plans = transport.plan_chunks(ops, ids, weights, signature)
    except BaseException as error:
        abandon(transport, error)
        raise
    return [Dispatcher(ops, transport, plan, order.calls, waves) for plan in plans]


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
    tensors: Sequence[Tensor], experts: ExpertWeights, ops: Kernels, transport: Transport, headroom: float, call: int,
    waves: int,
) -> tuple[list[Dispatcher], list[Saved]]:  # fmt: skip
    chunks, saved, size = [], [], len(tensors) // transport.chunks
    for first in range(0, len(tensors), size):
        rest = iter(tensors[first : first + size])
        rows, pre = next(rest), next(rest)
        saved.append(
            Saved(rows, pre, *[next(rest) if adapter else None for adapter in (experts.lora13, experts.lora2)])
        )
        weights, assignments, positions, offsets, *extras = rest
        plan = Plan(Grouping(assignments, positions, offsets, headroom), weights, tuple(extras))
        chunks.append(Dispatcher(ops, transport, plan, call, waves))
    return chunks, saved
