"""A transformers model's experts, spread by us, inside a DeepSpeed engine at ZeRO 2.

torchrun --standalone --nproc-per-node 2 examples/with_deepspeed.py MODEL FOLDER
"""

import sys

import deepspeed
import torch
import torch.distributed as dist

from ep_moe.integrations.deepspeed import expert_group, prepare
from ep_moe.integrations.transformers import from_pretrained

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on CPUs, skips a minute's build
deepspeed.init_distributed()
config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": True}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**7},
}
model = prepare(from_pretrained(sys.argv[1], expert_group(2), dtype=torch.float32)).train()
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)

torch.manual_seed(dist.get_rank())
tokens = torch.randint(model.config.vocab_size, (2, 32), device=engine.device)
for step in range(5):
    loss = engine(tokens, labels=tokens, use_cache=False).loss
    engine.backward(loss)
    engine.step()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}")

engine.save_checkpoint(sys.argv[2])
dist.destroy_process_group()
