"""FSDP2 for a model whose experts are spread over ranks."""

import functools
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard

from ep_moe.training.reduction import divide_gradients, shards_on_mesh
from ep_moe.transport.choice import require_default_placement

__all__ = ["shard_experts"]
Model = TypeVar("Model", bound=nn.Module)


def shard_experts(model: Model, mesh: DeviceMesh, **fsdp_options: Any) -> Model:
    """`fully_shard` each layer's experts over their replicas, in place. Then `fully_shard` the rest as usual.

    `mesh` lays out all ranks as (replicas, the experts' group). Every gradient, an expert's too, is then that of the
    mean of the ranks' losses. `fsdp_options` go to `fully_shard`.
    """
    shards, (replicas, ranks) = shards_on_mesh(model, mesh), mesh.shape
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise ValueError("call shard_experts once, and before any fully_shard")
    for shard in shards:
        require_default_placement(shard.transport, "FSDP2")
        if torch.__version__ < "2.13" and not all(weight.is_floating_point() for weight in shard.parameters()):
            raise NotImplementedError("FSDP takes packed experts from torch 2.13 on; use DDP")
        if shard.transport is not None and shard.transport.num_experts % ranks:
            raise ValueError(f"FSDP needs equal shares, but {ranks} ranks hold {shard.transport.num_experts} experts")
    replica_mesh, expert_mesh = (mesh[name] for name in mesh.mesh_dim_names or ())
    all_ranks = functools.cache(lambda: DeviceMesh(mesh.device_type, mesh.mesh.flatten()))

    def cut(weight: Any) -> Shard:
        for dim, size in enumerate(weight.to_local().shape):
            if size % replicas == 0:
                return Shard(dim)
        raise ValueError(
            f"{replicas} replicas divide no dimension of a rank's experts, {list(weight.to_local().shape)}"
        )

    for shard in shards:
        for part in shard.children():
            if next(part.parameters(), None) is not None:  # a dense weight, such as a norm after the experts
                fully_shard(part, mesh=all_ranks(), **fsdp_options)
        for name, weight in list(shard.named_parameters(recurse=False)):
            spread = DTensor.from_local(weight.detach(), expert_mesh, [Shard(0)])
            setattr(shard, name, nn.Parameter(spread, weight.requires_grad))
        fully_shard(shard, mesh=replica_mesh, shard_placement_fn=cut, **fsdp_options)
        # Not `set_gradient_divide_factor`: with one replica, FSDP applies that twice.
        divide_gradients(shard, ranks)
    return model
