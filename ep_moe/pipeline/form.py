"""What is decided once for all calls of one form: those with the same dtypes, widths and needed gradients."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe import kernels
from ep_moe.experts.adapters import LoraWeight
from ep_moe.experts.choice import choose_compute
from ep_moe.experts.compute import ExpertCompute, FusedCompute
from ep_moe.experts.fused import FusedSwiGLU
from ep_moe.experts.weights import ExpertWeights, Needs
from ep_moe.formats import PackedWeight
from ep_moe.kernels import Kernels
from ep_moe.options import ExpertOptions
from ep_moe.pipeline.borrowing.compute import size_of
from ep_moe.transport.base import Plan, Transport
from ep_moe.transport.borrowing.rule import Terms
from ep_moe.transport.header import Signature
from ep_moe.transport.wave_count import Sizes


class Form(NamedTuple):
    """It holds no tensor and no transport, so keeping it keeps neither alive.

    Attributes:
        ops: The backend's kernels.
        compute: The part that runs the experts.
        dtype: The dtype that it computes in.
        needs: The gradients that the backward must give.
        has_backward: Whether there is any.
        weight_tensors: How many of the experts' `tensors` there are, up to the last that is not None.
        blocks: The experts' `blocks`, with which those tensors make weights again.
        keeps_rows: Whether the backward reads the rows that arrived.
        takes_fp8: Whether the part wants those rows in fp8.
        waits_per_tile: Whether the forward's first GEMM may start while they still arrive.
        sends_ahead: Whether the tokens travel as they are, so that the transport may send them while it plans.
        is_invariant: Whether a token's bits must not depend on the batch.
        splits_assignments: Whether each assignment travels as a token of its own, as `assignments.py` explains.
        may_skip_sort: Whether a call with few tokens may run the experts without sorting them.
        checks_ids: Whether the host must look for an id that names no expert, because no kernel does.
        loan_terms: When the ranks borrow experts, or None if they never do.
        signature: What the ranks must agree on. Each call adds its `step`.
        tokens: The count of tokens of the latest call. Only the signature's `waves` depends on it.
        is_settled: Whether the link had been measured when those were counted.
    """

    ops: Kernels
    compute: ExpertCompute
    dtype: torch.dtype
    needs: Needs
    has_backward: bool
    weight_tensors: int
    blocks: tuple[int, ...]
    keeps_rows: bool
    takes_fp8: bool
    waits_per_tile: bool
    sends_ahead: bool
    is_invariant: bool
    splits_assignments: bool
    may_skip_sort: bool
    checks_ids: bool
    loan_terms: Terms | None
    signature: Signature
    tokens: int
    is_settled: bool


class Call(NamedTuple):
    """The checked arguments of one call. The tokens and the matrices are in the form's dtype."""

    form: Form
    transport: Transport
    x: Tensor
    ids: Tensor
    weights: Tensor
    experts: ExpertWeights

    def plan(self, transport: Transport, slots: Tensor, weights: Tensor, signature: Signature) -> Plan:
        """Plan one chunk, with this call's transport or with its twin that has scratch slots."""
        rows = (self.x,) if self.form.sends_ahead else ()
        return transport.plan(self.form.ops, slots, weights, signature, *rows)


def form_key(x: object, ids: object, weights: object, *expert_weights: object) -> Hashable:
    """Arguments with equal keys pass the same checks and have the same form, whatever their count of tokens.

    It is None if the first three are not even matrices with one row for each token.
    """
    if not (isinstance(x, Tensor) and isinstance(ids, Tensor) and isinstance(weights, Tensor)):
        return None
    x_shape = x.shape
    ids_shape = ids.shape
    if len(x_shape) != 2 or len(ids_shape) != 2 or x_shape[0] != ids_shape[0] or weights.shape != ids_shape:
        return None
    device = x.device
    key: list[Hashable] = [
        torch.is_grad_enabled(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        (x_shape[1], x.dtype, device, x.requires_grad),
        (ids_shape[1], ids.dtype, ids.device),
        (weights.dtype, weights.device, weights.requires_grad),
    ]
    for weight in expert_weights:
        key.append(None if weight is None else _weight_key(weight))
    return tuple(key)


def _weight_key(weight: object) -> Hashable:
    if isinstance(weight, Tensor):
        return weight.shape, weight.dtype, weight.device, weight.requires_grad
    if isinstance(weight, PackedWeight):
        return weight.format, len(weight.tensors), weight.shape, weight.device
    if isinstance(weight, LoraWeight):
        return LoraWeight, _weight_key(weight.base), _weight_key(weight.a), _weight_key(weight.b)
    if isinstance(weight, (tuple, list)):
        return tuple(map(_weight_key, weight))
    return type(weight).__name__  # The checks refuse it.


def decide(
    options: ExpertOptions, transport: Transport, x: Tensor, ids: Tensor, experts: ExpertWeights, needs: Needs
) -> Form:
    """The form of a call whose tensors have been checked and cast. Raises if the transport cannot take them."""
    local_count = experts.w2.shape[0]
    has_group = transport.layout.group is not None
    if has_group and local_count != transport.slots.local_count:
        raise ValueError(
            f"this rank holds {transport.slots.local_count} of the {transport.num_experts} experts, "
            f"but its weights have {local_count}"
        )
    transport.check(ids, options.invariant)
    compute = choose_compute(options, experts)
    ops = kernels.select(options.backend, x.device, x.dtype)
    has_backward = any(needs)
    takes_fp8 = compute.takes_fp8(experts)
    if transport.moves_rows:
        checks_ids = not transport.handshake.finds_bad_ids(x.device)
    else:
        checks_ids = not x.is_cuda or ops.NAME == "torch"  # Triton's first kernel asserts it, with no host sync.
    # A group's traffic is counted from the sorted assignments.
    is_plain_inference = not (has_group or has_backward or options.invariant)
    borrower = transport.borrower
    loan_terms = None
    lent_weights = 0
    # A forward that autograd records keeps a copy of the weights if it borrows, so it does that only on request.
    if borrower is not None and borrower.serves(x.device) and (options.is_fused or not borrower.is_automatic):
        loan_terms = borrower.terms(size_of(experts, needs), ids.shape[1], x.device)
        lent_weights = 0 if borrower.is_automatic else loan_terms.digest
    signature = Signature(
        num_experts=transport.num_experts,
        hidden_size=x.shape[1],
        top_k=ids.shape[1],
        dtype=x.dtype,
        x_requires_grad=needs.x,
        weights_require_grad=needs.weights,
        output_requires_grad=has_backward,
        max_tokens=transport.max_tokens or 0,
        chunks=transport.chunks,
        fp8=transport.fp8 or takes_fp8,
        placement=transport.slots.digest,
        replica_gradient_size=_trained_values(experts, needs) % 2**31 if transport.layout.has_replicas else 0,
        max_imbalance_percent=round(100 * (transport.max_imbalance or 0)),
        invariant=options.invariant,
        fp8_precision=options.precision == "fp8",
        may_borrow=transport.borrow is not False,
        lent_weights=lent_weights,
    )
    is_streamed_whole = transport.streams and not transport.has_own_transfers and transport.chunks == 1
    form = Form(
        ops=ops,
        compute=compute,
        dtype=x.dtype,
        needs=needs,
        has_backward=has_backward,
        weight_tensors=max(count for count, tensor in enumerate(experts.tensors(), 1) if tensor is not None),
        blocks=experts.blocks,
        keeps_rows=needs.rows,
        takes_fp8=takes_fp8,
        waits_per_tile=compute.waits_per_tile and (takes_fp8 or not transport.fp8),  # Dequantizing reads all rows.
        sends_ahead=is_streamed_whole and options.is_fused and not (signature.fp8 or options.invariant),
        is_invariant=options.invariant,
        splits_assignments=options.invariant and transport.moves_rows,
        may_skip_sort=is_plain_inference and isinstance(compute, FusedSwiGLU),
        checks_ids=checks_ids,
        loan_terms=loan_terms,
        signature=signature,
        tokens=ids.shape[0],
        is_settled=True,
    )
    return _with_waves(form, transport, ids, experts)


def for_other_tokens(form: Form, transport: Transport, ids: Tensor, experts: ExpertWeights) -> Form:
    """The same form for another count of tokens. Raises if the transport has no room for them."""
    transport.check(ids, form.is_invariant)
    return _with_waves(form._replace(tokens=ids.shape[0]), transport, ids, experts)


def _with_waves(form: Form, transport: Transport, ids: Tensor, experts: ExpertWeights) -> Form:
    """Add the count of waves that this rank proposes. A forward that autograd records is one wave."""
    if transport.most_waves == 1 or not isinstance(form.compute, FusedCompute):
        return form
    signature = form.signature
    tokens, top_k = ids.shape
    _, hidden, intermediate = experts.w2.shape
    itemsize = signature.dtype.itemsize
    sizes = Sizes(tokens // transport.chunks, top_k, hidden, intermediate, itemsize, signature.fp8, form.waits_per_tile)
    signature = signature._replace(waves=transport.count_waves(sizes, ids.device))
    return form._replace(signature=signature, is_settled=transport.handshake.is_settled())


def _trained_values(experts: ExpertWeights, needs: Needs) -> int:
    """How many values one expert's gradients have."""
    return sum(weight.shape[1:].numel() for weight in experts.trained_tensors(needs))
