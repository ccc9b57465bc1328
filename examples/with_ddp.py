"""Expert parallelism times DDP, with clipping and a checkpoint.

torchrun --standalone --nproc-per-node 4 examples/with_ddp.py FOLDER
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from ep_moe import MoE, MoEConfig
from ep_moe.integrations.ddp import DistributedDataParallel
from ep_moe.training import clip_grad_norm_, save_checkpoint

device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "ep"))

torch.manual_seed(0)
layer = MoE(MoEConfig(hidden_size=64, intermediate_size=32, num_experts=8, top_k=2), mesh.get_group("ep"))
model = DistributedDataParallel(layer.to(device), mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

torch.manual_seed(dist.get_rank())
x = torch.randn(128, 64, device=device)
for step in range(5):
    out, routing = model(x, return_routing=True)
    loss = (out - x).square().mean() + 0.01 * routing.balance_loss()
    loss.backward()
    clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}")

save_checkpoint(sys.argv[1], model, optimizer, extra={"step": step})
dist.destroy_process_group()
