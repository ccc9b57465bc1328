"""Time a DeepSpeed AutoEP step before and after `accelerate`, and count the bytes that its all-to-alls send.

torchrun --standalone --nproc-per-node 2 benchmarks/autoep.py
"""

import time
from statistics import median
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, MixtralConfig

from ep_moe.integrations.deepspeed import accelerate

# Two layers with Granite's experts, under a family that AutoEP has a preset for.
MODEL = dict(hidden_size=1024, intermediate_size=512, num_local_experts=32, num_experts_per_tok=8, num_hidden_layers=2)
BATCH, LENGTH, VOCABULARY, STEPS = 4, 256, 1024, 5


class WireMeter(TorchDispatchMode):
    """Counts below both libraries, where torch hands an all-to-all to its backend."""

    sent = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.c10d.alltoall_base_.default:
            items, splits = args[1], args[4]
            kept = splits[dist.get_rank()] if splits else len(items) // dist.get_world_size()
            self.sent += items[kept:].nbytes
        return op(*args, **kwargs or {})


def start_engine() -> Any:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(MixtralConfig(**MODEL, vocab_size=VOCABULARY))
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "optimizer": {"type": "Adam", "params": {"lr": 1e-5, "torch_adam": True}},
        "expert_parallel": {"enabled": True, "autoep_size": dist.get_world_size()},
    }
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def step(engine: Any, tokens: Tensor) -> tuple[float, float]:
    """The seconds that it took, and the loss."""
    dist.barrier()
    start = time.perf_counter()
    engine.backward(loss := engine(tokens, labels=tokens, use_cache=False).loss)
    engine.step()
    value = loss.item()
    return time.perf_counter() - start, value


if __name__ == "__main__":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a minute's build, which no all-to-all uses
    deepspeed.init_distributed()
    engines = {"stock": start_engine(), "accelerated": accelerate(start_engine())}
    torch.manual_seed(dist.get_rank())
    batches = torch.randint(VOCABULARY, (STEPS + 1, BATCH, LENGTH), device=engines["stock"].device)
    meters = {name: WireMeter() for name in engines}
    for name, engine in engines.items():
        with meters[name]:
            step(engine, batches[0])
    rounds = [{name: step(engine, tokens) for name, engine in engines.items()} for tokens in batches[1:]]
    for name, meter in meters.items():
        dist.all_reduce(sent := torch.tensor(meter.sent, device=batches.device))
        seconds, losses = zip(*(results[name] for results in rounds), strict=True)
        if dist.get_rank() == 0:
            print(f"{name}: {median(seconds):.2f} s, {int(sent) / 2**20:.1f} MiB sent, last loss {losses[-1]:.6f}")
    dist.destroy_process_group()
