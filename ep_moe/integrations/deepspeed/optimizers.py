"""Making any optimizer fit for an engine whose ranks hold different experts.

DeepSpeed's optimizers tell the experts apart by parameter groups of their own, so the user's groups must be split.
A scheduler that was built earlier keeps a list with one rate for each of the old groups. If the engine was given that
scheduler, `separate_experts` lengthens its lists. If the user steps it, we cannot reach it, so the engine gets a
`split_copy` of the optimizer, and the scheduler goes on seeing the groups that it knows.
"""

import re
from collections import UserDict, defaultdict
from typing import Any

from deepspeed.moe.utils import is_moe_param, split_params_into_different_moe_groups_for_optimizer
from deepspeed.runtime.utils import get_norm_with_moe_layers
from torch.optim import Optimizer

from ep_moe.integrations.subclassing import overrides

Group = dict[str, Any]
_PER_GROUP = re.compile("lr|mom")  # These are in the names of a scheduler's lists of rates and momenta.


def separate_experts(optimizer: Optimizer, scheduler: object = None) -> list[int]:
    """Give the experts parameter groups of their own. Returns the number of the old group that each new one came from.

    `scheduler`, and the schedulers inside it, treat a new group as they did the old one.
    """
    old_count = len(optimizer.param_groups)
    origins = []
    groups = []
    for origin, group in enumerate(optimizer.param_groups):
        for part in _split(group):
            origins.append(origin)
            groups.append(part)
    optimizer.param_groups[:] = groups

    for each in _schedulers_in(scheduler):
        for name, values in vars(each).items():
            if _is_per_group(name, values, old_count):
                vars(each)[name] = [values[origin] for origin in origins]
    return origins


def regrouped(state: Any, old_count: int, origins: list[int], name: str = "") -> Any:
    """A scheduler's `state_dict` for `old_count` groups, as one for the groups that came from these `origins`."""
    if _is_per_group(name, state, old_count):
        return [state[origin] for origin in origins]
    if isinstance(state, dict):
        return {key: regrouped(value, old_count, origins, str(key)) for key, value in state.items()}
    if isinstance(state, list):
        return [regrouped(value, old_count, origins) for value in state]
    return state


def _is_per_group(name: str, values: object, count: int) -> bool:
    return bool(_PER_GROUP.search(name)) and isinstance(values, list) and len(values) == count


def has_unseen_scheduler(optimizer: Optimizer, scheduler: object) -> bool:
    """Whether a scheduler other than the engine's has been built on `optimizer`. torch's leave a mark in each group."""
    return not _schedulers_in(scheduler) and any("initial_lr" in group for group in optimizer.param_groups)


def split_copy(optimizer: Optimizer) -> Optimizer:
    """An optimizer with the same state, whose experts have groups of their own. It takes the steps from now on.

    The groups of `optimizer` become views of the copy's, so a rate that is set on them takes effect.
    """
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer))
    vars(copy).pop("step", None)  # A scheduler's wrapper would step the original.
    copy.param_groups = [dict(group) for group in optimizer.param_groups]
    origins = separate_experts(copy)

    views: list[Any] = []
    for number, group in enumerate(optimizer.param_groups):
        parts = [part for part, origin in enumerate(origins) if origin == number]
        views.append(_GroupView(group, copy, parts) if parts else group)
    optimizer.param_groups = views
    vars(optimizer).update(state_dict=copy.state_dict, load_state_dict=copy.load_state_dict)
    vars(optimizer).update(_opt_called=True)  # Otherwise the scheduler warns that it was stepped first.
    return copy


class _GroupView(UserDict[str, Any]):
    """One of the user's groups, whose settings live in the groups number `parts` of the `split` optimizer.

    It goes by their numbers, because loading a checkpoint replaces the groups.
    """

    def __init__(self, group: Group, split: Optimizer, parts: list[int]) -> None:
        self.data = group
        self._split = split
        self._parts = parts

    def __getitem__(self, key: str) -> Any:
        if key in ("params", "name"):
            return self.data[key]
        return self._split.param_groups[self._parts[0]][key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.data[key] = value
        if key not in ("params", "name"):
            for part in self._parts:
                self._split.param_groups[part][key] = value


def _split(group: Group) -> list[Group]:
    """Leaves out a group with nothing to train, on which ZeRO fails."""
    parts = [group]
    if not group.get("moe"):
        group.setdefault("name", "dense-params")
        parts = split_params_into_different_moe_groups_for_optimizer(group)
    return [part for part in parts if any(parameter.requires_grad for parameter in part["params"])]


def _schedulers_in(scheduler: object) -> list[object]:
    """`scheduler` and those that it holds, as `SequentialLR` does. A function that will build one gives none."""
    found: dict[int, object] = {}
    waiting = [scheduler]
    while waiting:
        value = waiting.pop()
        if isinstance(value, (list, tuple)):
            waiting += value
        elif _is_scheduler(value) and id(value) not in found:
            found[id(value)] = value
            waiting += vars(value).values()
    return list(found.values())


def _is_scheduler(value: object) -> bool:
    """DeepSpeed's own schedulers have no base class."""
    return hasattr(value, "step") and hasattr(value, "__dict__") and not hasattr(value, "param_groups")


class CountingExperts:
    """For DeepSpeed's 16-bit optimizer at ZeRO 0, which leaves the experts out of the norm that it clips by."""

    @overrides
    def unscale_and_clip_grads(self: Any, total_norm: float, apply_scale: bool = True) -> float:
        gradients = defaultdict(list)
        for group in self.fp16_groups:
            for weight in group:
                if is_moe_param(weight) and weight.grad is not None:
                    gradients[weight.group_name].append(weight.grad)
        self._global_grad_norm = get_norm_with_moe_layers(total_norm, self.mpu, gradients)
        return super().unscale_and_clip_grads(self._global_grad_norm, apply_scale)  # type: ignore[misc]
