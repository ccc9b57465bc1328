"""The router's steps that `torch.compile` cannot trace. It calls each as a custom operator."""

import functools
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar

import torch
from torch import Tensor

from ep_moe import kernels
from ep_moe.autograd import in_backward
from ep_moe.config import RouterConfig
from ep_moe.kernels import Backend
from ep_moe.kernels.types import accumulator_dtype

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_CHOICE = "(Tensor, Tensor, Tensor)"
_CONFIG = "str score, bool normalize, float scale, int num_groups, int top_groups"


def _operator(
    schema: str, empty: Callable[..., object], mutates: tuple[str, ...] = ()
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Eager calls go around the operator, whose dispatch costs more host time than the work."""

    def decorate(function: Callable[Arguments, Result]) -> Any:
        name = f"ep_moe::{function.__name__}"
        operator = torch.library.custom_op(name, function, mutates_args=mutates, schema=schema)
        operator.register_fake(empty)

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            return (operator if torch.compiler.is_compiling() else function)(*args)  # type: ignore[call-arg]

        return call

    return decorate


def settings(config: RouterConfig) -> tuple[str, bool, float, int, int]:
    """The last arguments of `top_k` and `top_k_backward`."""
    return config.score, bool(config.normalize), float(config.scale), config.num_groups, config.top_groups


@functools.cache
def _config(
    score: Literal["softmax", "sigmoid"], normalize: bool, scale: float, num_groups: int, top_groups: int
) -> RouterConfig:
    return RouterConfig(score, normalize, scale, num_groups=num_groups, top_groups=top_groups)


def _empty_choice(logits: Tensor, k: int, *_: object) -> tuple[Tensor, ...]:
    ids = logits.new_empty(logits.shape[0], k, dtype=torch.int64)
    return ids, logits.new_empty(ids.shape), ids.new_empty(logits.shape[1])


def _empty_as_first(first: Tensor, *_: object) -> Tensor:
    return first.new_empty(first.shape)


def _empty_logits(x: Tensor, weight: Tensor, _: str) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=accumulator_dtype(x.dtype))


@_operator("(Tensor x, Tensor weight, str backend) -> Tensor", _empty_logits)
def invariant_linear(x: Tensor, weight: Tensor, backend: Backend) -> Tensor:
    return kernels.select(backend, x.device, x.dtype).invariant_linear(x, weight)


@_operator(
    f"(Tensor logits, int k, Tensor? bias, Tensor? mask, Tensor? given, str backend, {_CONFIG}) -> {_CHOICE}",
    _empty_choice,
)
def top_k(
    logits: Tensor,
    k: int,
    bias: Tensor | None,
    mask: Tensor | None,
    given: Tensor | None,
    backend: Backend,
    *config: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    return kernels.select(backend, logits.device, logits.dtype).route(logits, bias, _config(*config), k, mask, given)


@_operator(
    f"(Tensor logits, Tensor ids, Tensor weights, Tensor grad, str backend, {_CONFIG}) -> Tensor", _empty_as_first
)
def top_k_backward(
    logits: Tensor, ids: Tensor, weights: Tensor, grad: Tensor, backend: Backend, *config: Any
) -> Tensor:
    ops = kernels.select(backend, logits.device, logits.dtype)
    return ops.route_backward(logits, ids, weights, grad, _config(*config))


@_operator("(Tensor ids, int num_experts, Tensor capacity, str backend) -> Tensor", _empty_as_first)
def drop_latest(ids: Tensor, num_experts: int, capacity: Tensor, backend: Backend) -> Tensor:
    """Each expert keeps its earliest tokens, so that a token's fate does not depend on later ones."""
    grouping = kernels.select(backend, ids.device, ids.dtype).group_by_key(ids, num_experts)
    return ids.masked_fill(grouping.positions - grouping.offsets[ids] >= capacity, -1)


@_operator("(Tensor(a!) counter, Tensor counts) -> ()", lambda *_: None, mutates=("counter",))
def count(counter: Tensor, counts: Tensor) -> None:
    if not in_backward():  # activation checkpointing runs the forward again during the backward
        counter.add_(counts)
