"""One token's way across the ranks: dispatch, experts, combine."""

import torch
from torch import Tensor

from ep_moe import kernels
from ep_moe.activation import SwiGLU
from ep_moe.experts.compute import needs_backward, run_experts
from ep_moe.experts.weights import Activation, GateUp, PostExpert, check_routing, prepare
from ep_moe.kernels import Backend
from ep_moe.transport.base import Transport


def expert_parallel(
    x: Tensor,
    w13: GateUp,
    w2: Tensor,
    ids: Tensor,
    weights: Tensor,
    transport: Transport,
    *,
    activation: Activation = SwiGLU(),
    interleaved: bool = False,
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    post_expert: PostExpert | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """`fused_experts` across ranks: this rank's tokens, global `ids`, and this rank's experts.

    A collective, forward and backward: every rank calls it, even with no tokens. Bad input on one rank raises
    ValueError on all. An expert's gradient is the sum over all ranks' tokens, unscaled.
    """
    with transport.shared_errors(getattr(x, "device", torch.device("cpu"))):
        x, experts = prepare(x, w13, w2, b13, b2, activation, interleaved, post_expert)
        check_routing(x, ids, weights)
        transport.check(x.device, len(w2))
        ops = kernels.select(backend, x.device, x.dtype)
    delivery = transport.dispatch(ops, x, ids, weights, needs_backward(x, experts, weights))
    results = run_experts(ops, delivery.rows, experts, delivery.grouping, delivery.weights)
    return transport.combine(results, delivery.plan)
