"""What `invariant=True` costs on one device: a whole layer's time with it, over that without.

Decoding replays a CUDA graph, and the rest is device time. With a trace, it counts the bytes on the wire instead.
"""

import argparse
import dataclasses
import functools
import statistics

import numpy
import torch
from measure import device_ms, graphed, median_ms
from torch import Tensor

from ep_moe import AllToAll, MoE, MoEConfig, expert_parallel, simulate
from ep_moe.cli.configs.config_file import load_config

MODELS = "granite-3.1-1b-a400m", "qwen3-30b-a3b", "qwen3.5-35b-a3b", "gpt-oss-20b"
CASES = (16384, False), (16384, True), (1, False), (16, False), (128, False)  # tokens, and whether it trains


def step(layer: MoE, x: Tensor, train: bool) -> object:
    with torch.set_grad_enabled(train):
        return torch.autograd.grad(layer(x), [x, *layer.parameters()], x) if train else layer(x)


def cost(layers: list[MoE], tokens: int, train: bool) -> str:
    x = torch.randn(tokens, layers[0].config.hidden_size, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    runs = [functools.partial(step, layer, x, train) for layer in layers]
    time = functools.partial(device_ms, rounds=2)
    if tokens <= 128:
        runs, time = list(map(graphed, runs)), functools.partial(median_ms, budget_ms=20)
    usual, invariant = map(statistics.median, zip(*[[time(run) for run in runs] for _ in range(3)], strict=True))
    return f"{tokens}{' train' * train}: {invariant / usual:.2f} ({invariant:.3f} / {usual:.3f} ms)"


def build(config: MoEConfig, invariant: bool) -> MoE:
    torch.manual_seed(0)
    return MoE(dataclasses.replace(config, invariant=invariant), device="cuda", dtype=torch.bfloat16)


def wire_bytes(ids: Tensor, ranks: int, invariant: bool) -> int:
    """Of a forward with Granite's rows and 32 experts, on all ranks together."""

    def on_rank(group: torch.distributed.ProcessGroup) -> int:
        transport, mine = AllToAll(32, group), ids.chunk(ranks)[group.rank()]
        x, w13 = torch.ones(len(mine), 1024).bfloat16(), torch.ones(32 // ranks, 2, 1024).bfloat16()
        expert_parallel(x, w13, w13[:, :1].mT, mine, torch.ones(mine.shape), transport, invariant=invariant)
        return transport.traffic.bytes

    return sum(simulate(on_rank, ranks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--trace", help="an .npz of Granite's expert ids, as arrays [layers, tokens, 8]")
    args = parser.parse_args()
    if args.trace:
        ids = torch.from_numpy(numpy.concatenate(list(numpy.load(args.trace).values()))).flatten(0, 1)[::32].long()
        for ranks in (2, 4, 8, 32):
            print(f"{ranks} ranks: {wire_bytes(ids, ranks, True) / wire_bytes(ids, ranks, False):.2f} times the bytes")
        return
    for name in args.models:
        layers = [build(load_config(name), invariant) for invariant in (False, True)]
        print(name, *(cost(layers, *case) for case in CASES), sep="; ", flush=True)


if __name__ == "__main__":
    main()
