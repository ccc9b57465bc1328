"""The pipeline as one custom operator each way, which `torch.compile` calls without looking inside.

Eager calls go around them: dispatching an operator costs more host time than several launches do.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_moe.activation import ACTIVATIONS, FusedActivation
from ep_moe.experts.choice import choose_compute
from ep_moe.experts.compute import Saved
from ep_moe.experts.weights import ExpertWeights, Needs, WeightTensors, gradient_buffer
from ep_moe.kernels.checks import check_ids
from ep_moe.kernels.types import Fp8Rows, accumulator_dtype
from ep_moe.options import ExpertOptions
from ep_moe.pipeline import autograd, passes
from ep_moe.pipeline.chunk import Chunk, flatten, in_chunks, plan_chunks, unflatten
from ep_moe.pipeline.form import Call, decide
from ep_moe.transport.base import TRANSPORTS, Plan, Transport, with_scratch_slots
from ep_moe.transport.local import local_transport

# An operator takes only tensors and plain values. These options are plain. The activation goes as its kind and numbers.
_PLAIN_OPTIONS = tuple(name for name in ExpertOptions._fields if name not in ("activation", "post_expert"))
_TENSOR_SCHEMA = ("Tensor x", "Tensor weights", *(f"Tensor? {name}" for name in WeightTensors._fields), "Tensor ids")
_SETTING_SCHEMA = (
    *("bool[] needs", "str? transport", "int[]? blocks", "str activation", "float[] numbers"),
    *(f"{type(ExpertOptions._field_defaults[name]).__name__} {name}" for name in _PLAIN_OPTIONS),
)
_TENSORS = len(_TENSOR_SCHEMA)
_SCHEMA = ", ".join((*_TENSOR_SCHEMA, *_SETTING_SCHEMA))
_STORED_TRANSPOSED = ("w2", "lora_b13", "lora_b2")  # The fused parts compute the transposes of these gradients.


def run(
    options: ExpertOptions,
    transport: Transport | None,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    needs: Needs,
) -> Tensor:
    activation = options.activation
    assert isinstance(activation, FusedActivation)
    key = None if transport is None else transport.key
    plain_options = [getattr(options, name) for name in _PLAIN_OPTIONS]
    settings = list(needs), key, list(experts.blocks) or None, activation.kind, list(activation.numbers), *plain_options
    return _forward(x, weights, *experts.tensors(), ids, *settings)[0]


class _Arguments(NamedTuple):
    """Those of `run`, as an operator finds them again."""

    options: ExpertOptions
    transport: Transport
    x: Tensor
    ids: Tensor
    weights: Tensor
    experts: ExpertWeights
    needs: Needs

    @classmethod
    def parse(cls, flat: Sequence[Any]) -> "_Arguments":
        x, weights, *weight_tensors, ids = flat[:_TENSORS]
        needs, key, blocks, kind, numbers, *plain_options = flat[_TENSORS:]
        experts = ExpertWeights.from_tensors(weight_tensors, blocks or ())
        by_name = dict(zip(_PLAIN_OPTIONS, plain_options, strict=True))
        options = ExpertOptions(ACTIVATIONS[kind].from_numbers(numbers), **by_name)
        transport: Transport
        if key is None:
            transport = local_transport(int(experts.w2.shape[0]))
        else:
            transport = TRANSPORTS.find(key)
            transport.handshake.order.note_compiled_call()
        return cls(options, transport, x, ids, weights, experts, Needs(*needs))


@torch.library.custom_op("ep_moe::expert_parallel", mutates_args=(), schema=f"({_SCHEMA}) -> Tensor[]")
def _forward(*flat: Any) -> list[Tensor]:
    """The output and, if any gradient is needed, the tensors for the backward."""
    options, transport, x, ids, weights, experts, needs = _Arguments.parse(flat)
    try:
        form = decide(options, transport, x, ids, experts, needs)
        if form.checks_ids:
            check_ids(ids, transport.num_experts)
    except Exception as error:
        transport.handshake.share_error(error, x.device)
        raise
    call = Call(form, transport, x, ids, weights, experts)
    if not form.has_backward:
        return [autograd.start(call, layer=0).wait()]
    chunks = plan_chunks(call, layer=0)
    out, saved = passes.forward(chunks, call)
    if not x.is_cuda or torch.are_deterministic_algorithms_enabled():  # On a GPU this costs a pass over them.
        for chunk, kept in zip(chunks, saved, strict=True):
            _zero_unused(chunk, kept)
    return [out.wait(), *_as_outputs([chunk.plan for chunk in chunks], saved, transport)]


@_forward.register_fake
def _(*flat: Any) -> list[Tensor]:
    options, transport, x, ids, _, experts, needs = _Arguments.parse(flat)
    compute = choose_compute(options, experts)
    if not any(needs):
        return [x.new_empty(x.shape)]
    if options.invariant and transport.moves_rows:
        ids = ids.reshape(-1, 1)
    width = x.shape[1]
    plans = []
    saved = []
    for chunk_ids in in_chunks(ids, transport.chunks):
        plan, loans = _empty_plan(transport, chunk_ids, x.new_empty(chunk_ids.shape, dtype=accumulator_dtype(x.dtype)))
        assignments = plan.grouping.assignments.shape[0]
        rows = plan.weights.shape[0] if needs.rows else 0
        if transport.max_imbalance is not None:
            rows = min(rows, assignments)
        if compute.takes_fp8_gradient:
            kept = Fp8Rows.empty(x, rows, int(width), x.dtype).packed
        else:
            kept = x.new_empty(rows, width)
        shrunk = [lora and x.new_empty(assignments, lora.a.shape[1]) for lora in (experts.lora13, experts.lora2)]
        plans.append(plan)
        pre = x.new_empty(assignments, sum(part.shape[1] for part in experts.w13))
        outputs = None if experts.norm is None else x.new_empty(assignments, width)
        saved.append(Saved(kept, pre, *shrunk)._replace(loans=loans, outputs=outputs))
    return [x.new_empty(x.shape), *_as_outputs(plans, saved, transport)]


def _empty_plan(transport: Transport, ids: Tensor, weights: Tensor) -> tuple[Plan, Tensor | None]:
    """With its table of loans. Under "auto", only the call itself shows whether there are scratch slots."""
    borrower = transport.borrower
    if borrower is None or not borrower.serves(ids.device):
        return transport.empty_plan(ids, weights), None
    plan = with_scratch_slots(transport).empty_plan(ids, weights)
    ranks: int | torch.SymInt = transport.slots.world_size
    if borrower.is_automatic:
        length = torch.library.get_ctx().new_dynamic_size
        ranks = length()
        plan = plan._replace(grouping=plan.grouping._replace(offsets=plan.grouping.offsets.new_empty((length(),))))
    device = "cpu" if transport.max_tokens is None else ids.device
    return plan, torch.empty((ranks, borrower.scratch), dtype=torch.int32, device=device)


def _as_outputs(plans: list[Plan], saved: list[Saved], transport: Transport) -> list[Tensor]:
    """An operator may return neither None nor its own inputs, so empty tensors stand in for those.

    On one device, the plan's weights and the rows that arrive are inputs, unless the rows have been quantized.
    """
    empty = saved[0].pre.new_empty
    saved = [kept._replace(table=None) for kept in saved]  # The backward's GEMMs would write to it.
    borrower = transport.borrower
    if borrower is not None and borrower.serves(saved[0].pre.device) and saved[0].loans is None:
        no_loans = functools.partial(torch.empty, 0, borrower.scratch, dtype=torch.int32, device="cpu")
        saved = [kept._replace(loans=no_loans()) for kept in saved]
    if not transport.moves_rows:
        plans = [plan._replace(weights=empty(0)) for plan in plans]
        saved = [kept._replace(rows=empty(0)) if kept.rows.is_floating_point() else kept for kept in saved]
    return [empty(0) if tensor is None else tensor for tensor in flatten(plans, saved)]


def _zero_unused(chunk: Chunk, saved: Saved) -> None:
    """Zero what no kernel writes or reads, so that the operator's outputs repeat exactly."""
    grouping = chunk.plan.grouping
    is_unused = torch.arange(len(saved.pre), device=saved.pre.device) >= grouping.offsets[-1]
    grouping.assignments.masked_fill_(is_unused, 0)
    for tensor in (saved.pre, saved.shrunk, saved.shrunk_act, saved.outputs):
        if tensor is not None:
            tensor.masked_fill_(is_unused[:, None], 0)
    if not chunk.transport.moves_rows:
        return
    chunk.plan.weights.masked_fill_(grouping.positions < 0, 0)
    if len(saved.rows):
        last_assignment = chunk.kept_positions.amax(1)
        if chunk.compacts:
            is_kept = torch.isin(torch.arange(len(saved.rows), device=saved.rows.device), last_assignment)
        else:
            is_kept = last_assignment >= 0
        saved.rows.masked_fill_(~is_kept[:, None], 0)


_BACKWARD_SCHEMA = f"(Tensor grad, Tensor[] saved, {_SCHEMA}) -> Tensor[]"


@torch.library.custom_op("ep_moe::expert_parallel_backward", mutates_args=(), schema=_BACKWARD_SCHEMA)
def _backward(grad: Tensor, tensors: list[Tensor], *flat: Any) -> list[Tensor]:
    """The gradients that are needed."""
    options, transport, x, ids, weights, experts, needs = _Arguments.parse(flat)
    form = decide(options, transport, x, ids, experts, needs)
    plans, saved = unflatten(tensors, transport, transport.headroom)
    saved = [kept._replace(table=None) for kept in saved]
    if not transport.moves_rows:
        plans = [plan._replace(weights=weights) for plan in plans]
        saved = [kept._replace(rows=x) if kept.rows.is_floating_point() else kept for kept in saved]
    has_loans = saved[0].loans is not None and saved[0].loans.numel() > 0
    if has_loans:
        transport = with_scratch_slots(transport)
    chunks = []
    for plan, kept in zip(plans, saved, strict=True):
        # The link may have been measured since the forward, so a count that the plan has overrides today's proposal.
        waves = 1 if transport.most_waves == 1 else transport.handshake.agreed_waves(plan.extras, form.signature.waves)
        chunks.append(Chunk(form.ops, transport, plan, waves, loans=kept.loans if has_loans else None))
    grads = passes.backward(chunks, form, experts, saved, grad)
    return [found.to(tensor.dtype) for found, tensor in zip(grads, flat, strict=False) if found is not None]


@_backward.register_fake
def _(grad: Tensor, tensors: list[Tensor], *flat: Any) -> list[Tensor]:
    """They have the strides that the fused parts give them."""
    needs = flat[_TENSORS]
    inputs = grad, *flat[1:]  # `x` may have no rows, and its gradient has the shape of `grad`.
    grads = []
    for name, tensor, is_needed in zip(Needs._fields, inputs, needs, strict=False):
        if not is_needed:
            continue
        if name in _STORED_TRANSPOSED:
            grads.append(gradient_buffer(tensor.mT).mT)
        elif tensor.dim() == 3:
            grads.append(gradient_buffer(tensor))
        else:
            grads.append(tensor.new_empty(tensor.shape))
    return grads


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    x, *other_inputs = inputs[:_TENSORS]
    _, *for_backward = output
    needs, key, *_ = ctx.settings = inputs[_TENSORS:]
    moves_rows = key is not None and TRANSPORTS.find(key).moves_rows
    reads_x = Needs(*needs).rows and not moves_rows  # Rows that have moved are among the outputs.
    ctx.save_for_backward(x if reads_x else None, *other_inputs, *for_backward)
    ctx.mark_non_differentiable(*for_backward)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    grad = grads[0]
    tensors = ctx.saved_tensors
    x, *other_inputs = tensors[:_TENSORS]
    if x is None:
        x = grad.new_empty(0, grad.shape[1])
    flat = x, *other_inputs, *ctx.settings
    found = iter(_backward(grad, tensors[_TENSORS:], *flat))
    needs = ctx.settings[0]
    return *(next(found) if is_needed else None for is_needed in needs), *[None] * (len(flat) - len(needs))


_forward.register_autograd(_differentiate, setup_context=_save)
