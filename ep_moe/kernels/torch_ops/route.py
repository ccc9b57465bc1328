"""From logits to each token's experts and weights."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ep_moe.config import RouterConfig


def route(
    logits: Tensor,
    selection_bias: Tensor | None,
    config: RouterConfig,
    top_k: int,
    mask: Tensor | None = None,
    given: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns int64 `ids [T, K]`, best first; `weights [T, K]`; and how often each expert was chosen, `[E]`.

    Among equals the lowest expert wins. A token with NaN logits gets valid ids and NaN weights. `given` ids replace the
    choice, and a token that `mask [T]` leaves out gets -1. An id that names no expert has weight 0, and is not counted.
    """
    log_scores = logits.log_softmax(-1) if config.score == "softmax" else logsigmoid(logits)
    ids = _choose(logits, log_scores, selection_bias, config, top_k) if given is None else given.clone()
    ids = ids if mask is None else ids.masked_fill(~mask[:, None], -1)
    is_absent = (ids < 0) | (ids >= logits.shape[1])
    chosen = log_scores.gather(1, ids.masked_fill(is_absent, 0)).masked_fill(is_absent, -math.inf)
    weights = (chosen.softmax(-1) if config.normalize else chosen.exp()).masked_fill(is_absent, 0)
    return ids, weights * config.scale, torch.bincount(ids[~is_absent], minlength=logits.shape[1])


def _choose(
    logits: Tensor, log_scores: Tensor, selection_bias: Tensor | None, config: RouterConfig, top_k: int
) -> Tensor:
    merit = logits  # The logits order the experts as the scores do, and do not underflow.
    if selection_bias is not None or config.num_groups > 1:
        merit = log_scores.exp() if selection_bias is None else log_scores.exp() + selection_bias
    if config.num_groups > 1:
        groups = merit.unflatten(1, (config.num_groups, -1))
        strength = groups.topk(min(2, groups.shape[2])).values.sum(-1)
        closed = torch.ones_like(strength, dtype=torch.bool).scatter_(1, _best(strength, config.top_groups), False)
        merit = groups.masked_fill(closed[..., None], -math.inf).flatten(1)
    return _best(merit, top_k)


def route_backward(logits: Tensor, ids: Tensor, weights: Tensor, grad: Tensor, config: RouterConfig) -> Tensor:
    """The gradient of the logits, from that of the weights."""
    by_log_score = grad * weights
    total = by_log_score.sum(-1, keepdim=True)
    if config.normalize:
        by_log_score = by_log_score - weights * (total / config.scale)
    spread = torch.zeros_like(logits).scatter_add_(1, ids.clamp(min=0), by_log_score)
    if config.score == "sigmoid":
        return spread * torch.sigmoid(-logits)
    return spread if config.normalize else spread - logits.softmax(-1) * total


def _best(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)[:, :count].contiguous()
