"""What the router decided in one call, and the auxiliary losses on it."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.config import require_kind


class Routing(NamedTuple):
    """The routing of one rank's tokens in one call."""

    ids: Tensor  # [T, K] -1 on padding, and where a capacity dropped the assignment
    weights: Tensor  # [T, K]
    logits: Tensor  # [T, E] -inf on padding
    load: Tensor  # [E] how often each expert was chosen, before any drop
    score: str  # This is as in `RouterConfig`

    def balance_loss(self, group: ProcessGroup | None = None) -> Tensor:
        """`E * sum(share of assignments * mean probability)` over experts: 1 when both are uniform.

        With a `group`, a collective: the mean of its ranks' results is then the loss of their joint batch.
        """
        logits, is_token = self._finite_logits()
        experts = logits.shape[1]
        scores = logits if self.score == "softmax" else torch.nn.functional.logsigmoid(logits)
        # A token may have fewer than K assignments, so the tokens are counted too.
        counts = torch.cat([self.load, is_token.sum(0)])
        ranks = 1
        if group is not None:
            require_kind("group", group, ProcessGroup)
            dist.all_reduce(counts, group=group)
            ranks = group.size()
        load = counts[:-1]
        assignments = load.sum().clamp(min=1).to(scores.dtype)
        tokens = counts[-1].clamp(min=1).to(scores.dtype)
        mean_probability = (scores.softmax(-1) * is_token).sum(0) * (ranks / tokens)
        return experts * (load / assignments * mean_probability).sum()

    def z_loss(self) -> Tensor:
        """The mean over tokens of `logsumexp(logits) ** 2`."""
        logits, is_token = self._finite_logits()
        return (logits.logsumexp(-1, keepdim=True).square() * is_token).sum() / is_token.sum().clamp(min=1)

    def _finite_logits(self) -> tuple[Tensor, Tensor]:
        """With zeros on padding, whose gradient would otherwise be NaN; and `[T, 1]`, which is False there."""
        is_token = ~self.logits.isneginf().all(1, keepdim=True)
        return self.logits.where(is_token, 0), is_token
