"""A layer compiled by inductor, on ranks with different token counts, beside the same layer in eager mode."""

import torch
import torch.distributed as dist

from ep_moe import MoE, MoEConfig

dist.init_process_group("gloo")
torch.manual_seed(0)
layer = MoE(MoEConfig(32, 16, 8, 2), dist.group.WORLD)
compiled = torch.compile(layer, fullgraph=True, dynamic=True)
for tokens in (5, 12, 30):
    x = torch.randn(tokens + 4 * dist.get_rank(), 32, requires_grad=True)
    results = [(out := run(x), torch.autograd.grad(out, (x, *layer.parameters()), x)) for run in (compiled, layer)]
    torch.testing.assert_close(*results)
print("equals eager", flush=True)
dist.destroy_process_group()
