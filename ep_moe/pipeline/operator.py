"""The pipeline as one custom operator each way, which `torch.compile` calls without looking inside.

Eager calls go around them: dispatching an operator costs more host time than several launches do.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ep_moe import kernels
from ep_moe.activation import SwiGLU
from ep_moe.experts.compute import Saved
from ep_moe.experts.fused import FusedSwiGLU
from ep_moe.experts.weights import ExpertWeights, Needs, gradient_buffer
from ep_moe.kernels.types import Fp8Rows, accumulator_dtype
from ep_moe.pipeline import assignments, autograd, passes
from ep_moe.pipeline.checks import Call, fused_compute
from ep_moe.pipeline.dispatcher import Dispatcher, admit, count_waves, flatten, plan, unflatten
from ep_moe.transport import registry
from ep_moe.transport.base import Plan, Transport, in_chunks
from ep_moe.transport.local import LocalTransport, local_transport

_TENSORS = (
    *("Tensor x", "Tensor weights", "Tensor w13", "Tensor? up", "Tensor w2", "Tensor? b13", "Tensor? b2"),
    *("Tensor? lora_a13", "Tensor? lora_b13", "Tensor? lora_a2", "Tensor? lora_b2"),  # so far, as Needs
    *("Tensor? w13_scale", "Tensor? up_scale", "Tensor? w2_scale", "Tensor ids"),
)
_OPTIONS = "bool[] needs, float alpha, float? limit, float up_offset, bool interleaved, str backend, bool invariant"
_ARGUMENTS = ", ".join((*_TENSORS, _OPTIONS, "str precision", "str? transport"))


def run(call: Call, compute: FusedSwiGLU, transport: Transport | None) -> Tensor:
    swiglu, key = compute.activation, None if transport is None else transport.key
    options = list(call.needs), swiglu.alpha, swiglu.limit, swiglu.up_offset, compute.interleaved, call.backend
    tensors = call.x, call.weights, *call.experts.tensors(), call.ids
    return _forward(*tensors, *options, call.invariant, compute.precision, key)[0]


def _parse(arguments: Sequence[Any]) -> tuple[Call, FusedSwiGLU, Transport]:
    x, weights, *tensors, ids = arguments[: len(_TENSORS)]
    needs, alpha, limit, up_offset, interleaved, backend, invariant, precision, key = arguments[len(_TENSORS) :]
    experts = ExpertWeights.from_tensors(tensors)
    compute = fused_compute(experts, SwiGLU(alpha, limit, up_offset), interleaved, precision)
    transport = local_transport(int(experts.w2.shape[0])) if key is None else registry.find(key)
    if key is not None:  # layers with equal settings share this code, so it cannot say which one is running
        transport.call_order.is_hidden = True
    return Call(x, ids, weights, experts, compute, backend, Needs(*needs), 0, invariant), compute, transport


@torch.library.custom_op("ep_moe::expert_parallel", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor[]")
def _forward(*arguments: Any) -> list[Tensor]:
    """The output and, if any gradient is needed, the tensors for the backward."""
    call, _, transport = _parse(arguments)
    if not any(call.needs):
        return [autograd.start(call, transport).wait()]
    chunks = plan(admit(call, transport), call, transport)
    out, saved = passes.forward(chunks, call)
    if not call.x.is_cuda or torch.are_deterministic_algorithms_enabled():  # on a GPU it costs a pass over them
        for chunk, kept in zip(chunks, saved, strict=True):
            _zero_unused(chunk, kept)
    return [out.wait(), *_as_outputs([chunk.plan for chunk in chunks], saved, transport)]


@_forward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    call, _, transport = _parse(arguments)
    x, experts, needs, plans, saved = call.x, call.experts, call.needs, [], []
    ids = call.ids.reshape(-1, 1) if assignments.travel_apart(call, transport) else call.ids
    for part in in_chunks(ids, transport.chunks) if any(needs) else ():
        plans.append(empty := transport.empty_plan(part, x.new_empty(part.shape, dtype=accumulator_dtype(x.dtype))))
        length, rows = empty.grouping.assignments.shape[0], empty.weights.shape[0]
        rows = 0 if not needs.rows else rows if transport.max_imbalance is None else min(rows, length)
        shrunk = [lora and x.new_empty(length, lora.a.shape[1]) for lora in (experts.lora13, experts.lora2)]
        width, in_fp8 = x.shape[1], call.compute.takes_fp8_gradient
        kept = Fp8Rows.empty(x, rows, int(width), x.dtype).packed if in_fp8 else x.new_empty(rows, width)
        saved.append(Saved(kept, x.new_empty(length, 2 * experts.w2.shape[2]), *shrunk))
    return [x.new_empty(x.shape), *_as_outputs(plans, saved, transport)]


def _as_outputs(plans: list[Plan], saved: list[Saved], transport: Transport) -> list[Tensor]:
    """An operator may not return its inputs, which is what the local transport's weights and unrounded rows are."""
    if type(transport) is LocalTransport:
        plans = [plan._replace(weights=kept.pre.new_empty(0)) for plan, kept in zip(plans, saved, strict=True)]
        saved = [kept._replace(rows=kept.pre.new_empty(0)) if kept.rows.is_floating_point() else kept for kept in saved]
    return flatten(plans, saved)


def _zero_unused(chunk: Dispatcher, saved: Saved) -> None:
    """Zero what no kernel writes or reads, so that the operator's outputs repeat exactly."""
    (grouping, weights, _), (rows, pre, *shrunk) = chunk.plan, saved
    unused = torch.arange(len(pre), device=pre.device) >= grouping.offsets[-1]
    grouping.assignments.masked_fill_(unused, 0)
    for tensor in (pre, *shrunk):
        if tensor is not None:
            tensor.masked_fill_(unused[:, None], 0)
    if type(chunk.transport) is not LocalTransport:
        weights.masked_fill_(grouping.positions < 0, 0)
        if len(rows):
            last = chunk.kept_positions.amax(1)
            is_kept = torch.isin(torch.arange(len(rows), device=rows.device), last) if chunk.compacts else last >= 0
            rows.masked_fill_(~is_kept[:, None], 0)


_BACKWARD = f"(Tensor grad, Tensor[] saved, {_ARGUMENTS}) -> Tensor[]"


@torch.library.custom_op("ep_moe::expert_parallel_backward", mutates_args=(), schema=_BACKWARD)
def _backward(grad: Tensor, tensors: list[Tensor], *arguments: Any) -> list[Tensor]:
    """The gradients that are needed."""
    call, compute, transport = _parse(arguments)
    ops = kernels.select(call.backend, grad.device, grad.dtype)
    chunks, saved = unflatten(
        tensors, call.experts, ops, transport, transport.headroom, 0, count_waves(call, transport)
    )
    if type(transport) is LocalTransport:
        chunks[0].plan = chunks[0].plan._replace(weights=call.weights)
        saved[0] = saved[0]._replace(rows=call.x) if saved[0].rows.is_floating_point() else saved[0]
    grads = passes.backward(chunks, compute, call.experts, saved, grad, call.needs, call.ids.shape[1])
    return [found.to(tensor.dtype) for found, tensor in zip(grads, arguments, strict=False) if found is not None]


@_backward.register_fake
def _(grad: Tensor, tensors: list[Tensor], *arguments: Any) -> list[Tensor]:
    """With the strides that `FusedSwiGLU` gives them."""
    transposed = "w2", "lora_b13", "lora_b2"
    arguments = grad, *arguments[1:]  # `x` may have no rows, and its gradient has the shape of `grad`
    return [
        gradient_buffer(t.mT).mT if name in transposed else gradient_buffer(t) if t.dim() == 3 else t.new_empty(t.shape)
        for name, t in compress(zip(Needs._fields, arguments, strict=False), arguments[len(_TENSORS)])
    ]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    x, *others = inputs[: len(_TENSORS)]
    needs, *_, transport = inputs[len(_TENSORS) :]
    reads_x = transport is None and Needs(*needs).rows  # across ranks, the rows that arrived are among the outputs
    ctx.save_for_backward(x if reads_x else None, *others, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[len(_TENSORS) :]


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    tensors, (needs, *_) = ctx.saved_tensors, ctx.options
    x = grads[0].new_empty(0, grads[0].shape[1]) if tensors[0] is None else tensors[0]
    arguments = x, *tensors[1 : len(_TENSORS)], *ctx.options
    found = iter(_backward(grads[0], tensors[len(_TENSORS) :], *arguments))
    return *(next(found) if needed else None for needed in needs), *[None] * (len(arguments) - len(needs))


_forward.register_autograd(_differentiate, setup_context=_save)
