"""The oracle: the layer's mathematics in fp64, with no sort, no index tables and no code shared with the rest.

Everything here is differentiable by plain autograd.
"""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ep_moe.activation import FusedActivation, GeGLU, PostClampSwiGLU, ReLU2, SiTU, SwiGLU
from ep_moe.config import MoEConfig

# The largest `relative_error` that rounding explains, for a layer in each dtype.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def experts(
    x: Tensor,
    w13: Tensor | tuple[Tensor, Tensor],
    w2: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: FusedActivation | Callable[[Tensor], Tensor] = SwiGLU(),
    interleaved: bool = False,
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    post_expert: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """What `fused_experts` computes, by running every expert on every token."""
    w13 = w13 if isinstance(w13, Tensor) else torch.cat(w13, dim=1)
    pre = torch.einsum("th,enh->ten", x.double(), w13.double())
    if b13 is not None:
        pre = pre + b13.double()
    if isinstance(activation, FusedActivation):
        act = _activate(pre, activation, interleaved)
    else:
        act = activation(pre.flatten(0, 1)).unflatten(0, pre.shape[:2])
    out, numbers = torch.einsum("tei,ehi->teh", act, w2.double()), torch.arange(len(w2), device=ids.device)
    if b2 is not None:
        out = out + b2.double()
    if post_expert is not None:
        out = post_expert(out.flatten(0, 1), numbers.repeat(len(x))).view(out.shape)
    mixture = torch.where(ids[..., None] == numbers, weights.double()[..., None], 0).sum(dim=1)
    return torch.einsum("teh,te->th", out, mixture)


def route(x: Tensor, state: Mapping[str, Tensor], config: MoEConfig) -> tuple[Tensor, Tensor]:
    """The ids and weights that the router gives one rank's tokens. `state` is as in `moe`."""
    router = config.router
    logits = x.double() @ state["router.weight"].double().T
    if router.logit_bias:
        logits = logits + state["router.bias"].double()
    scores = logits.softmax(-1) if router.score == "softmax" else logits.sigmoid()
    merit = scores.detach() + (state["router.selection_bias"] if router.selection_bias else 0)
    groups = merit.unflatten(1, (router.num_groups, -1))
    strength = groups.sort(descending=True).values[..., :2].sum(-1)
    outranked = strength.argsort(descending=True, stable=True).argsort() >= router.top_groups
    merit = groups.masked_fill(outranked[..., None], -math.inf).flatten(1)
    ids = merit.argsort(descending=True, stable=True)[:, : config.top_k]
    weights = scores.gather(1, ids)
    if router.normalize:
        weights = weights / weights.sum(-1, keepdim=True)
    if router.capacity_factor is not None:
        capacity = math.ceil(router.capacity_factor * ids.numel() / config.num_experts)
        queue = torch.zeros_like(merit).scatter(1, ids, 1).cumsum(0)
        ids = ids.masked_fill(queue.gather(1, ids) > capacity, -1)
    return ids, weights * router.scale


def moe(x: Tensor, state: Mapping[str, Tensor], config: MoEConfig) -> Tensor:
    """What `MoE` computes for one rank's tokens `[T, H]`. `state` is the state dict of a layer with all experts."""
    ids, weights = route(x, state, config)
    out = experts(
        x,
        state["experts.w13"],
        state["experts.w2"],
        ids,
        weights,
        activation=config.activation,
        interleaved=config.interleaved,
        b13=state.get("experts.b13"),
        b2=state.get("experts.b2"),
    )
    return out + shared_expert(x, state, config)


def shared_expert(x: Tensor, state: Mapping[str, Tensor], config: MoEConfig) -> Tensor:
    """The shared expert's part of `moe`: zeros if there is none."""
    x = x.double()
    if config.shared_expert is None:
        return 0 * x
    out = _activate(x @ state["shared.w13"].double().T, config.activation, False) @ state["shared.w2"].double().T
    return out * (x @ state["shared.gate"].double().T).sigmoid() if config.shared_expert.gated else out


def through_fp8(x: Tensor) -> Tensor:
    """`x [T, H]` as it is after the fp8 wire. The gradient passes unchanged."""
    blocks = []
    for block in x.detach().float().split(128, dim=1):
        scale = block.abs().amax(1, keepdim=True).clamp(min=2.0**-96) * (1 / 448)
        blocks.append((block * scale.reciprocal()).to(torch.float8_e4m3fn).float() * scale)
    return x.double() + (torch.cat(blocks, dim=1).double() - x.detach().double())


def relative_error(got: Tensor, want: Tensor) -> float:
    """`|got - want| / |want|` in the Frobenius norm. A NaN, or anything but zeros for zeros, gives infinity."""
    if got.shape != want.shape:
        raise ValueError(f"shapes differ: {tuple(got.shape)} and {tuple(want.shape)}")
    want = want.detach().double()
    distance = (got.detach().to(want) - want).norm()
    return 0.0 if distance == 0 else float((distance / want.norm()).nan_to_num(math.inf, math.inf))


def _activate(pre: Tensor, activation: FusedActivation, interleaved: bool) -> Tensor:
    if isinstance(activation, ReLU2):
        return pre.clamp(min=0) ** 2
    gate, up = (pre[..., 0::2], pre[..., 1::2]) if interleaved else pre.chunk(2, dim=-1)
    if isinstance(activation, GeGLU):
        return torch.nn.functional.gelu(gate, approximate=activation.approximate) * up
    if isinstance(activation, SiTU):
        a, b = activation.gate_limit, activation.up_limit
        return a * (gate / a).tanh() * gate.sigmoid() * b * (up / b).tanh()
    if isinstance(activation, PostClampSwiGLU):
        return (gate * gate.sigmoid()).clamp(max=activation.limit) * up.clamp(-activation.limit, activation.limit)
    assert isinstance(activation, SwiGLU)
    limit = activation.limit or math.inf
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * (activation.alpha * gate).sigmoid() * (up + activation.up_offset)
