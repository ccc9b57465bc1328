"""What fused LoRA costs: in one layer beside frozen experts, and in a whole step beside transformers and PEFT."""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from measure import SHAPES, granite, graphed, median_ms, peak_mib, random_inputs, wall_ms

from ep_moe import LoraWeight, Mxfp4Weight, fused_experts
from ep_moe.formats import FORMATS
from ep_moe.integrations.transformers import parallelize
from ep_moe.integrations.transformers.packing import quantize_experts


def layer_steps(tokens: int, form: str, ranks: list[int]) -> dict[int, Callable[[], object]]:
    """A forward and backward of qwen3-30b's experts at each rank. Rank 0 is the frozen experts alone."""
    (x, *bases, ids, weights), _ = random_inputs(SHAPES["qwen3-30b"]._replace(tokens=tokens))
    bases, grad = [w.detach() if form == "bf16" else FORMATS[form].quantize(w.detach()) for w in bases], x.detach()

    def factors(experts: int, height: int, width: int, rank: int) -> list[torch.Tensor]:
        shapes = (experts, rank, width), (experts, height, rank)
        return [x.new_empty(shape).normal_(std=0.02).requires_grad_() for shape in shapes] if rank else []

    def step(adapters: list[list[torch.Tensor]]) -> object:
        w13, w2 = (LoraWeight(base, *pair, 2.0) if pair else base for base, pair in zip(bases, adapters, strict=True))
        return torch.autograd.grad(
            fused_experts(x, w13, w2, ids, weights), [x, weights, *adapters[0], *adapters[1]], grad
        )

    return {rank: functools.partial(step, [factors(*base.shape, rank) for base in bases]) for rank in (0, *ranks)}


def layer(tokens: int, form: str, ranks: list[int]) -> None:
    steps = layer_steps(tokens, form, ranks)
    peaks, graphs = list(map(peak_mib, steps.values())), list(map(graphed, steps.values()))
    rounds = [[median_ms(work, 60) for work in (*graphs, *steps.values())] for _ in range(3)]
    times = list(map(statistics.median, zip(*rounds, strict=True)))
    device, wall = times[: len(steps)], times[len(steps) :]
    print(f"{form}, {tokens} tokens, frozen: {device[0]:.2f} ms as a graph, {wall[0]:.2f} eagerly, {peaks[0]:.0f} MiB")
    for i, rank in enumerate(ranks, 1):
        print(f"  rank {rank}, times those: " + ", ".join(f"{of[i] / of[0]:.2f}" for of in (device, wall, peaks)))


def whole_step(label: str, model: Any, batch: int, length: int) -> float:
    """Forward, loss, backward and fused AdamW, with rank 16 on the attention and on both projections of the experts."""
    from peft import LoraConfig, get_peft_model

    experts = ["experts.gate_up_proj", "experts.down_proj"]
    model = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "v_proj"], target_parameters=experts))
    optimizer = torch.optim.AdamW([p for p in model.train().parameters() if p.requires_grad], fused=True)
    tokens = torch.randint(model.config.vocab_size, (batch, length), device="cuda")

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    torch.cuda.reset_peak_memory_stats()
    ms = wall_ms(step, calls=2, rounds=3, warm_up=2)
    print(f"{label}, {batch} x {length} tokens: {ms:.0f} ms, peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
    return ms


def layers() -> None:
    for tokens in (16384, 4096):
        layer(tokens, "bf16", [8, 16, 32, 64])


def packed_layers() -> None:
    for form in FORMATS:
        layer(16384, form, [16])


def granite_steps() -> None:
    theirs, ours = (
        whole_step(name, granite(experts_implementation=name), 8, 2048) for name in ("grouped_mm", "ep_moe")
    )
    print(f"speed-up: {theirs / ours:.2f}")


def gpt_oss_step() -> None:
    from transformers import AutoModelForCausalLM, GptOssConfig

    with torch.device("cuda"):
        config = GptOssConfig(num_hidden_layers=24, num_local_experts=32)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    for block in parallelize(model, dist.group.WORLD).model.layers:  # as `from_pretrained` leaves them
        quantize_experts(block.mlp.experts, Mxfp4Weight)
    model.gradient_checkpointing_enable()
    whole_step("gpt-oss-20b's shape, with MXFP4 experts and activation checkpointing", model, 1, 2048)
    dist.destroy_process_group()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (layers, packed_layers, granite_steps, gpt_oss_step)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().parts:
        parts[name]()
