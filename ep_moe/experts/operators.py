"""The experts as custom operators, which `torch.compile` calls without looking inside.

Eager calls go around them: dispatching an operator costs more host time than several launches do.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.experts.weights import Experts, Form, Inputs, gradient_buffer
from ep_moe.kernels.types import Grouping

_TENSORS = (
    *("Tensor x", "Tensor weights", "Tensor w13", "Tensor? up", "Tensor w2", "Tensor? b13", "Tensor? b2"),  # Inputs
    *("Tensor ids", "Tensor? w13_scale", "Tensor? up_scale", "Tensor? w2_scale"),
)
_OPTIONS = "bool[] needs", "float alpha", "float? limit", "float up_offset", "bool interleaved", "str backend"


class Call(NamedTuple):
    """The checked arguments of `fused_experts` or `expert_parallel`."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    experts: Experts
    backend: Any
    needs: Inputs


def define(
    name: str,
    forward: Callable[..., list[Tensor]],
    empty_kept: Callable[..., list[Tensor]],
    backward: Callable[..., Inputs],
    *extra: str,
) -> Callable[..., Tensor]:
    """Register `ep_moe::<name>` and `ep_moe::<name>_backward`, and return a function of a `Call` that runs them.

    `forward(call)` returns the output and, if any gradient is needed, the tensors that it keeps for
    `backward(call, kept, grad)`. `empty_kept(call)` returns tensors of their shapes. All four functions also take
    the arguments that `extra` declares, last.
    """
    arguments = ", ".join((*_TENSORS, *_OPTIONS, *extra))

    @torch.library.custom_op(f"ep_moe::{name}", mutates_args=(), schema=f"({arguments}) -> Tensor[]")
    def operator(*args: Any) -> list[Tensor]:
        call, others = _unflatten(args)
        return forward(call, *others)

    @operator.register_fake
    def _(*args: Any) -> list[Tensor]:
        call, others = _unflatten(args)
        return [call.x.new_empty(call.x.shape), *(empty_kept(call, *others) if any(call.needs) else ())]

    schema = f"(Tensor grad, Tensor[] kept, {arguments}) -> Tensor[]"

    @torch.library.custom_op(f"ep_moe::{name}_backward", mutates_args=(), schema=schema)
    def gradients(grad: Tensor, kept: list[Tensor], *args: Any) -> list[Tensor]:
        call, others = _unflatten(args)
        found = backward(call, kept, grad, *others)
        if call.needs.weights:
            found = found._replace(weights=found.weights.to(call.weights.dtype))
        return list(compress(found, call.needs))

    @gradients.register_fake
    def _(grad: Tensor, kept: list[Tensor], *args: Any) -> list[Tensor]:
        (inputs, _), (call, _) = Inputs.leading(args), _unflatten(args)
        return [_empty_gradient(*named) for named in compress(inputs._asdict().items(), call.needs)]

    def differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
        saved, (needs, *_) = ctx.saved_tensors, ctx.options
        args, kept = (*saved[: len(_TENSORS)], *ctx.options), saved[len(_TENSORS) :]
        found = iter(gradients(grads[0], kept, *args))
        return *(next(found) if needed else None for needed in needs), *[None] * (len(args) - len(needs))

    operator.register_autograd(differentiate, setup_context=_keep)
    return lambda call, *others: operator(*_flatten(call), *others)[0]


def blank_unused(grouping: Grouping, pre: Tensor, rows: Tensor | None = None, weights: Tensor | None = None) -> None:
    """Zero the parts of kept tensors that no kernel writes or reads, so that an operator's outputs repeat exactly.

    On a GPU that would cost a pass over them, so there it is done only under `torch.use_deterministic_algorithms`.
    """
    if not pre.is_cuda or torch.are_deterministic_algorithms_enabled():
        unused = torch.arange(len(pre), device=pre.device) >= grouping.offsets[-1]
        grouping.slots.masked_fill_(unused, 0)
        pre.masked_fill_(unused[:, None], 0)
        if weights is not None:
            weights.masked_fill_(grouping.positions < 0, 0)
        if rows is not None:
            rows.masked_fill_((grouping.positions < 0).all(1, keepdim=True), 0)


def _flatten(call: Call) -> tuple[Any, ...]:
    inputs, form = call.experts.split(call.x, call.weights)
    swiglu: Any = form.activation
    options = list(call.needs), swiglu.alpha, swiglu.limit, swiglu.up_offset, form.interleaved, call.backend
    return *inputs, call.ids, *form.scales, *options


def _unflatten(args: Sequence[Any]) -> tuple[Call, list[Any]]:
    inputs, (ids, *scales) = Inputs.leading(args[: len(_TENSORS)])
    needs, alpha, limit, up_offset, interleaved, backend, *others = args[len(_TENSORS) :]
    experts = Experts.join(inputs, Form(SwiGLU(alpha, limit, up_offset), interleaved, tuple(scales)))
    return Call(inputs.x, ids, inputs.weights, experts, backend, Inputs(*needs)), others


def _keep(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    _, *kept = output
    ctx.save_for_backward(*inputs[: len(_TENSORS)], *kept)
    ctx.mark_non_differentiable(*kept)
    ctx.set_materialize_grads(False)
    ctx.options = inputs[len(_TENSORS) :]


def _empty_gradient(name: str, tensor: Tensor) -> Tensor:
    """With the strides that `compute.backward` gives it."""
    if name == "w2":
        return gradient_buffer(tensor.mT).mT
    return gradient_buffer(tensor) if name in ("w13", "up") else tensor.new_empty(tensor.shape)
