"""Moving experts between ranks while a model is in use."""

import functools
import gc
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from ep_moe import files
from ep_moe.distributed.ranks import Ranks
from ep_moe.layer.guards.optimizers import optimizers_of
from ep_moe.layer.hosts import sharding_host
from ep_moe.layer.model import audit_experts, require_all_experts
from ep_moe.layer.ownership import expert_tensors, expert_weights
from ep_moe.layer.shard import ExpertShard
from ep_moe.layout.choice import require_fit, require_layers
from ep_moe.layout.expert_layout import ExpertLayout
from ep_moe.layout.placement import Placement, as_load
from ep_moe.layout.planning import plan_placement
from ep_moe.training.state import named_shards


class _Move(NamedTuple):
    layout: ExpertLayout
    target: Placement
    tensors: list[Tensor]  # Each has this rank's slots along its first dimension.
    device: torch.device  # They travel on this device. A copy of the model may be kept elsewhere.


def rebalance(
    model: nn.Module,
    layers: Mapping[str, Tensor | Placement],
    optimizer: Optimizer | None = None,
    *,
    group: ProcessGroup | None = None,
) -> int:
    """Move experts to even out the ranks, with their gradients and optimizer state. Returns how many changed rank.

    `layers` gives each layer, by name, its load as `LoadMeter.take` does, or its new `Placement`. The model must have
    been built with a `placement`. Its deep copies, such as an EMA, move with it, and so does the state of `optimizer`
    and of any other that has taken a step.

    A collective over `group`, by default all ranks, for use between steps. Every tensor keeps its address, so CUDA
    graphs stay valid. An error is raised on every rank, before anything moves.
    """
    moves: dict[str, list[_Move]] = {}  # The model's own move comes first, and then those of its copies.

    def plan() -> dict[str, Any]:
        shards = named_shards(model)
        _refuse_sharded_optimizers(shards, optimizer)
        require_all_experts(model, ranks.group)
        require_layers(layers, list(shards))
        if any(len(list(shard.copies)) > 1 or set(optimizers_of(shard)) - {optimizer} for shard in shards.values()):
            gc.collect()  # All ranks must agree on which of them still exist.
        for layout, names in _by_layout(shards).items():
            with files.blaming(names[0]):
                target = _target(layout.placement, [layers[name] for name in names])
                moves[names[0]] = _moves([shards[name] for name in names], target, optimizer)
        return {name: list(map(_outline, layer_moves)) for name, layer_moves in moves.items()}

    ranks = Ranks(group)
    first, *others = ranks.on_each(plan)
    for rank, theirs in enumerate(others, 1):
        differing = [name for name in first | theirs if first.get(name) != theirs.get(name)]
        if differing:
            raise ValueError(
                f"ranks 0 and {rank} disagree on {differing[0]}: its load, placement, copies or optimizer state"
            )
    ranks.on_each(lambda: audit_experts(model, only_weights=True))  # The move would hide what a tool has done.
    arrivals = 0
    for own, *of_copies in moves.values():
        arrivals += own.layout.move_to(own.target, own.tensors, own.device)
        for move in of_copies:
            move.layout.move_to(move.target, move.tensors, move.device)
    for shard in named_shards(model).values():
        for copy in shard.copies:
            copy.trust_weights()
    return arrivals


def _moves(shards: list[ExpertShard], target: Placement, optimizer: Optimizer | None) -> list[_Move]:
    """For layers that share a layout, and for their copies, each of which has a layout of its own."""
    tensors: dict[ExpertLayout, list[Tensor]] = {shards[0].layout: []}
    for shard in shards:
        for copy in shard.copies:
            optimizers = dict.fromkeys(filter(None, [optimizer, *optimizers_of(copy)]))
            tensors.setdefault(copy.layout, []).extend(_per_slot(copy, optimizers))
    device = next(shards[0].parameters()).device
    return [_Move(layout, target, moved, device) for layout, moved in tensors.items()]


def _outline(move: _Move) -> object:
    """What must be equal on all ranks."""
    forms = [(tensor.shape[1:], tensor.dtype) for tensor in move.tensors]
    return move.layout.placement.experts, move.target.experts, forms


def _refuse_sharded_optimizers(shards: Mapping[str, ExpertShard], optimizer: object) -> None:
    weights = [weight for shard in shards.values() for weight in expert_weights(shard).values()]
    host = next(filter(None, map(sharding_host, [*weights, optimizer])), None)
    if host is None and optimizer is not None and not isinstance(optimizer, Optimizer):
        host = type(optimizer).__name__
    if host is not None:
        raise NotImplementedError(
            f"experts cannot move under {host}, which holds their state; use "
            "a torch optimizer and ep_moe.integrations.ddp.DistributedDataParallel"
        )


def _per_slot(shard: ExpertShard, optimizers: Iterable[Optimizer]) -> list[Tensor]:
    tensors: list[Tensor] = []
    for name, tensor in expert_tensors(shard).items():
        tensors += [tensor] if tensor.grad is None else [tensor, tensor.grad]
        for optimizer in optimizers:
            for field, value in sorted(optimizer.state.get(tensor, {}).items()):
                if isinstance(value, Tensor) and value.dim():
                    if len(value) != len(tensor):
                        raise NotImplementedError(f"the optimizer's {field} for {name} mixes a rank's experts")
                    tensors.append(value)
    return [tensor for tensor in tensors if not tensor.is_meta]


def _by_layout(shards: Mapping[str, ExpertShard]) -> dict[ExpertLayout, list[str]]:
    """Layers that share a transport share its layout."""
    names = defaultdict(list)
    for name, shard in shards.items():
        if not shard.layout.is_movable:
            raise ValueError(
                f"{name}: its experts are fixed; build it with a placement, such as placement=Placement.contiguous"
            )
        if any(layer.layout is shard.layout for layer in shard.layout.modules - set(shards.values())):
            raise ValueError(f"{name} shares its transport with a layer outside this model; rebalance them together")
        names[shard.layout].append(name)
    return names


def _target(current: Placement, wishes: list[Tensor | Placement]) -> Placement:
    if not any(isinstance(wish, Placement) for wish in wishes):
        load = functools.reduce(torch.add, (as_load(wish, "the load", current.num_experts) for wish in wishes))
        return plan_placement(load, current.world_size, current.spare_slots, current=current)
    target = cast(Placement, wishes[0])
    require_fit(target, current.num_experts, current.world_size)
    if any(not isinstance(wish, Placement) or wish != target for wish in wishes):
        raise ValueError("the layers that share its transport need one placement")
    sizes = list(map(len, target.experts))
    present = list(map(len, current.experts))
    if sizes != present:
        raise ValueError(f"the ranks have {present} slots, but the new placement needs {sizes}")
    return target
