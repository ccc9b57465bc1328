"""Under `accelerate launch` at 2 ranks: a plain loop beside one process's. usage: accelerate_loop.py FOLDER"""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

from ep_moe.integrations.accelerate import Accelerator
from ep_moe.integrations.transformers import from_pretrained

FOLDER = Path(sys.argv[1])
TOKENS = torch.randint(3, 64, (32, 6), generator=torch.Generator().manual_seed(0))
CLIP = 0.1
STEP_SAMPLES = 8


def optimizer_and_scheduler(model, steps_per_update):
    """AdamW's epsilon is large, or it would magnify rounding."""
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, eps=0.01)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5 ** (step // steps_per_update))


def in_one_process():
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(FOLDER / "model"))
    model.load_state_dict(torch.load(FOLDER / "weights.pt"))
    optimizer, scheduler = optimizer_and_scheduler(model, 1)
    norms = []
    for batch in TOKENS.split(STEP_SAMPLES):
        model(batch, labels=batch).loss.backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return model, norms


def train(tokens, ep, resume):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    model = from_pretrained(FOLDER / "model", dist.new_subgroups(ep)[0])
    optimizer, scheduler = optimizer_and_scheduler(model, accelerator.num_processes)
    loader = DataLoader(tokens, STEP_SAMPLES // 4)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    if resume:
        accelerator.load_state(FOLDER / "state")
    norms = []
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch, labels=batch).loss)
            if accelerator.sync_gradients:
                norms.append(float(accelerator.clip_grad_norm_(model.parameters(), CLIP)))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    accelerator.save_state(FOLDER / "state")
    accelerator.save_model(model, FOLDER / "tuned")
    accelerator.wait_for_everyone()
    return norms, type(model).__name__


if "ACCELERATE_USE_DEEPSPEED" in os.environ:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # This skips a minute's build.
first_half, second_half = TOKENS.chunk(2)
first_norms, kind = train(first_half, ep=2, resume=False)
second_norms, _ = train(second_half, ep=1, resume=True)

os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
want, want_norms = in_one_process()
assert first_norms + second_norms == pytest.approx(want_norms, rel=1e-4)
tuned = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / "tuned")
torch.testing.assert_close(tuned.state_dict(), want.state_dict(), rtol=0, atol=1e-5)
print(f"{kind} equals one process", flush=True)
dist.destroy_process_group()
