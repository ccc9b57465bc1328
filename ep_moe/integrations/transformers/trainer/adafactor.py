"""transformers' Adafactor, with the root mean square of an experts' tensor taken over the experts of all ranks."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers.optimization import Adafactor

from ep_moe.integrations.subclassing import overrides, overriding, require_overridden
from ep_moe.layer.model import expert_parameters
from ep_moe.layout.expert_layout import ExpertLayout


class SpreadAdafactor(Adafactor):
    """Takes Adafactor's arguments, and the model. Its steps equal one process's, and are collectives."""

    knows_experts = True

    def __init__(self, params: Any, *args: Any, spread_model: nn.Module, **kwargs: Any) -> None:
        require_overridden(SpreadAdafactor, Adafactor)
        super().__init__(params, *args, **kwargs)
        self._experts = expert_parameters(spread_model)
        self._layout: ExpertLayout | None = None  # Of the parameter that is being updated.
        for name, parameter in spread_model.named_parameters():
            if parameter in self._experts and parameter.requires_grad and parameter.dim() < 3:
                raise NotImplementedError(
                    f"Adafactor would factor the moments of {name} across experts; freeze it, or use another optimizer"
                )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        # One parameter at a time, since Adafactor does not tell `_rms` whose tensor it has.
        for group in self.param_groups:
            for parameter in group["params"]:
                alone = [group | {"params": [parameter]}]
                with overriding(self, param_groups=alone, _layout=self._experts.get(parameter)):
                    _plain_step(self)
        return loss

    @overrides
    def _rms(self, tensor: Tensor) -> Tensor:
        if self._layout is None:
            return super()._rms(tensor)
        is_first_copy = self._layout.slots.tables(tensor.device).is_first_copy
        squares = (tensor.square().flatten(1).sum(1) * is_first_copy).sum()
        dist.all_reduce(squares, group=self._layout.group)
        return (squares / (self._layout.num_experts * tensor.shape[1:].numel())).sqrt()


@torch.no_grad()
def _plain_step(optimizer: Optimizer) -> None:
    """Adafactor's own step, without the wrapper in which torch runs the hooks of a whole step."""
    inspect.unwrap(Adafactor.step)(optimizer)
