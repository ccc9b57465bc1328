"""Time a whole training step of a Granite-shaped model with transformers' `grouped_mm` experts, and with ours."""

import argparse
import time
from statistics import median

import torch
from measure import granite

import ep_moe.integrations.transformers  # noqa: F401


def measure(implementation: str, layers: int, batch: int, length: int) -> float:
    """Print the figures of forward, loss, backward and AdamW in bf16, and return the median time."""
    model = granite(layers, experts_implementation=implementation)
    batches = torch.randint(model.config.vocab_size, (10, batch, length), device="cuda")
    optimizer, seconds = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True), []
    torch.cuda.reset_peak_memory_stats()
    for tokens in batches:
        torch.cuda.synchronize()
        start = time.perf_counter()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    typical, peak = median(seconds[3:]), torch.cuda.max_memory_allocated() / 2**30
    print(f"{implementation}: {1e3 * typical:.1f} ms, peak {peak:.1f} GiB, last loss {loss.item():.4f}", flush=True)
    return typical


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--layers", 24), ("--batch", 8), ("--length", 2048)):
        parser.add_argument(flag, type=int, default=default)
    sizes = vars(parser.parse_args())
    print(f"speed-up: {measure('grouped_mm', **sizes) / measure('ep_moe', **sizes):.2f}")
