"""From logits to each token's experts and weights."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ep_moe.config import RouterConfig


def route(
    logits: Tensor, selection_bias: Tensor | None, config: RouterConfig, top_k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns int64 `ids [T, K]`, best first; `weights [T, K]`; and how often each expert was chosen, `[E]`.

    Among equals the lowest expert wins. A token with NaN logits gets valid ids and NaN weights.
    """
    log_scores = logits.log_softmax(-1) if config.score == "softmax" else logsigmoid(logits)
    merit = logits  # orders the experts as the scores do, and does not underflow
    if selection_bias is not None or config.num_groups > 1:
        merit = log_scores.exp() if selection_bias is None else log_scores.exp() + selection_bias
    if config.num_groups > 1:
        groups = merit.unflatten(1, (config.num_groups, -1))
        strength = groups.topk(min(2, groups.shape[2])).values.sum(-1)
        closed = torch.ones_like(strength, dtype=torch.bool).scatter_(1, _best(strength, config.top_groups), False)
        merit = groups.masked_fill(closed[..., None], -math.inf).flatten(1)
    ids = _best(merit, top_k)
    chosen = log_scores.gather(1, ids)
    weights = chosen.softmax(-1) if config.normalize else chosen.exp()
    return ids, weights * config.scale, torch.bincount(ids.flatten(), minlength=logits.shape[1])


def route_backward(logits: Tensor, ids: Tensor, weights: Tensor, grad: Tensor, config: RouterConfig) -> Tensor:
    """The gradient of the logits, from that of the weights."""
    by_log_score = grad * weights
    total = by_log_score.sum(-1, keepdim=True)
    if config.normalize:
        by_log_score = by_log_score - weights * (total / config.scale)
    spread = torch.zeros_like(logits).scatter_(1, ids, by_log_score)
    if config.score == "sigmoid":
        return spread * torch.sigmoid(-logits)
    return spread if config.normalize else spread - logits.softmax(-1) * total


def _best(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)[:, :count].contiguous()
