"""Borrowing in a forward that autograd records. The rank's own experts and the borrowed ones become one tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ep_moe.autograd import Gradients, first_order
from ep_moe.experts.weights import ExpertWeights
from ep_moe.transport.borrowing.courier import Courier


def with_borrowed(courier: Courier | None, slots: int, experts: ExpertWeights) -> ExpertWeights:
    """Weights for all of the rank's `slots`, the scratch slots included. It is a collective, and so is its backward."""
    return experts.with_tensors(_Joined.apply(courier, slots, *experts.present_tensors()))


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, courier: Courier | None, slots: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        own_count = len(tensors[0])
        joined = [tensor.new_zeros(slots, *tensor.shape[1:]) for tensor in tensors]
        for whole, own in zip(joined, tensors, strict=True):
            whole[:own_count] = own
        if courier is not None:
            for whole, borrowed in zip(joined, courier.lend(tensors).wait(), strict=True):
                whole[own_count : own_count + len(borrowed)] = borrowed

        ctx.courier = courier
        ctx.own_count = own_count
        _, _, *is_trained = ctx.needs_input_grad
        ctx.mark_non_differentiable(*[whole for whole, trained in zip(joined, is_trained, strict=True) if not trained])
        ctx.set_materialize_grads(False)
        return tuple(joined)

    @staticmethod
    @first_order
    def backward(ctx: Any, _: Sequence[Tensor], *grads: Tensor | None) -> Gradients:
        own_grads = [None if grad is None else grad[: ctx.own_count].clone() for grad in grads]
        trained = [grad for grad in own_grads if grad is not None]
        if ctx.courier is not None and trained:
            borrowed = [grad[ctx.own_count :] for grad in grads if grad is not None]
            add_repayment = ctx.courier.repay(trained, borrowed).wait()
            add_repayment(trained)
        return None, None, *own_grads
