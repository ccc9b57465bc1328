"""The experts as custom operators, which `torch.compile` calls without looking inside.

Eager calls go around them: dispatching an operator costs more host time than several launches do.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.experts.compute import Gradients, needed_gradients
from ep_moe.experts.weights import Experts, gradient_buffer
from ep_moe.kernels.types import Grouping

_ARGUMENTS = (
    "Tensor x, Tensor ids, Tensor weights, Tensor w2, Tensor? b13, Tensor? b2, Tensor[] w13, Tensor[] scales, "
    "float alpha, float? limit, float up_offset, bool interleaved, str backend, str transport, bool[] needs"
)


class Call(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor
    experts: Experts
    backend: Any
    transport: str  # a `Transport.key`, or empty
    needs: list[bool]  # as from `needed_gradients`


def arguments(x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, backend: Any, transport: str = "") -> Any:
    """For an operator from `define`. The first tensor that it returns is the output."""
    activation: Any = experts.activation
    form = activation.alpha, activation.limit, activation.up_offset, experts.interleaved
    w2, b13, b2, *w13 = experts.tensors
    tensors = x, ids, weights, w2, b13, b2, w13, experts.form[2]
    return *tensors, *form, backend, transport, needed_gradients(x, experts, weights)


def define(
    name: str,
    forward: Callable[[Call], list[Tensor]],
    empty_kept: Callable[[Call], list[Tensor]],
    backward: Callable[[Call, list[Tensor], Tensor], Gradients],
) -> Callable[..., list[Tensor]]:
    """Register `ep_moe::<name>` and `ep_moe::<name>_backward`, and return the first.

    `forward` returns the output and, if any gradient is needed, the tensors that it keeps for `backward`.
    `empty_kept` returns tensors of their shapes.
    """

    @torch.library.custom_op(f"ep_moe::{name}", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor[]")
    def operator(*args: Any) -> list[Tensor]:
        return forward(_call(args))

    @operator.register_fake
    def _(*args: Any) -> list[Tensor]:
        call = _call(args)
        return [call.x.new_empty(call.x.shape), *(empty_kept(call) if any(call.needs) else ())]

    schema = f"(Tensor grad, Tensor[] kept, {_ARGUMENTS}) -> Tensor[]"

    @torch.library.custom_op(f"ep_moe::{name}_backward", mutates_args=(), schema=schema)
    def gradients(grad: Tensor, kept: list[Tensor], *args: Any) -> list[Tensor]:
        call = _call(args)
        grad_x, grad_weights, *others = backward(call, kept, grad)
        grad_weights = None if grad_weights is None else grad_weights.to(call.weights.dtype)
        return [gradient for gradient in (grad_x, grad_weights, *others) if gradient is not None]

    @gradients.register_fake
    def _(grad: Tensor, kept: list[Tensor], *args: Any) -> list[Tensor]:
        (x, _, weights, w2, b13, b2, w13), needs = args[:7], args[-1]
        plain = [None if t is None else t.new_empty(t.shape) for t in (x, weights, b13, b2)]
        of_w2 = gradient_buffer(w2.mT).mT if needs[2] else None
        empties: Any = *plain[:2], of_w2, *plain[2:], *map(gradient_buffer, w13)
        return [empty for empty, needed in zip(empties, needs, strict=True) if needed]

    def differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
        saved, needs = ctx.saved_tensors, ctx.options[-1]
        w13, others = saved[6 : len(needs) + 1], saved[len(needs) + 1 :]
        scales, kept = others[: ctx.scales], others[ctx.scales :]
        found = iter(gradients(grads[0], kept, *saved[:6], w13, scales, *ctx.options))
        x, weights, w2, b13, b2, *of_w13 = (next(found) if needed else None for needed in needs)
        return x, None, weights, w2, b13, b2, of_w13, [None] * ctx.scales, *[None] * len(ctx.options)

    operator.register_autograd(differentiate, setup_context=_keep)
    return operator


def blank_unused(grouping: Grouping, pre: Tensor, rows: Tensor | None = None) -> None:
    """Zero the parts of kept tensors that no kernel writes or reads, so that an operator's outputs repeat exactly.

    On a GPU that would cost a pass over them, so there it is done only under `torch.use_deterministic_algorithms`.
    """
    if not pre.is_cuda or torch.are_deterministic_algorithms_enabled():
        unused = torch.arange(len(pre), device=pre.device) >= grouping.offsets[-1]
        grouping.slots.masked_fill_(unused, 0)
        pre.masked_fill_(unused[:, None], 0)
        if rows is not None:
            rows.masked_fill_((grouping.positions < 0).all(1, keepdim=True), 0)


def _keep(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *inputs[6], *inputs[7], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.scales, ctx.options = len(inputs[7]), inputs[8:]


def _call(args: Sequence[Any]) -> Call:
    x, ids, weights, w2, b13, b2, w13, scales, alpha, limit, up_offset, interleaved, *others = args
    return Call(
        x, ids, weights, Experts.of([w2, b13, b2, *w13], SwiGLU(alpha, limit, up_offset), interleaved, scales), *others
    )
