"""Expert parallelism times FSDP2, for a transformers model.

torchrun --standalone --nproc-per-node 4 examples/with_fsdp.py MODEL FOLDER
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ep_moe.integrations.fsdp import shard_experts
from ep_moe.integrations.transformers import export, from_pretrained
from ep_moe.training import clip_grad_norm_

device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "ep"))

model = from_pretrained(sys.argv[1], mesh.get_group("ep"), dtype=torch.float32).train()
shard_experts(model, mesh)
for block in model.model.layers:
    fully_shard(block)
fully_shard(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

torch.manual_seed(dist.get_rank())
tokens = torch.randint(model.config.vocab_size, (2, 32), device=device)
for step in range(5):
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}")

export(model, sys.argv[2])
dist.destroy_process_group()
