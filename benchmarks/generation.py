"""Tokens a second from a Granite-shaped model: our `generate` beside transformers', eager and compiled.

torchrun --standalone --nproc-per-node 1 benchmarks/generation.py --prompts 32
"""

import argparse
import copy
from collections.abc import Callable

import torch
import torch.distributed as dist
from measure import granite, wall_ms

from ep_moe import TransportConfig
from ep_moe.integrations.transformers import generate, parallelize

PROMPT_LENGTH, NEW_TOKENS = 64, (64, 256)


def runners(prompts: int) -> dict[str, Callable[[int], object]]:
    """Each generates that many tokens for every prompt. They come warmed up."""
    plain = granite().eval()
    plain.generation_config.eos_token_id = None
    ids = torch.randint(5, 1000, (prompts, PROMPT_LENGTH), device="cuda")
    options = dict(attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0)

    def ours(transport: TransportConfig) -> Callable[[int], object]:
        model = parallelize(copy.deepcopy(plain), dist.group.WORLD, transport=transport)
        return lambda tokens: generate(model, ids.tolist(), max_new_tokens=tokens)

    found = {
        "ep_moe": ours(TransportConfig()),
        "ep_moe, made to use PeerMemory": ours(TransportConfig("peer_memory", ids.numel())),
        "transformers": lambda tokens: plain.generate(ids, max_new_tokens=tokens, **options),
        "transformers, compiled": lambda tokens: plain.generate(
            ids, max_new_tokens=tokens, cache_implementation="static", **options
        ),
    }
    for run in found.values():
        run(max(NEW_TOKENS))  # transformers keeps the longest cache's size, and so compiles once
    return found


def report(prompts: int, found: dict[str, Callable[[int], object]]) -> None:
    for tokens in NEW_TOKENS:
        for name, run in found.items():
            ms = wall_ms(lambda: run(tokens), calls=1, rounds=1 if name == "transformers" else 3, warm_up=0)  # noqa: B023
            print(
                f"{prompts} prompts, {tokens} new tokens: {name}: {1e3 * prompts * tokens / ms:.0f} tokens/s",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=1)
    count = parser.parse_args().prompts
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    report(count, runners(count))
    dist.destroy_process_group()
