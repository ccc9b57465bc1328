"""Making any optimizer fit for an engine whose ranks hold different experts."""

import gc
import re
from collections import defaultdict
from typing import Any

from deepspeed.moe.utils import is_moe_param, split_params_into_different_moe_groups_for_optimizer
from deepspeed.runtime.utils import get_norm_with_moe_layers
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ep_moe.integrations.subclassing import overrides

_PER_GROUP = re.compile("lr|mom")  # a scheduler's lists of rates and momenta


def separate_experts(optimizer: Optimizer, scheduler: object) -> None:
    """Give the experts parameter groups of their own, which is how DeepSpeed's optimizers tell them apart.

    Every scheduler of `optimizer` treats a new group as the one that it came from.
    """
    old = optimizer.param_groups[:]
    new = [(origin, part) for origin, group in enumerate(old) for part in _split(group)]
    optimizer.param_groups[:] = [part for _, part in new]
    # The engine knows only of `scheduler`, not of those inside it, nor of those that the user steps.
    others = [s for s in gc.get_objects() if issubclass(type(s), LRScheduler) and vars(s).get("optimizer") is optimizer]
    for settings in (getattr(each, "__dict__", {}) for each in {scheduler, *others}):
        for name, values in settings.items():
            if _PER_GROUP.search(name) and isinstance(values, list) and len(values) == len(old):
                settings[name] = [values[origin] for origin, _ in new]


def _split(group: dict[str, Any]) -> list[dict[str, Any]]:
    """Leaves out a group with nothing to train, on which ZeRO fails."""
    parts = [group]
    if not group.get("moe"):
        group.setdefault("name", "dense-params")
        parts = split_params_into_different_moe_groups_for_optimizer(group)
    return [part for part in parts if any(parameter.requires_grad for parameter in part["params"])]


class CountingExperts:
    """For DeepSpeed's 16-bit optimizer at ZeRO 0, which leaves the experts out of the norm that it clips by."""

    @overrides
    def unscale_and_clip_grads(self: Any, total_norm: float, apply_scale: bool = True) -> float:
        gradients = defaultdict(list)
        for weight in (weight for group in self.fp16_groups for weight in group):
            if is_moe_param(weight) and weight.grad is not None:
                gradients[weight.group_name].append(weight.grad)
        self._global_grad_norm = get_norm_with_moe_layers(total_norm, self.mpu, gradients)
        return super().unscale_and_clip_grads(self._global_grad_norm, apply_scale)  # type: ignore[misc]
