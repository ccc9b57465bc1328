"""FSDP2 for a model whose experts are spread over ranks."""

import functools
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.utils.weak import WeakIdKeyDictionary

from ep_moe.integrations.private.torch import FSDP
from ep_moe.layer.ownership import expert_weights
from ep_moe.layer.shard import ExpertShard
from ep_moe.training.reduction import shards_on_mesh

FSDP.require()

__all__ = ["shard_experts"]
Model = TypeVar("Model", bound=nn.Module)
_dividing = WeakIdKeyDictionary()  # These gathered weights have our hook.

TAKES_PACKED_WEIGHTS = torch.__version__ >= "2.13"


def shard_experts(model: Model, mesh: DeviceMesh, **fsdp_options: Any) -> Model:
    """`fully_shard` each layer's experts over the data-parallel ranks, in place. Then `fully_shard` the rest as usual.

    `mesh` lays out all ranks as (data-parallel, the experts' group). Every gradient, an expert's too, is then that
    of the mean of the ranks' losses. `fsdp_options` go to `fully_shard`.
    """
    shards = shards_on_mesh(model, mesh)
    dp_size, ranks = mesh.shape
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise ValueError("call shard_experts once, and before any fully_shard")
    dense = {shard: _dense_children(shard) for shard in shards}
    for shard in shards:
        shard.layout.require_default_placement("FSDP2")
        if not TAKES_PACKED_WEIGHTS and not all(weight.is_floating_point() for weight in shard.parameters()):
            raise NotImplementedError("FSDP takes packed experts from torch 2.13 on; use DDP")
        if shard.layout.num_experts % ranks:
            raise ValueError(f"FSDP needs equal shares, but {ranks} ranks hold {shard.layout.num_experts} experts")
    dp_mesh, expert_mesh = (mesh[name] for name in mesh.mesh_dim_names or ())
    all_ranks = functools.cache(lambda: DeviceMesh(mesh.device_type, mesh.mesh.flatten()))

    def cut(weight: Any) -> Shard:
        for dim, size in enumerate(weight.to_local().shape):
            if size % dp_size == 0:
                return Shard(dim)
        raise ValueError(
            f"{dp_size} data-parallel ranks divide no dimension of a rank's experts, {list(weight.to_local().shape)}"
        )

    for shard in shards:
        experts = expert_weights(shard)
        for part in dense[shard]:
            fully_shard(part, mesh=all_ranks(), **fsdp_options)
        for name, weight in experts.items():
            owner, _, attribute = name.rpartition(".")
            spread = DTensor.from_local(weight.detach(), expert_mesh, [Shard(0)])
            setattr(shard.get_submodule(owner), attribute, nn.Parameter(spread, weight.requires_grad))
        for module in (shard,) if shard.wrapper is None else (shard, shard.wrapper):
            fully_shard(module, mesh=dp_mesh, shard_placement_fn=cut, **fsdp_options)
        # With one data-parallel rank, FSDP would apply its own `set_gradient_divide_factor` twice.
        if ranks > 1:
            shard.register_forward_pre_hook(functools.partial(_divide_gradients, ranks))
    return model


@torch._disable_dynamo
def _divide_gradients(ranks: int, shard: ExpertShard, _: object) -> None:
    """Hook each gathered weight once. FSDP makes them at the first forward, and users unfreeze them later."""
    for weight in expert_weights(shard).values():
        if weight.requires_grad and weight not in _dividing:
            _dividing[weight] = weight.register_hook(lambda grad: grad / (ranks / shard.ranks_per_loss))


def _dense_children(shard: ExpertShard) -> list[nn.Module]:
    """Those with dense parameters, such as a norm after the experts. FSDP shards them over all ranks."""
    experts = set(expert_weights(shard).values())
    dense = {name: part for name, part in shard.named_children() if set(part.parameters()) - experts}
    mixed = [name for name, part in dense.items() if not experts.isdisjoint(part.parameters())]
    if mixed:
        raise NotImplementedError(
            f"FSDP cannot shard {mixed[0]}, which holds both experts and dense parameters; use DDP"
        )
    return list(dense.values())
