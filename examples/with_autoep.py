"""DeepSpeed's AutoEP at ZeRO 3, accelerated. MODEL is of a family that AutoEP has a preset for, such as Mixtral.

torchrun --standalone --nproc-per-node 2 examples/with_autoep.py MODEL
"""

import sys

import deepspeed
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from ep_moe.integrations.deepspeed import accelerate

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on CPUs, skips a minute's build
config = {
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": True}},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**7},
    "expert_parallel": {"enabled": True, "autoep_size": 2},
}
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32).train()
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
accelerate(engine)

torch.manual_seed(dist.get_rank())
tokens = torch.randint(model.config.vocab_size, (2, 32), device=engine.device)
for step in range(5):
    loss = engine(tokens, labels=tokens, use_cache=False).loss
    engine.backward(loss)
    engine.step()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}")

dist.destroy_process_group()
