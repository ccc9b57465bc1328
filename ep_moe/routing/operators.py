"""The router's steps that `torch.compile` cannot trace, as custom operators.

Eager calls go around them, since dispatching an operator costs more host time than the work.
"""

import functools
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ep_moe import kernels
from ep_moe.autograd import in_backward
from ep_moe.config import RouterConfig
from ep_moe.kernels import Backend
from ep_moe.kernels.types import accumulator_dtype

_SETTINGS = "str score, bool normalize, float scale, int num_groups, int top_groups"
_ROUTE_INPUTS = "Tensor logits, Tensor? bias, int top_k, Tensor? mask, Tensor? given"
_ROUTE_BACKWARD_INPUTS = "Tensor logits, Tensor ids, Tensor weights, Tensor grad"
_DROP_SCHEMA = "(Tensor ids, int num_experts, Tensor capacity, str backend) -> Tensor"


class TracedKernels(NamedTuple):
    """Stands in for a backend's routing kernels while `torch.compile` traces."""

    backend: Backend

    def invariant_linear(self, x: Tensor, w: Tensor) -> Tensor:
        return _invariant_linear(x, w, self.backend)

    def route(
        self,
        logits: Tensor,
        selection_bias: Tensor | None,
        config: RouterConfig,
        top_k: int,
        mask: Tensor | None,
        given: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        return _route(logits, selection_bias, top_k, mask, given, self.backend, *_settings(config))

    def route_backward(
        self, logits: Tensor, ids: Tensor, weights: Tensor, grad: Tensor, config: RouterConfig
    ) -> Tensor:
        return _route_backward(logits, ids, weights, grad, self.backend, *_settings(config))


def _settings(config: RouterConfig) -> tuple[str, bool, float, int, int]:
    """An operator takes only plain values."""
    return config.score, bool(config.normalize), float(config.scale), config.num_groups, config.top_groups


@functools.cache
def _config(
    score: Literal["softmax", "sigmoid"], normalize: bool, scale: float, num_groups: int, top_groups: int
) -> RouterConfig:
    return RouterConfig(score, normalize, scale, num_groups=num_groups, top_groups=top_groups)


def _operator(name: str, schema: str, mutates: tuple[str, ...] = ()) -> Any:
    return torch.library.custom_op(f"ep_moe::{name}", mutates_args=mutates, schema=schema)


def _empty_like_first(first: Tensor, *_: object) -> Tensor:
    return first.new_empty(first.shape)


@_operator("invariant_linear", "(Tensor x, Tensor weight, str backend) -> Tensor")
def _invariant_linear(x: Tensor, weight: Tensor, backend: Backend) -> Tensor:
    return kernels.select(backend, x.device, x.dtype).invariant_linear(x, weight)


@_invariant_linear.register_fake
def _(x: Tensor, weight: Tensor, backend: Backend) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=accumulator_dtype(x.dtype))


@_operator("top_k", f"({_ROUTE_INPUTS}, str backend, {_SETTINGS}) -> (Tensor, Tensor, Tensor)")
def _route(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    mask: Tensor | None,
    given: Tensor | None,
    backend: Backend,
    *settings: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    ops = kernels.select(backend, logits.device, logits.dtype)
    return ops.route(logits, bias, _config(*settings), top_k, mask, given)


@_route.register_fake
def _(logits: Tensor, bias: Tensor | None, top_k: int, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    tokens, experts = logits.shape
    ids = logits.new_empty(tokens, top_k, dtype=torch.int64)
    return ids, logits.new_empty(ids.shape), ids.new_empty(experts)


@_operator("top_k_backward", f"({_ROUTE_BACKWARD_INPUTS}, str backend, {_SETTINGS}) -> Tensor")
def _route_backward(
    logits: Tensor, ids: Tensor, weights: Tensor, grad: Tensor, backend: Backend, *settings: Any
) -> Tensor:
    ops = kernels.select(backend, logits.device, logits.dtype)
    return ops.route_backward(logits, ids, weights, grad, _config(*settings))


def drop_latest(ids: Tensor, num_experts: int, capacity: Tensor, backend: Backend) -> Tensor:
    """Each expert keeps its earliest tokens, so that a token's fate does not depend on later ones."""
    grouping = kernels.select(backend, ids.device, ids.dtype).group_by_key(ids, num_experts)
    return ids.masked_fill(grouping.positions - grouping.offsets[ids] >= capacity, -1)


@_operator("count", "(Tensor(a!) counter, Tensor counts) -> ()", mutates=("counter",))
def count(counter: Tensor, counts: Tensor) -> None:
    if not in_backward():
        counter.add_(counts)


_route_backward.register_fake(_empty_like_first)
traced_drop_latest = _operator("drop_latest", _DROP_SCHEMA)(drop_latest)
traced_drop_latest.register_fake(_empty_like_first)
count.register_fake(lambda counter, counts: None)
