"""Counting how often a model's routers choose each expert, whoever's routers they are."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils.module_tracker import ModuleTracker

from ep_moe.layer.shard import expert_shards

_PASS = ModuleTracker()


class LoadMeter:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._counts: dict[str, Tensor] = {}
        for name, shard in expert_shards(model).items():
            assert shard.transport is not None
            self._counts[name] = torch.zeros(shard.transport.num_experts + 1, dtype=torch.int64, device=device)
            shard.register_forward_pre_hook(functools.partial(_count, self._counts[name]))

    def take(self, group: ProcessGroup) -> dict[str, Tensor]:
        """Each layer's load `[E]` on all ranks since the last call, on the CPU. A collective."""
        total = torch.cat([counts[:-1] for counts in self._counts.values()])
        dist.all_reduce(total, group=group)
        torch._foreach_zero_(list(self._counts.values()))
        layers = total.cpu().split([len(counts) - 1 for counts in self._counts.values()])
        return dict(zip(self._counts, layers, strict=True))


def _count(counts: Tensor, _: nn.Module, inputs: tuple[Any, ...]) -> None:
    if not _PASS.is_bw:  # a recomputation
        ids = inputs[1].flatten().long() % len(counts)  # "no expert", as -1 or E, lands in the extra entry
        counts.index_add_(0, ids, torch.ones_like(ids))
