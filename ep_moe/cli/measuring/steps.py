"""Steps of a layer's routed experts alone, with no bias and a given routing, for `bench` to compare."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep_moe.cli.ranks import Rank
from ep_moe.layer.moe import MoE
from ep_moe.pipeline.functions import expert_parallel, fused_experts
from ep_moe.transport.base import Transport
from ep_moe.transport.choice import make_transport

Step = Callable[[], None]
Experts = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]  # This takes what `fused_experts` takes.


def changed_transport(layer: MoE, rank: Rank, **changes: Any) -> Transport:
    """A new transport with the layer's settings, but for these fields of `TransportConfig`."""
    config = layer.config
    choice = dataclasses.replace(config.transport, **changes)
    return make_transport(choice, config.num_experts, config.experts_per_row, rank.group)


def routed_experts(layer: MoE, transport: Transport | None) -> Experts:
    """They have the layer's options. With no `transport`, they run as on one device."""
    own = layer.experts.runner.options
    options: dict[str, Any] = dict(
        activation=own.activation, backend=own.backend, invariant=own.invariant, precision=own.precision
    )
    if transport is None:
        return functools.partial(fused_experts, **options)
    return functools.partial(expert_parallel, transport=transport, **options)


def routed_step(layer: MoE, experts: Experts, x: Tensor, ids: Tensor, train: bool) -> Step:
    w13 = layer.experts.w13
    w2 = layer.experts.w2
    x = x.detach().requires_grad_()
    weights = torch.rand(ids.shape, device=x.device, requires_grad=True)

    def step() -> None:
        with torch.set_grad_enabled(train):
            out = experts(x, w13, w2, ids, weights)
        if train:
            torch.autograd.grad(out, [x, w13, w2, weights], x.detach())

    return step
