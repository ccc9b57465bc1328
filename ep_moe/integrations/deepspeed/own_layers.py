"""Showing our expert modules to `deepspeed.initialize` as MoE layers of its own kind."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE as NativeMoE
from deepspeed.utils import groups
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ep_moe.integrations.deepspeed.engine import EngineShard
from ep_moe.integrations.subclassing import extend_class
from ep_moe.layer.model import require_expert_shards
from ep_moe.layer.ownership import expert_tensors
from ep_moe.layer.shard import DataParallel

Model = TypeVar("Model", bound=nn.Module)
# Under an MoE layer, the engine can save only the keys that have this in them.
_PER_EXPERT = "deepspeed_moe.experts.deepspeed_experts"


def expert_group(ep_size: int) -> ProcessGroup:
    """DeepSpeed's expert-parallel group of that size. A collective, after `deepspeed.init_distributed`."""
    if not dist.is_initialized():
        raise RuntimeError("call deepspeed.init_distributed() first")
    if ep_size < 1 or dist.get_world_size() % ep_size:
        raise ValueError(f"ep_size ({ep_size}) must divide the {dist.get_world_size()} ranks")
    return _engine_group(ep_size, data_first=False)


def prepare(model: Model) -> Model:
    """Ready a model whose experts are spread over an `expert_group` for `deepspeed.initialize`, at ZeRO 0 to 2.

    In place; returns the model. The engine then reduces, clips, saves and loads the experts as it does its own. The
    layers keep the options that they were built with, such as `precision`.
    """
    for name, shard in require_expert_shards(model).items():
        if shard.wrapper is not None:
            raise NotImplementedError(
                f"DeepSpeed would save one rank's part of {name}'s adapter; use DDP or FSDP2, or else our Trainer or "
                "Accelerator, which save it themselves"
            )
    pose_as_native(model)
    return model


def pose_as_native(model: nn.Module) -> None:
    """`prepare` for a caller that does not use the engine's own checkpoints, and so may have adapters."""
    require_preparable(model)
    for shard in require_expert_shards(model).values():
        if not isinstance(shard, EngineShard):
            extend_class(shard, _PreparedShard, NativeMoE).pose_as_native()


def require_preparable(model: nn.Module) -> None:
    for name, shard in require_expert_shards(model).items():
        layout = shard.layout
        if layout.group is None:
            raise ValueError(f"{name} has no group; build it with expert_group(ep_size), even for a size of 1")
        layout.require_default_placement("DeepSpeed")
        if layout.num_experts % layout.world_size:
            raise ValueError(
                f"DeepSpeed needs equal shares, but {layout.world_size} ranks hold the {layout.num_experts} experts "
                f"of {name}"
            )


def _engine_group(ep_size: int, data_first: bool) -> ProcessGroup:
    name = f"ep_size_{ep_size}"
    if name not in groups._get_expert_parallel_group_dict():
        groups._create_expert_and_data_parallel(ep_size, use_data_before_expert_parallel_=data_first)
    return groups._get_expert_parallel_group(name)


class _PreparedShard(EngineShard):
    def pose_as_native(self) -> None:
        self.tag()
        self.num_experts = self.layout.num_experts
        self.num_local_experts = len(self.layout.local_experts)
        self.register_state_dict_post_hook(_split_by_expert)
        self.register_load_state_dict_pre_hook(_stack_experts)

    def set_deepspeed_parallelism(self, data_first: Any = False, *_: object) -> None:
        super().set_deepspeed_parallelism()
        theirs = dist.get_process_group_ranks(_engine_group(self.ep_size, data_first))
        ours = self.layout.global_ranks
        if theirs != ours:
            raise ValueError(f"the experts are spread over the ranks {ours}, but DeepSpeed's group has {theirs}")
        self.data_parallel = DataParallel((groups._get_expert_data_parallel_group(self.expert_group_name),))


def _split_by_expert(shard: _PreparedShard, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    """Each expert gets keys of its own. Dense state travels with a rank's first expert."""
    stacked = expert_tensors(shard)
    for key in [key for key in state if key.startswith(prefix)]:
        name = key.removeprefix(prefix)
        tensor = state.pop(key)
        for local, piece in enumerate(tensor.unbind() if name in stacked else [tensor]):
            state[f"{prefix}{_PER_EXPERT}.{local}.{name}"] = piece


def _stack_experts(shard: _PreparedShard, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    stacked = expert_tensors(shard)
    first = f"{prefix}{_PER_EXPERT}.0."
    for name in [key.removeprefix(first) for key in state if key.startswith(first)]:
        keys = [f"{prefix}{_PER_EXPERT}.{local}.{name}" for local in range(shard.num_local_experts)]
        pieces = [state.pop(key) for key in keys if key in state]
        state[prefix + name] = torch.stack(pieces) if name in stacked else pieces[0]
