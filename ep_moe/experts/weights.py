"""One rank's expert weights: as the kernels take them, and as the flat tensors that autograd takes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.formats import PackedWeight, packed

Matrices = Tensor | PackedWeight
GateUp = Matrices | tuple[Matrices, Matrices]
Activation = SwiGLU | Callable[[Tensor], Tensor]
PostExpert = Callable[[Tensor, Tensor], Tensor]


class Inputs(NamedTuple):
    """An entry for each tensor that a call is differentiable in: the tensor, its gradient, or whether it needs one."""

    x: Any
    weights: Any
    w13: Any  # or the gate of a pair
    up: Any  # of a pair
    w2: Any
    b13: Any
    b2: Any

    @classmethod
    def leading(cls, values: Sequence[Any]) -> tuple["Inputs", Sequence[Any]]:
        """The inputs that `values` start with, and the rest."""
        return cls(*values[: len(cls._fields)]), values[len(cls._fields) :]

    @property
    def of_experts(self) -> tuple[Any, ...]:
        return self[2:]


_NO_NEEDS = Inputs(*[False] * len(Inputs._fields))


class Form(NamedTuple):
    """What `Inputs` leave out of the experts."""

    activation: Activation
    interleaved: bool
    scales: tuple[Any, ...]  # of packed w13, up and w2; None for the others


class Experts(NamedTuple):
    """Borrowed for one call: never repacked or cached, since hosts swap storage between calls."""

    w13: tuple[Any, ...]  # one [E, 2I, H], or gate and up [E, I, H]
    w2: Any  # all tensors, or all packed in one format
    b13: Tensor | None
    b2: Tensor | None
    activation: Activation
    interleaved: bool
    post_expert: PostExpert | None

    @classmethod
    def join(cls, inputs: Inputs, form: Form, post_expert: PostExpert | None = None) -> "Experts":
        matrices = zip((inputs.w13, inputs.up, inputs.w2), form.scales, strict=True)
        *w13, w2 = [data if scale is None else packed(data, scale) for data, scale in matrices if data is not None]
        return cls(tuple(w13), w2, inputs.b13, inputs.b2, form.activation, form.interleaved, post_expert)

    def split(self, x: Tensor | None, weights: Tensor | None) -> tuple[Inputs, Form]:
        """The inverse of `join`."""
        matrices: Any = self.w13[0], self.w13[1] if len(self.w13) == 2 else None, self.w2
        scales: Any = None, None, None
        if self.is_packed:
            matrices, scales = ([None if w is None else w.tensors[part] for w in matrices] for part in range(2))
        w13, up, w2 = matrices
        return Inputs(x, weights, w13, up, w2, self.b13, self.b2), Form(self.activation, self.interleaved, scales)

    @property
    def is_packed(self) -> bool:
        return not isinstance(self.w2, Tensor)

    @property
    def is_fusable(self) -> bool:
        return isinstance(self.activation, SwiGLU) and self.post_expert is None


def needed_gradients(x: Tensor, weights: Tensor, experts: Experts) -> Inputs:
    if not torch.is_grad_enabled():
        return _NO_NEEDS
    return Inputs(*[tensor is not None and tensor.requires_grad for tensor in experts.split(x, weights)[0]])


def gradient_buffer(w: Tensor) -> Tensor:
    """In the weight's own orientation, so that autograd need not copy it."""
    return w.new_empty(w.mT.shape).mT if w.stride(1) < w.stride(2) else w.new_empty(w.shape)
