"""The routers' auxiliary loss over the batch of all ranks, as one process would compute it.

transformers takes it over one rank's tokens, and its Trainer may then multiply it by the number of ranks.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import TrainingArguments
from transformers.models.mixtral import modeling_mixtral

from ep_moe.integrations.subclassing import overriding

_FUNCTION = "load_balancing_loss_func"  # Each family's module has a copy, and TRL calls Mixtral's.


class JointBalanceLoss:
    """Every rank gets the joint value. The mean of the ranks' gradients is its gradient."""

    def __init__(self, model: nn.Module, args: TrainingArguments) -> None:
        self._model = model
        self._args = args
        modules = {sys.modules.get(kind.__module__) for part in model.modules() for kind in type(part).__mro__}
        self._modules = [
            module
            for module in modules | {modeling_mixtral}
            if args.world_size > 1 and hasattr(module, _FUNCTION) and _is_the_usual(getattr(module, _FUNCTION))
        ]

    @contextmanager
    def applied(self, has_real_tokens: bool = True, weight: float = 1.0) -> Iterator[None]:
        """A rank without real tokens holds only repeated samples. `weight` multiplies the loss."""
        factor = weight

        def before_model(_: nn.Module, __: object, kwargs: dict[str, Any]) -> None:
            # With a count of all ranks' tokens, the model's loss is one rank's term of a sum.
            nonlocal factor
            is_term = self._args.average_tokens_across_devices and kwargs.get("num_items_in_batch") is not None
            factor = weight / self._args.world_size if is_term else weight

        def joint(gate_logits: Any, num_experts: int, top_k: int = 2, attention_mask: Tensor | None = None) -> Any:
            if not isinstance(gate_logits, tuple):
                return 0
            return factor * _joint_loss(_sums(gate_logits, top_k, attention_mask), has_real_tokens, top_k)

        with ExitStack() as stack:
            stack.enter_context(self._model.register_forward_pre_hook(before_model, with_kwargs=True))
            for module in self._modules:
                stack.enter_context(overriding(module, **{_FUNCTION: joint}))
            yield


def _sums(layers: Sequence[Tensor], top_k: int, mask: Tensor | None) -> Tensor:
    """`[2, E]`: how often each expert was chosen, and the sum of its probabilities, over all layers and tokens."""
    device = layers[0].device
    is_token = layers[0].new_ones(len(layers[0]), 1) if mask is None else mask.reshape(-1, 1).to(device)
    total = torch.zeros(2, layers[0].shape[-1], device=device)
    for logits in layers:
        probabilities = logits.to(device).softmax(-1)
        is_chosen = torch.zeros_like(probabilities).scatter(1, probabilities.topk(top_k).indices, 1)
        total = total + torch.stack([(values.float() * is_token).sum(0) for values in (is_chosen, probabilities)])
    return total


def _loss(chosen: Tensor, probabilities: Tensor, top_k: int) -> Tensor:
    rows = (chosen.sum() / top_k).clamp(min=1)
    return len(chosen) * (chosen / rows * probabilities / rows).sum()


def _joint_loss(sums: Tensor, has_real_tokens: bool, top_k: int) -> Tensor:
    mine = sums * has_real_tokens
    everyones = torch.cat([mine.detach().flatten(), mine.new_full((1,), has_real_tokens)])
    dist.all_reduce(everyones)
    chosen, probabilities = everyones[:-1].view_as(sums)
    real_ranks = everyones[-1]
    # The second term is zero, and carries this rank's part of the gradient.
    return _loss(chosen, probabilities + real_ranks * (mine[1] - mine[1].detach()), top_k)


@functools.cache
def _is_the_usual(function: Callable[..., Any]) -> bool:
    """A family with a formula of its own keeps it, over each rank's tokens."""
    logits = tuple(torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0), device="cpu"))
    mask = torch.tensor([[1, 1, 0], [1, 1, 1]], device="cpu")
    try:
        theirs = function(logits, 4, 2, mask)
    except TypeError:
        return False
    chosen, probabilities = _sums(logits, 2, mask)
    return torch.allclose(theirs, _loss(chosen, probabilities, 2))
