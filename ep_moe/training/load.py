"""Counting how often a model's routers choose each expert, whoever's routers they are, and the record of it."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ep_moe import files
from ep_moe.distributed.ranks import Ranks
from ep_moe.layer.ownership import expert_weights
from ep_moe.layout.placement import as_load
from ep_moe.routing.router import count
from ep_moe.training.state import named_shards

_VERSION = 1


class LoadMeter:
    """Counts every forward of the model's experts from now on, with no host sync. Build it on the final device.

    It leaves out the positions that a two-dimensional `attention_mask` marks as padding.
    """

    def __init__(self, model: nn.Module) -> None:
        self._counts: dict[str, Tensor] = {}
        shards = named_shards(model)
        padding = _Padding(model, set(shards.values()))
        for name, shard in shards.items():
            weight = next(iter(expert_weights(shard).values()))
            self._counts[name] = torch.zeros(shard.layout.num_experts + 1, dtype=torch.int64, device=weight.device)
            shard.choice_observers += (functools.partial(_count, self._counts[name], padding),)

    def take(self, group: ProcessGroup | None = None) -> dict[str, Tensor]:
        """Each layer's load `[E]` since the last call, on the CPU. A collective: a sum over `group`, or all ranks."""
        total = torch.cat([counts[:-1] for counts in self._counts.values()])
        group = Ranks(group).group
        if group is not None:
            dist.all_reduce(total, group=group)
        torch._foreach_zero_(list(self._counts.values()))
        layers = total.cpu().split([len(counts) - 1 for counts in self._counts.values()])
        return dict(zip(self._counts, layers, strict=True))


class _Padding:
    """Follows the calls of the modules around the experts that take an `attention_mask`."""

    def __init__(self, model: nn.Module, shards: set[nn.Module]) -> None:
        self.mask: Tensor | None = None  # It is flat, and True on the running call's padding.
        for module in model.modules():
            names = list(inspect.signature(module.forward).parameters) if shards <= set(module.modules()) else []
            if "attention_mask" in names and "input_ids" in names:
                module.register_forward_pre_hook(functools.partial(self._enter, names), with_kwargs=True)
                module.register_forward_hook(self._leave, always_call=True)

    def _enter(self, names: list[str], _: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> None:
        given = dict(zip(names, inputs, strict=False)) | named
        mask = given.get("attention_mask")
        tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        if isinstance(mask, Tensor) and mask.dim() == 2 and tokens is not None:
            # The mask also covers the positions in the cache, which come first.
            self.mask = (mask[:, -tokens.shape[1] :] == 0).flatten()

    def _leave(self, *_: object) -> None:
        self.mask = None


def _count(counts: Tensor, padding: _Padding, ids: Tensor) -> None:
    if padding.mask is not None and padding.mask.shape == ids.shape[:-1]:
        ids = ids.masked_fill(padding.mask[:, None].to(ids.device), -1)
    ids = ids.flatten().long() % len(counts)  # An id of -1 or E means no expert, and lands in the extra entry.
    count(counts, torch.zeros_like(counts).index_add_(0, ids, torch.ones_like(ids)))


def write_record(path: files.FilePath, loads: Mapping[str, Tensor]) -> None:
    files.write_json(path, _VERSION, "load", {name: load.tolist() for name, load in loads.items()})


def read_record(path: files.FilePath) -> dict[str, Tensor]:
    _, layers = files.read_json(path, _VERSION, ["load"])
    with files.blaming(path):
        if not isinstance(layers, dict) or not layers:
            raise ValueError("load must map each layer's name to a number for each expert")
        return {name: as_load(load, f"the load of {name}") for name, load in layers.items()}
