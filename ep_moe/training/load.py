"""Counting how often a model's routers choose each expert, whoever's routers they are, and the record of it."""

import functools
import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils.hooks import RemovableHandle

from ep_moe import files
from ep_moe.distributed.ranks import Ranks
from ep_moe.layer.ownership import expert_weights
from ep_moe.layer.shard import ExpertShard
from ep_moe.layout.placement import as_load
from ep_moe.routing.router import count
from ep_moe.training.state import named_shards

_VERSION = 1


class LoadMeter:
    """Counts every forward of the model's experts from now on, with no host sync. Build it on the final device.

    It leaves out the positions that a two-dimensional `attention_mask` marks as padding. With `needs_gradients`, it
    also leaves out a language model's calls under `no_grad`, such as those that generate.
    """

    def __init__(self, model: nn.Module, *, needs_gradients: bool = False) -> None:
        shards = named_shards(model)
        self._counts = {name: _counter(shard, shard.layout.num_experts + 1) for name, shard in shards.items()}
        self._calls = _Calls(_counter(next(iter(shards.values())), 1), needs_gradients)
        self._hooks = self._calls.follow(model, set(shards.values()))
        self._observers = {
            shard: functools.partial(self._calls.count_choices, self._counts[name]) for name, shard in shards.items()
        }
        for shard, observer in self._observers.items():
            shard.choice_observers += (observer,)

    def take(self, group: ProcessGroup | None = None) -> dict[str, Tensor]:
        """Each layer's load `[E]` since the last call, on the CPU. A collective: a sum over `group`, or all ranks."""
        return dict(zip(self._counts, _drain([counts[:-1] for counts in self._counts.values()], group), strict=True))

    def take_tokens(self, group: ProcessGroup | None = None) -> int:
        """As `take`, for the tokens of a language model: a module that takes `input_ids` and an `attention_mask`."""
        return int(_drain([self._calls.tokens], group)[0])

    def pause(self, is_paused: bool = True) -> None:
        """Count nothing until `pause(False)`."""
        self._calls.is_paused = is_paused

    def remove(self) -> None:
        """Take the meter's hooks off the model."""
        for hook in self._hooks:
            hook.remove()
        for shard, ours in self._observers.items():
            shard.choice_observers = tuple(observer for observer in shard.choice_observers if observer is not ours)


def reached_layers(loads: Mapping[str, Tensor]) -> list[Tensor]:
    """A layer that no token reached, such as a vision tower's in a batch of text, says nothing about its router."""
    return [load for load in loads.values() if load.any()]


def imbalance(loads: Collection[Tensor]) -> float:
    """The busiest expert's load over the mean load, averaged over the layers."""
    return sum(float(load.max() / load.double().mean()) for load in loads) / len(loads)


def _counter(shard: ExpertShard, size: int) -> Tensor:
    weight = next(iter(expert_weights(shard).values()))
    return torch.zeros(size, dtype=torch.int64, device=weight.device)


def _drain(counters: list[Tensor], group: ProcessGroup | None) -> tuple[Tensor, ...]:
    """Their sums over the ranks, on the CPU. They start again from zero."""
    total = torch.cat(counters)
    group = Ranks(group).group
    if group is not None:
        dist.all_reduce(total, group=group)
    torch._foreach_zero_(counters)
    return total.cpu().split([len(counter) for counter in counters])


class _Calls:
    """Follows the calls of the language model around the experts. It holds no module, since the modules hold it."""

    def __init__(self, tokens: Tensor, needs_gradients: bool) -> None:
        self.tokens = tokens
        self.is_paused = False
        self._needs_gradients = needs_gradients
        self._is_left_out = False
        self._padding: Tensor | None = None  # It is flat, and True on the running call's padding.

    def follow(self, model: nn.Module, shards: set[ExpertShard]) -> list[RemovableHandle]:
        around = (module for module in model.modules() if shards <= set(module.modules()))
        arguments = {module: list(inspect.signature(module.forward).parameters) for module in around}
        followed = [module for module, names in arguments.items() if {"input_ids", "attention_mask"} <= set(names)]
        hooks = []
        for module in followed:
            # A caller may skip the outer modules, so the innermost one counts the tokens.
            enter = functools.partial(self._enter, arguments[module], module is followed[-1])
            hooks.append(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.append(module.register_forward_hook(self._leave, always_call=True))
        return hooks

    def count_choices(self, counts: Tensor, ids: Tensor) -> None:
        if self.is_paused or self._is_left_out:
            return
        if self._padding is not None and self._padding.shape == ids.shape[:-1]:
            ids = ids.masked_fill(self._padding[:, None].to(ids.device), -1)
        ids = ids.flatten().long() % len(counts)  # An id of -1 or E means no expert, and lands in the extra entry.
        count(counts, torch.zeros_like(counts).index_add_(0, ids, torch.ones_like(ids)))

    def _enter(
        self, names: list[str], counts_tokens: bool, _: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]
    ) -> None:
        # The grad mode is read here, because reentrant checkpointing turns it off around a layer that does train.
        self._is_left_out = self._needs_gradients and not torch.is_grad_enabled()
        given = dict(zip(names, inputs, strict=False)) | named
        mask = given.get("attention_mask")
        tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        if tokens is None or self.is_paused or self._is_left_out:
            return
        if isinstance(mask, Tensor) and mask.dim() == 2:
            # The mask also covers the positions in the cache, which come first.
            self._padding = (mask[:, -tokens.shape[1] :] == 0).flatten()
        if counts_tokens:
            padding = 0 if self._padding is None else self._padding.sum().to(self.tokens.device)
            count(self.tokens, torch.full_like(self.tokens, tokens.shape[0] * tokens.shape[1]) - padding)

    def _leave(self, *_: object) -> None:
        self._is_left_out = False
        self._padding = None


def write_record(path: files.FilePath, loads: Mapping[str, Tensor]) -> None:
    files.write_json(path, _VERSION, "load", {name: load.tolist() for name, load in loads.items()})


def read_record(path: files.FilePath) -> dict[str, Tensor]:
    _, layers = files.read_json(path, _VERSION, ["load"])
    with files.blaming(path):
        if not isinstance(layers, dict) or not layers:
            raise ValueError("load must map each layer's name to a number for each expert")
        return {name: as_load(load, f"the load of {name}") for name, load in layers.items()}
