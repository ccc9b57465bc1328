"""Which transport a layer takes by default. usage: a torchrun on each of two nodes"""

import json

import torch
import torch.distributed as dist

from ep_moe import MoE, MoEConfig, RouterConfig, TransportConfig

dist.init_process_group("gloo")
world, config, x = dist.group.WORLD, MoEConfig(16, 8, 8, 3), torch.randn(5, 16)
first_node, across = (dist.new_subgroups_by_enumeration(ranks)[0] for ranks in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]))
for turn in range(world.size()):  # as a script that saves the host's memory would
    if turn == world.rank():
        torch.manual_seed(0)
        layer = MoE(config, world)
    dist.barrier()
torch.manual_seed(0)
torch.testing.assert_close(layer(x), MoE(config)(x))
layers = {
    "default": layer,
    "in a node": MoE(config, first_node),
    "a rank a node": MoE(config, across),
    "one expert a token": MoE(MoEConfig(16, 8, 8, 1, RouterConfig(normalize=False)), world),
    "invariant": MoE(MoEConfig(16, 8, 8, 3, invariant=True), world),
    "named": MoE(config, world, transport=TransportConfig("all_to_all")),
}
print(json.dumps([name for name, layer in layers.items() if hasattr(layer.transport, "ranks_per_node")]) + "\n", end="")
dist.destroy_process_group()
