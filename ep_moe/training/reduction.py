"""Expert gradients under a host that averages over its data-parallel ranks.

A rank's expert gradient is already the sum over the tokens of its whole expert group. Dividing it by the number
of that group's losses, and averaging it over the data-parallel ranks, gives the mean of all, as for a dense weight.
"""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from ep_moe.layer.model import require_expert_shards
from ep_moe.layer.shard import DataParallel, ExpertShard


def shards_on_mesh(model: nn.Module, mesh: DeviceMesh) -> list[ExpertShard]:
    """The model's expert modules, which learn of their data-parallel copies.

    Raises unless `mesh` is (data-parallel, the group that they are spread over).
    """
    if not isinstance(mesh, DeviceMesh) or mesh.ndim != 2 or mesh.mesh_dim_names is None:
        names = "mesh_dim_names=('dp', 'ep')"
        raise ValueError(f"mesh must be a DeviceMesh with two named dimensions, as with {names}, not {mesh!r}")
    shards = require_expert_shards(model)
    row = dist.get_process_group_ranks(mesh.get_group(1))
    for name, shard in shards.items():
        ranks = shard.layout.global_ranks
        if ranks != row:
            how = "was built with no group" if shard.layout.group is None else f"is spread over the ranks {ranks}"
            raise ValueError(f"{name} {how}, but the mesh's last dimension has {row}; build it on mesh.get_group(1)")
    for shard in shards.values():
        shard.data_parallel = DataParallel((mesh.get_group(0),) if mesh.size(0) > 1 else ())
    return list(shards.values())


@torch.no_grad()
def share_overflows(gradients: list[Tensor], group: ProcessGroup) -> None:
    """If any rank's `gradients` are not finite, put a NaN in those of every rank. A collective with no host sync.

    A `GradScaler` sees one rank's gradients, so without this only some ranks would skip the step and lower the scale.
    """
    filled = [gradient for gradient in gradients if gradient.numel()]
    norms = torch._foreach_norm(filled or [gradients[0].new_zeros(1)], math.inf)
    zero_or_nan = 0 * torch.stack(norms).max().float()
    dist.all_reduce(zero_or_nan, group=group)
    if filled:
        torch._foreach_add_([gradient[(0,) * gradient.dim()] for gradient in filled], zero_or_nan)
