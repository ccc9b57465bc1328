"""Expert gradients under a host that averages over its data-parallel ranks.

A rank's expert gradient is already the sum over the tokens of its whole expert group. Dividing it by that group's
size, and then averaging it over the data-parallel ranks, gives the mean over all ranks, as for a dense weight.
"""

import itertools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ep_moe.layer.ownership import expert_weights
from ep_moe.layer.shard import ExpertShard, require_expert_shards

_attachments = itertools.count()


def shards_on_mesh(model: nn.Module, mesh: DeviceMesh) -> list[ExpertShard]:
    """The model's expert modules, once `mesh` is seen to be (data-parallel, the group that they are spread over)."""
    if not isinstance(mesh, DeviceMesh) or mesh.ndim != 2 or mesh.mesh_dim_names is None:
        names = "mesh_dim_names=('dp', 'ep')"
        raise ValueError(f"mesh must be a DeviceMesh with two named dimensions, as with {names}, not {mesh!r}")
    shards = require_expert_shards(model)
    row = dist.get_process_group_ranks(mesh.get_group(1))
    for name, shard in shards.items():
        ranks = [dist.get_rank()] if shard.transport is None else dist.get_process_group_ranks(shard.transport.group)
        if ranks != row:
            how = "was built with no group" if shard.transport is None else f"is spread over the ranks {ranks}"
            raise ValueError(f"{name} {how}, but the mesh's last dimension has {row}; build it on mesh.get_group(1)")
    return list(shards.values())


def for_each_trained_weight(shard: ExpertShard, attach: Callable[[Tensor], object]) -> None:
    """Call `attach` once on each weight that a forward trains: hosts swap them, and users unfreeze them."""
    mark = f"_ep_moe_attached_{next(_attachments)}"

    def visit(weight: Tensor) -> None:
        setattr(weight, mark, True)
        attach(weight)

    def before_forward(module: ExpertShard, _: object) -> None:
        for weight in expert_weights(module).values():
            if weight.requires_grad and not hasattr(weight, mark):
                (torch.compiler.disable(visit) if torch.compiler.is_compiling() else visit)(weight)

    before_forward(shard, ())  # so that a compiled forward finds nothing left to do
    shard.register_forward_pre_hook(before_forward)


def divide_gradients(shard: ExpertShard, ranks: int) -> None:
    """Before they accumulate, so that earlier micro-batches are not divided again."""
    if ranks > 1:
        for_each_trained_weight(shard, lambda weight: weight.register_hook(lambda grad: grad / ranks))
