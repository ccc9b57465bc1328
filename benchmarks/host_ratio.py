"""A layer's host time in a training step, over that of a dense SwiGLU block in plain torch.

The sizes are so small that the GPU is mostly idle. Hosts differ severalfold in speed, so only the ratio carries over.
The layers take turns, since a host's speed also drifts.

torchrun --standalone --nproc-per-node 1 benchmarks/host_ratio.py
"""

import functools
import statistics
from collections.abc import Callable

import mirror
import torch
import torch.distributed as dist
from measure import Mirror, Shape, random_inputs, wall_ms
from torch import Tensor
from torch.nn.functional import linear, silu

from ep_moe import AllToAll, expert_parallel, fused_experts

SHAPE = Shape(tokens=1024, hidden=256, intermediate=128, experts=16, top_k=8)
DEPTH = 8
ROUNDS = 21


def main() -> None:
    (x, w13, w2, ids, weights), _ = random_inputs(SHAPE)
    gate, up, down = (weight.detach().clone().requires_grad_() for weight in (*w13[0].chunk(2), w2[0]))
    transport = AllToAll(SHAPE.experts, dist.group.WORLD)
    streamed = mirror.default_transport(mirror.RANKS * SHAPE.experts, Mirror(0, mirror.RANKS))
    global_ids = torch.randn(SHAPE.tokens, streamed.num_experts, device="cuda").topk(SHAPE.top_k).indices
    layers = {
        "A dense block": lambda h: linear(silu(linear(h, gate)) * linear(h, up), down),
        "fused_experts": lambda h: fused_experts(h, w13, w2, ids, weights),
        "AllToAll": lambda h: expert_parallel(h, w13, w2, ids, weights, transport),
        "The default, as one rank of eight": lambda h: expert_parallel(h, w13, w2, global_ids, weights, streamed),
    }

    def step(layer: Callable[[Tensor], Tensor]) -> None:
        hidden = x
        for _ in range(DEPTH):
            hidden = layer(hidden)
        torch.autograd.grad(hidden, [x, w13, w2, weights, gate, up, down], x.detach(), allow_unused=True)

    times: dict[str, list[float]] = {name: [] for name in layers}
    for _ in range(ROUNDS):
        for name, layer in layers.items():
            times[name].append(wall_ms(functools.partial(step, layer), calls=5, rounds=1, warm_up=1) / DEPTH)
    for name, found in times.items():
        ratios = [ms / dense_ms for ms, dense_ms in zip(found, times["A dense block"], strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4)
        print(f"{name}: {1e3 * statistics.median(found):.0f} us, {median:.2f} times (quartiles {low:.2f}, {high:.2f})")


if __name__ == "__main__":
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    main()
    dist.destroy_process_group()
