"""The pipeline under autograd. With a fused part, the whole layer is one node, whose backward is the pipeline's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ep_moe.autograd import Gradients, first_order
from ep_moe.distributed.pending import Pending, Ready
from ep_moe.experts.compute import FusedCompute, Saved
from ep_moe.experts.fused import FusedSwiGLU
from ep_moe.experts.weights import SCALES, TRAINABLE, ExpertWeights, Needs
from ep_moe.pipeline import passes
from ep_moe.pipeline.checks import Call
from ep_moe.pipeline.dispatcher import Dispatcher, admit, flatten, plan, unflatten
from ep_moe.pipeline.recording import recorded
from ep_moe.transport.base import Transport
from ep_moe.transport.local import LocalTransport


def start(call: Call, transport: Transport) -> Pending[Tensor]:
    """The whole call, with its last combine in flight."""
    ops, compute = admit(call, transport), call.compute
    may_skip_sort = type(transport) is LocalTransport and not (any(call.needs) or call.invariant)
    if may_skip_sort and isinstance(compute, FusedSwiGLU):  # noqa: SIM102
        if (out := compute.unsorted(ops, call.experts, call.x, call.ids, call.weights)) is not None:
            return Ready(out)
    return run(plan(ops, call, transport), call)


def run(chunks: Sequence[Dispatcher], call: Call) -> Pending[Tensor]:
    """The forward of a planned call, differentiable. Its node is made at the wait, after any work in between."""
    if not isinstance(call.compute, FusedCompute):
        return passes.forward(*recorded(chunks, call))[0]
    if not any(call.needs):
        return passes.forward(chunks, call)[0]
    with torch.no_grad():
        out, saved = passes.forward(chunks, call)
    inputs = call.x, call.weights, *call.experts.tensors()
    return Pending(lambda: _Layer.apply(call.compute, chunks, saved, out, *inputs)[0])


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, compute: FusedCompute, chunks: Sequence[Dispatcher], saved: list[Saved], out: Pending[Tensor],
        x: Tensor, weights: Tensor, *experts: Tensor | None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        link, first = x.new_empty(0), chunks[0]  # `x` is not saved, so `first_order` reaches it through this output
        ctx.save_for_backward(*experts, link, *flatten([chunk.plan for chunk in chunks], saved))
        ctx.settings = first.ops, first.transport, first.plan.grouping.headroom, first.call, first.waves
        ctx.compute, ctx.top_k = compute, weights.shape[1]
        return out.wait(), link

    @staticmethod
    @first_order
    def backward(ctx: Any, tensors: Sequence[Tensor], grad: Tensor, _: Tensor) -> Gradients:
        experts = ExpertWeights.from_tensors(tensors)
        chunks, saved = unflatten(tensors[TRAINABLE + SCALES + 1 :], experts, *ctx.settings)
        needs = Needs._make(ctx.needs_input_grad[4:-SCALES])
        grads = passes.backward(chunks, ctx.compute, experts, saved, grad, needs, ctx.top_k)
        return *[None] * 4, *grads, *[None] * SCALES
