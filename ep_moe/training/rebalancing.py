"""Moving experts between ranks while a model is in use."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from ep_moe import files
from ep_moe.layer.hosts import sharding_host
from ep_moe.layer.ownership import expert_weights
from ep_moe.layer.shard import ExpertShard
from ep_moe.placement.choice import require_fit, require_layers
from ep_moe.placement.layout import Placement, as_load
from ep_moe.placement.planning import plan_placement
from ep_moe.training.ranks import Ranks
from ep_moe.training.state import named_shards
from ep_moe.transport.base import Transport
from ep_moe.transport.pending import start_all_to_all


class _Move(NamedTuple):
    transport: Transport
    target: Placement
    tensors: list[Tensor]  # each with this rank's slots along its first dimension


def rebalance(
    model: nn.Module,
    layers: Mapping[str, Tensor | Placement],
    optimizer: Optimizer | None = None,
    *,
    group: ProcessGroup | None = None,
) -> int:
    """Move experts to even out the ranks, with their gradients and optimizer state. Returns how many changed rank.

    `layers` gives each layer, by name, its load as `LoadMeter.take` does, or its new `Placement`. The model must have
    been built with a `placement`. A collective over `group`, by default all ranks, for use between steps. Every tensor
    keeps its address, so CUDA graphs stay valid. An error is raised on every rank, before anything moves.
    """
    moves: dict[str, _Move] = {}

    def plan() -> dict[str, Any]:
        shards = named_shards(model)
        _refuse_sharded_optimizers(shards, optimizer)
        ranks.require_experts(model)
        require_layers(layers, list(shards))
        for transport, names in _by_transport(shards).items():
            with files.blaming(names[0]):
                tensors = [tensor for name in names for tensor in _per_slot(shards[name], optimizer)]
                moves[names[0]] = _Move(transport, _target(transport.placement, [layers[n] for n in names]), tensors)
        return {
            name: (transport.placement.experts, target.experts, [(t.shape[1:], t.dtype) for t in tensors])
            for name, (transport, target, tensors) in moves.items()
        }

    ranks = Ranks(group)
    first, *others = ranks.on_each(plan)
    for rank, theirs in enumerate(others, 1):
        if differing := [name for name in first | theirs if first.get(name) != theirs.get(name)]:
            raise ValueError(f"ranks 0 and {rank} disagree on {differing[0]}: its load, placement or optimizer state")
    return sum(_carry_out(*move) for move in moves.values())


def _refuse_sharded_optimizers(shards: Mapping[str, ExpertShard], optimizer: object) -> None:
    kinds = {kind.__name__ for kind in type(optimizer).__mro__}
    weights = [weight for shard in shards.values() for weight in expert_weights(shard).values()]
    host = next(filter(None, map(sharding_host, weights)), None)
    if (
        not host
        and optimizer is not None
        and ("ZeroRedundancyOptimizer" in kinds or not isinstance(optimizer, Optimizer))
    ):
        host = type(optimizer).__name__
    if host:
        raise NotImplementedError(
            f"experts cannot move under {host}, which holds their state; use DDP and a torch optimizer"
        )


def _per_slot(shard: ExpertShard, optimizer: Optimizer | None) -> list[Tensor]:
    tensors: list[Tensor] = []
    for name, weight in expert_weights(shard).items():
        tensors += [weight] if weight.grad is None else [weight, weight.grad]
        for field, value in sorted(optimizer.state.get(weight, {}).items()) if optimizer else ():
            if isinstance(value, Tensor) and value.dim():
                if len(value) != len(weight):
                    raise NotImplementedError(f"the optimizer's {field} for {name} mixes a rank's experts")
                tensors.append(value)
    return tensors


def _by_transport(shards: Mapping[str, ExpertShard]) -> dict[Transport, list[str]]:
    """Layers that share a transport share a placement."""
    names = defaultdict(list)
    for name, shard in shards.items():
        if shard.transport is None or not shard.transport.slots.movable:
            raise ValueError(
                f"{name}: its experts are fixed; build it with a placement, such as placement=Placement.contiguous"
            )
        if any(layer.transport is shard.transport for layer in shard.transport.served_layers - set(shards.values())):
            raise ValueError(f"{name} shares its transport with a layer outside this model; rebalance them together")
        names[shard.transport].append(name)
    return names


def _target(current: Placement, wishes: list[Tensor | Placement]) -> Placement:
    if not any(isinstance(wish, Placement) for wish in wishes):
        load = functools.reduce(torch.add, (as_load(wish, "the load", current.num_experts) for wish in wishes))
        return plan_placement(load, current.world_size, current.spare_slots, current=current)
    target = cast(Placement, wishes[0])
    require_fit(target, current.num_experts, current.world_size)
    if any(not isinstance(wish, Placement) or wish != target for wish in wishes):
        raise ValueError("the layers that share its transport need one placement")
    if (sizes := list(map(len, target.experts))) != (present := list(map(len, current.experts))):
        raise ValueError(f"the ranks have {present} slots, but the new placement needs {sizes}")
    return target


@torch.no_grad()
def _carry_out(transport: Transport, target: Placement, tensors: list[Tensor]) -> int:
    current, group, me = transport.placement, transport.group, transport.group.rank()
    if target == current:
        return 0
    outgoing, incoming = ([list[int]() for _ in range(group.size())] for _ in range(2))
    arrivals = 0
    for rank, wanted in enumerate(target.experts):
        for slot, expert in enumerate(wanted):
            if expert != current.experts[rank][slot]:
                holders = transport.slots.holders[expert]
                source = rank if rank in holders else list(holders)[rank % len(holders)]
                arrivals += source != rank
                if source == me:
                    outgoing[rank].append(holders[me])
                if rank == me:
                    incoming[source].append(slot)
    sent, written = ([slot for slots in side for slot in slots] for side in (outgoing, incoming))
    for tensor in tensors:  # as bytes, since gloo lacks some dtypes
        rows = tensor[sent].contiguous().unsqueeze(-1).view(torch.uint8)
        arrived = start_all_to_all(group, rows, list(map(len, outgoing)), list(map(len, incoming))).wait()
        tensor[written] = arrived.view(tensor.dtype).squeeze(-1)
    transport.slots.move_to(target)
    return arrivals
