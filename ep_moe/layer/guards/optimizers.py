"""Noticing the optimizers that hold experts, through torch's hooks on every optimizer's step."""

import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ep_moe.layer.guards.guarded import GuardedExperts
from ep_moe.layer.guards.probes import optimizer_mixes_experts
from ep_moe.layer.guards.shares import ExpertShare, experts_in, own_part
from ep_moe.layer.ownership import local_tensors

_lock = threading.Lock()  # Simulated ranks are threads.
_shards: "weakref.WeakSet[GuardedExperts]" = weakref.WeakSet()
_held: "weakref.WeakKeyDictionary[Optimizer, _HeldExperts]" = weakref.WeakKeyDictionary()


def watch_optimizers_of(shard: GuardedExperts) -> None:
    with _lock:
        _install_hooks()
        _shards.add(shard)


def optimizers_of(shard: GuardedExperts) -> list[Optimizer]:
    """Those that have been noticed to hold some of its weights, in the order in which they were."""
    with _lock:
        return [optimizer for optimizer, held in _held.items() if shard in held.weights]


def notice(optimizer: Optimizer) -> "_HeldExperts":
    """From now on, its `state_dict` gives the experts' state as shares. A step does this by itself."""
    with _lock:
        held = _held.get(optimizer)
        if held is None:
            held = _held[optimizer] = _HeldExperts()
    held.refresh(optimizer)
    return held


class _HeldExperts:
    """One optimizer's parameters that hold experts, by their module and their name in it."""

    def __init__(self) -> None:
        self.weights: weakref.WeakKeyDictionary[GuardedExperts, dict[str, Tensor]] = weakref.WeakKeyDictionary()
        self.is_checked = False
        self._has_hooks = False
        self._parameter_count = -1

    def refresh(self, optimizer: Optimizer) -> None:
        count = sum(len(group["params"]) for group in optimizer.param_groups)
        if count == self._parameter_count:
            return
        parameters = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        with _lock:
            shards = list(_shards)
        for shard in shards:
            around = shard if shard.wrapper is None else shard.wrapper
            if shard.is_split and not parameters.isdisjoint(around.parameters()):
                weights = {name: weight for name, weight in local_tensors(shard).items() if weight in parameters}
                if weights:
                    self.weights[shard] = weights
        if self.weights and not self._has_hooks:
            optimizer.register_state_dict_post_hook(self._mark_shares)
            self._has_hooks = True
        self._parameter_count = count
        self.is_checked = False

    def __iter__(self) -> Iterator[tuple[GuardedExperts, Tensor]]:
        return ((shard, weight) for shard, weights in self.weights.items() for weight in weights.values())

    def _mark_shares(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        numbers = {
            parameter: number
            for group, packed in zip(optimizer.param_groups, saved["param_groups"], strict=True)
            for parameter, number in zip(group["params"], packed["params"], strict=True)
        }
        for shard, weight in self:
            if shard.marks_shares and numbers[weight] in saved["state"]:
                # A new dictionary, since torch hands out the live one.
                saved["state"][numbers[weight]] = {
                    field: ExpertShare.of(value, shard.holding) if _is_array(value) else value
                    for field, value in saved["state"][numbers[weight]].items()
                }

    def take_own_parts(self, optimizer: Optimizer) -> None:
        """Turn loaded shares into plain tensors. Not in a hook on loading, which some optimizers do not call."""
        for shard, weight in self:
            state = optimizer.state.get(weight, {})
            for field, value in state.items():
                if isinstance(value, Tensor) and experts_in(value) is not None:
                    state[field] = own_part(f"the optimizer's {field}", value, shard.holding)


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling():
        return
    held = notice(optimizer)
    held.take_own_parts(optimizer)
    if not held.is_checked:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        _require_fit(optimizer, held, takes_closure=closure is not None)
        held.is_checked = True
    for shard, weights in held.weights.items():
        shard.audit.note_step(weights)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    for shard, weights in notice(optimizer).weights.items():
        if shard.is_audited:
            shard.audit.watch_backward(weights)


def _require_fit(optimizer: Optimizer, held: _HeldExperts, takes_closure: bool) -> None:
    trained = {weight: shard for shard, weight in held if shard.is_audited and weight.requires_grad}
    if not trained or getattr(optimizer, "knows_experts", False):
        return
    name = type(optimizer).__name__
    groups = [value for value in vars(optimizer).values() if isinstance(value, ProcessGroup)]
    if any(_overlap(group, shard.holding.group) for group in groups for shard in set(trained.values())):
        raise NotImplementedError(
            f"{name} works across ranks that hold different experts, and would mix them; give it the dense weights "
            "alone, and the experts an optimizer of their own"
        )
    # An optimizer that wraps another leaves the arithmetic to it, and that one is checked at its own step.
    is_wrapper = any(isinstance(value, Optimizer) for value in vars(optimizer).values())
    if not is_wrapper and optimizer_mixes_experts(optimizer, trained, takes_closure):
        raise NotImplementedError(
            f"{name} takes statistics over all of a rank's experts together, so its steps would depend on the number "
            "of ranks; give the experts an optimizer that treats each apart, such as AdamW"
        )


def _overlap(first: ProcessGroup, second: ProcessGroup) -> bool:
    """Whether the groups share a rank other than this one."""
    return len(set(dist.get_process_group_ranks(first)) & set(dist.get_process_group_ranks(second))) > 1
