"""From logits to each token's experts and weights, in one launch each way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.config import RouterConfig
from ep_moe.kernels.integers import cdiv, power_of_two
from ep_moe.kernels.triton_ops.blocks import padded_range
from ep_moe.kernels.triton_ops.runtime import follow_previous_kernel, launch


def route(
    logits: Tensor,
    selection_bias: Tensor | None,
    config: RouterConfig,
    top_k: int,
    mask: Tensor | None = None,
    given: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, experts = logits.shape
    ids = logits.new_empty(tokens, top_k, dtype=torch.int64)
    weights = logits.new_empty(tokens, top_k)
    load = ids.new_zeros(experts)
    groups = config.num_groups
    size = experts // groups
    block_groups = power_of_two(groups)
    block_size = power_of_two(size)
    block_t = max(2048 // (block_groups * block_size), 1)
    launch(
        _route,
        logits.device,
        (cdiv(tokens, block_t),),
        logits.contiguous(),
        selection_bias,
        mask,
        given,
        ids,
        weights,
        load,
        tokens,
        config.score,
        config.normalize,
        float(config.scale),
        top_k,
        config.top_groups,
        groups,
        size,
        block_t,
        block_groups,
        block_size,
    )
    return ids, weights, load


def route_backward(logits: Tensor, ids: Tensor, weights: Tensor, grad: Tensor, config: RouterConfig) -> Tensor:
    tokens, experts = logits.shape
    out = logits.new_empty(tokens, experts)
    block_t = max(2048 // power_of_two(experts), 1)
    launch(
        _route_backward,
        logits.device,
        (cdiv(tokens, block_t),),
        logits.contiguous(),
        ids,
        weights,
        grad.contiguous(),
        out,
        tokens,
        config.score,
        config.normalize,
        float(config.scale),
        ids.shape[1],
        experts,
        block_t,
    )
    return out


@triton.jit
def _log_softmax(x: tl.tensor) -> tl.tensor:
    """Multiples of 2**-36 add up exactly in fp64, so the layout that the compiler picks cannot change the sum."""
    x -= tl.max(x, 1, keep_dims=True)
    terms = tl.exp(x).to(tl.float64) + 65536.0 - 65536.0
    return x - tl.log(tl.sum(terms, 1, keep_dims=True).to(tl.float32))


@triton.jit
def _first_best(values: tl.tensor, index: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The lowest index of a maximum."""
    best = tl.max(values, AXIS, keep_dims=True)
    return tl.min(tl.where(values == best, index, 2**30), AXIS, keep_dims=True)


@triton.jit
def _open_groups(merit: tl.tensor, TOP_GROUPS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Which groups of `merit [tokens, groups, size]` have the highest sums of their best two."""
    member, group = tl.arange(0, merit.shape[2])[None, None, :], tl.arange(0, merit.shape[1])[None, :]
    strength = tl.max(merit, 2)
    if SIZE > 1:
        strength += tl.max(tl.where(member == _first_best(merit, member, 2), -float("inf"), merit), 2)
    is_open = tl.zeros(strength.shape, tl.int1)
    for _ in tl.static_range(TOP_GROUPS):
        is_open |= group == _first_best(tl.where(is_open, -float("inf"), strength), group, 1)
    return tl.broadcast_to(is_open[:, :, None], merit.shape)


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits: tl.tensor,
    selection_bias: tl.tensor,
    mask: tl.tensor,
    given: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    load: tl.tensor,
    tokens: tl.tensor,
    SCORE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    follow_previous_kernel()
    token = (tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
    lane = tl.arange(0, BLOCK_GROUPS * BLOCK_SIZE)[None, :]  # each group padded to a power of two
    expert = lane if SIZE == BLOCK_SIZE else lane // BLOCK_SIZE * SIZE + lane % BLOCK_SIZE
    real = (lane % BLOCK_SIZE < SIZE) & (lane < GROUPS * BLOCK_SIZE)
    logit = tl.load(logits + token * GROUPS * SIZE + expert, (token < tokens) & real, 0.0)
    logit = tl.where(real, logit, -float("inf"))
    if SCORE == "softmax":
        log_score = _log_softmax(logit)
    else:
        log_score = tl.where(logit > 0, 0.0, logit) - tl.log(1 + tl.exp(-tl.abs(logit)))

    merit = logit
    if selection_bias is not None or GROUPS > 1:
        merit = tl.exp(log_score)
    if selection_bias is not None:
        merit += tl.load(selection_bias + expert, real, 0.0)
    # Every real expert gets a finite merit, so that -inf can mean "not available".
    merit = tl.where(real, tl.clamp(tl.where(merit == merit, merit, 1e38), -1e38, 1e38), -float("inf"))
    if GROUPS > 1:
        is_open = _open_groups(merit.reshape(BLOCK_T, BLOCK_GROUPS, BLOCK_SIZE), TOP_GROUPS, SIZE)
        merit = tl.where(is_open.reshape(merit.shape), merit, -float("inf"))

    k = padded_range(TOP_K)[None, :]
    chosen = tl.zeros((BLOCK_T, k.shape[1]), tl.int32 if given is None else tl.int64)
    chosen_log_score = tl.full((BLOCK_T, k.shape[1]), -float("inf"), tl.float32)
    taken = tl.zeros(merit.shape, tl.int32)
    for step in tl.static_range(TOP_K):
        if given is None:
            best = _first_best(merit, tl.where(real, expert, 2**30), 1)
        else:
            best = tl.load(given + token * TOP_K + step, token < tokens, -1)
        if mask is not None:
            best = tl.where(tl.load(mask + token, token < tokens, 0) != 0, best, -1)
        hit = real & (expert == best)
        chosen = tl.where(k == step, best, chosen)
        best_log_score = tl.sum(tl.where(hit, log_score, 0.0), 1, keep_dims=True)
        chosen_log_score = tl.where(k == step, best_log_score, chosen_log_score)
        merit, taken = tl.where(hit, -float("inf"), merit), taken + hit.to(tl.int32)
    is_expert = (chosen >= 0) & (chosen < GROUPS * SIZE)
    if NORMALIZE:
        chosen_log_score = _log_softmax(tl.where(is_expert, chosen_log_score, -float("inf")))
    weight = tl.where(is_expert, tl.exp(chosen_log_score) * SCALE, 0.0)
    tl.store(ids + token * TOP_K + k, chosen, (token < tokens) & (k < TOP_K))
    tl.store(weights + token * TOP_K + k, weight, (token < tokens) & (k < TOP_K))
    count = tl.sum(tl.where(token < tokens, taken, 0), 0, keep_dims=True)
    tl.atomic_add(load + expert, count.to(tl.int64), real & (count > 0), sem="relaxed")


@triton.jit(do_not_specialize=["tokens"])
def _route_backward(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    SCORE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    follow_previous_kernel()
    token = (tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
    expert, present = padded_range(EXPERTS)[None, :], token < tokens
    by_log_score = tl.zeros((BLOCK_T, expert.shape[1]), tl.float32)
    spread_weights = by_log_score
    total = tl.zeros((BLOCK_T, 1), tl.float32)
    for k in tl.static_range(TOP_K):
        assignment = token * TOP_K + k
        hit, weight = expert == tl.load(ids + assignment, present, 0), tl.load(weights + assignment, present, 0.0)
        term = weight * tl.load(grad + assignment, present, 0.0)
        by_log_score += tl.where(hit, term, 0.0)
        spread_weights += tl.where(hit, weight, 0.0)
        total += term
    if NORMALIZE:
        by_log_score -= spread_weights * (total / SCALE)
    cell, inside = token * EXPERTS + expert, present & (expert < EXPERTS)
    if SCORE == "sigmoid":
        by_log_score *= tl.sigmoid(-tl.load(logits + cell, inside, 0.0))
    elif not NORMALIZE:
        logit = tl.where(expert < EXPERTS, tl.load(logits + cell, inside, 0.0), -float("inf"))
        by_log_score -= tl.exp(_log_softmax(logit)) * total
    tl.store(out + cell, by_log_score, inside)
