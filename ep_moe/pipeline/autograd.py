"""The pipeline under autograd. With a fused part, the whole layer is one node, whose backward is the pipeline's."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ep_moe.autograd import Gradients, first_order
from ep_moe.distributed.pending import Pending, Ready
from ep_moe.experts.compute import FusedCompute, Saved
from ep_moe.experts.fused import FusedSwiGLU
from ep_moe.experts.weights import ExpertWeights, Needs
from ep_moe.options import ExpertOptions
from ep_moe.pipeline import passes
from ep_moe.pipeline.chunk import Chunk, flatten, plan_chunks, unflatten
from ep_moe.pipeline.form import Call, Form, decide
from ep_moe.pipeline.recording import recorded
from ep_moe.transport.base import Plan, Transport
from ep_moe.transport.local import local_transport


def start(call: Call, layer: int) -> Pending[Tensor]:
    """The whole call, with its last combine in flight."""
    form = call.form
    if form.may_skip_sort:
        out = cast(FusedSwiGLU, form.compute).unsorted(form.ops, call.experts, call.x, call.ids, call.weights)
        if out is not None:
            return Ready(out)
    return run(plan_chunks(call, layer), call)


def run(chunks: Sequence[Chunk], call: Call) -> Pending[Tensor]:
    """The differentiable forward of a planned call. Its node is made at the wait, after any work in between."""
    if not isinstance(call.form.compute, FusedCompute):
        out, _ = passes.forward(*recorded(chunks, call))
        return out
    if not call.form.has_backward:
        out, _ = passes.forward(chunks, call)
        return out
    with torch.no_grad():
        out, saved = passes.forward(chunks, call)
    return Pending(functools.partial(_make_node, _Forward(call.form, chunks, saved, out), call))


def run_sorted(options: ExpertOptions, rows: Tensor, plan: Plan, experts: ExpertWeights) -> Tensor:
    """The experts on one device, for checked `rows` whose assignments the caller has sorted already."""
    transport = local_transport(len(experts.w2))
    positions = plan.grouping.positions  # These have the shape of the ids, whose values nothing reads any more.
    form = decide(options, transport, rows, positions, experts, Needs.of(rows, plan.weights, experts))
    call = Call(form, transport, rows, positions, plan.weights, experts)
    return run([Chunk(form.ops, transport, plan)], call).wait()


class _Forward(NamedTuple):
    """A forward that has run, but whose node autograd has not seen yet."""

    form: Form
    chunks: Sequence[Chunk]
    saved: list[Saved]
    out: Pending[Tensor]


class _Settings(NamedTuple):
    """What the backward needs beside tensors."""

    form: Form
    transport: Transport
    headroom: float
    waves: int
    call_number: int


def _make_node(forward: _Forward, call: Call) -> Tensor:
    weight_tensors = call.experts.tensors()[: call.form.weight_tensors]  # Autograd takes time even for a None.
    out, _ = _Layer.apply(forward, call.x, call.weights, *weight_tensors)
    return out


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, forward: _Forward, x: Tensor, weights: Tensor, *weight_tensors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        first = forward.chunks[0]
        plans = [chunk.plan for chunk in forward.chunks]
        # The tokens are not saved, so `first_order` reaches them through this empty output.
        link = x.new_empty(0)
        ctx.save_for_backward(link, *weight_tensors, *flatten(plans, forward.saved))
        ctx.set_materialize_grads(False)
        headroom = first.plan.grouping.headroom
        ctx.settings = _Settings(forward.form, first.transport, headroom, first.waves, first.call_number)
        return forward.out.wait(), link

    @staticmethod
    @first_order
    def backward(ctx: Any, tensors: Sequence[Tensor], grad: Tensor | None, _grad_link: None) -> Gradients:
        form, transport, headroom, waves, call_number = ctx.settings
        link, *tensors = tensors
        if grad is None:  # The other ranks may have a gradient, and they need this one in their transfers.
            grad = link.new_zeros(form.tokens, form.signature.hidden_size)
        experts = ExpertWeights.from_tensors(tensors[: form.weight_tensors], form.blocks)
        plans, saved = unflatten(tensors[form.weight_tensors :], transport, headroom)
        chunks = [
            Chunk(form.ops, transport, plan, waves, call_number, kept.loans)
            for plan, kept in zip(plans, saved, strict=True)
        ]
        grad_x, grad_routing_weights, *grad_experts = passes.backward(chunks, form, experts, saved, grad)
        grad_experts += [None] * (form.weight_tensors - len(grad_experts))  # The scales have no gradient.
        return None, grad_x, grad_routing_weights, *grad_experts[: form.weight_tensors]
