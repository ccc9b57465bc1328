"""Finding the experts of a whole model."""

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ep_moe.config import require_kind
from ep_moe.dtensors import is_dtensor
from ep_moe.layer.ownership import expert_tensors, expert_weights
from ep_moe.layer.shard import ExpertShard
from ep_moe.layout.expert_layout import ExpertLayout


def require_module(model: object) -> None:
    """torch's own tools take `model.parameters()` in this place."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"pass the model, which says where its experts are, not a {type(model).__name__}")


def expert_shards(model: nn.Module) -> dict[str, ExpertShard]:
    return {name: module for name, module in model.named_modules() if isinstance(module, ExpertShard)}


def expert_stacks(model: nn.Module) -> list[nn.ModuleList]:
    """The lists of blocks that hold experts."""
    return [part for part in model.modules() if isinstance(part, nn.ModuleList) and expert_shards(part)]


def require_expert_shards(model: nn.Module) -> dict[str, ExpertShard]:
    shards = expert_shards(model)
    if not shards:
        raise ValueError(f"{type(model).__name__} has no ep_moe experts; parallelize it first")
    return shards


def require_pipeline_group(model: nn.Module, group: object) -> None:
    if group is not None:
        require_kind("pipeline_group", group, ProcessGroup)
    elif any(shard.is_in_pipeline for shard in expert_shards(model).values()):
        raise ValueError("the model is one stage of a pipeline, so pass the stages' ranks as pipeline_group")


def require_all_experts(model: nn.Module, group: ProcessGroup | None) -> None:
    """Raise unless the ranks of `group` hold all of the model's experts between them."""
    members = set() if group is None else set(dist.get_process_group_ranks(group))
    for name, shard in expert_shards(model).items():
        if shard.is_split and not members >= set(shard.layout.global_ranks):
            raise ValueError(f"the group lacks some of the ranks that hold {name}")


def expert_parameters(model: nn.Module) -> dict[Tensor, ExpertLayout]:
    """The parameters and buffers that differ from rank to rank, each with the layout that says how."""
    require_module(model)
    return {
        tensor: shard.layout
        for shard in expert_shards(model).values()
        if shard.layout.group is not None
        for tensor in expert_tensors(shard).values()
    }


def parameters_elsewhere(model: nn.Module, only_trainable: bool = False) -> int:
    """What a sum over this rank's parameters lacks of the whole model's count. Replicas count against it."""
    return sum(
        (shard.layout.num_experts - len(weight)) * weight.shape[1:].numel()
        for shard in expert_shards(model).values()
        if shard.layout.group is not None
        for weight in expert_weights(shard).values()
        if not is_dtensor(weight) and (weight.requires_grad or not only_trainable)
    )


def audit_experts(model: nn.Module, only_weights: bool = False) -> None:
    """Audit every layer now. A collective over the experts' ranks."""
    for shard in expert_shards(model).values():
        if shard.is_split and shard.is_audited:
            shard.audit.run(shard, next(shard.parameters()).device, only_weights)
