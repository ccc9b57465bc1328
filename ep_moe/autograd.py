"""Noticing a backward, and refusing a second derivative through one that is made of kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

Gradients = tuple[Tensor | None, ...]
_PASS = ModuleTracker()


def in_backward() -> bool:
    return _PASS.is_bw


def first_order(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """Wraps `backward(ctx, saved_tensors, *grads)`, so that differentiating its results raises.

    torch's `once_differentiable` does not link its error to the forward's inputs, so `autograd.grad` prunes it and
    returns a wrong value. Here the saved tensors make that link.
    """

    @functools.wraps(backward)
    def wrapper(ctx: Any, *grads: Tensor | None) -> Gradients:
        saved = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return backward(ctx, saved, *grads)
        with torch.no_grad():
            results = backward(ctx, saved, *grads)
        return _Undifferentiable.apply(results, *saved, *grads)

    return wrapper


class _Undifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Sequence[Tensor | None], *sources: Tensor | None) -> Gradients:
        return tuple(None if result is None else result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError("ep_moe has no second derivative, such as a gradient penalty needs")
