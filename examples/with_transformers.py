"""Train a transformers model on one device, with our kernels.

python examples/with_transformers.py MODEL
"""

import sys

import torch
from transformers import AutoModelForCausalLM

import ep_moe.integrations.transformers  # noqa: F401

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], experts_implementation="ep_moe").to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

tokens = torch.randint(model.config.vocab_size, (2, 32), device=device)
for step in range(5):
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.4f}")
