"""How much of the transfers shows: the routed experts across ranks, beside the same work with nothing to send."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor

from ep_moe.cli.measuring.steps import Step, changed_transport, routed_experts, routed_step
from ep_moe.cli.ranks import Rank
from ep_moe.cli.usual_recipe import usual_recipe
from ep_moe.layer.moe import MoE
from ep_moe.transport.base import Transport
from ep_moe.transport.streaming.transport import StreamedAllToAll
from ep_moe.transport.wave_count import COUNTS, Sizes

ALONE = "experts alone"
USUAL = "usual recipe"
CHOSEN = " (chosen)"


def contenders(layer: MoE, x: Tensor, train: bool, rank: Rank) -> dict[str, Step]:
    """A step of each, under the layer's routing of `x`. All have its activation, and no bias."""
    config = layer.config
    w2 = layer.experts.w2
    settings = config.transport
    with torch.no_grad():
        ids = layer.router(x).ids

    same_work = _assignments_here(layer, ids, rank)
    rows = x.new_empty(len(same_work), x.shape[1]).normal_()
    found = {ALONE: routed_step(layer, routed_experts(layer, None), rows, same_work, train)}
    sizes = Sizes(len(x) // settings.chunks, config.top_k, w2.shape[1], w2.shape[2], x.itemsize, settings.fp8)
    for name, transport in _transports(layer, sizes, rank).items():
        found[name] = routed_step(layer, routed_experts(layer, transport), x, ids, train)
    is_aligned = not (config.hidden_size % 8 or config.intermediate_size % 8)
    if is_aligned and config.num_experts % rank.group.size() == 0:
        usual = functools.partial(usual_recipe, group=rank.group, activation=config.activation)
        found[USUAL] = routed_step(layer, usual, x, ids.clamp(min=0), train)
    return found


def _transports(layer: MoE, sizes: Sizes, rank: Rank) -> dict[str, Transport]:
    """The layer's own settings come first. Rows that stream are compared with no overlap, and with NCCL."""
    settings = layer.config.transport
    build = functools.partial(changed_transport, layer, rank)
    if isinstance(layer.transport, StreamedAllToAll) and layer.transport.handshake.choice.link is not None:
        return {"streamed" + CHOSEN: build(), "with no overlap": build(waves=1), "over NCCL": build(kind="all_to_all")}
    found = {}
    for waves in dict.fromkeys((settings.waves, *COUNTS)):
        transport = build(waves=waves)
        name = f"waves={transport.count_waves(sizes, rank.device)}"
        name += CHOSEN * (waves == settings.waves)
        if name + CHOSEN not in found:
            found[name] = transport
    return found


def _assignments_here(layer: MoE, ids: Tensor, rank: Rank) -> Tensor:
    """Those of all ranks to this rank's experts, shuffled onto as few tokens as can hold them."""
    dist.all_reduce(load := ids[ids >= 0].bincount(minlength=layer.config.num_experts), group=rank.group)
    mine = torch.repeat_interleave(load[layer.local_experts])
    mine = mine[torch.randperm(len(mine), device=ids.device)]
    return torch.nn.functional.pad(mine, (0, -len(mine) % ids.shape[1]), value=-1).view(-1, ids.shape[1])
