"""What the host adds to a layer. Times are by the wall clock, on a real NCCL group of one rank, so with no wire.

torchrun --standalone --nproc-per-node 1 benchmarks/host_time.py
"""

import functools
from collections.abc import Callable
from unittest import mock

import torch
import torch.distributed as dist
from measure import Inputs, Mirror, Shape, granite, kernel_spans, random_inputs, wall_ms
from torch import Tensor

from ep_moe import AllToAll, PeerMemory, StaticAllToAll, expert_parallel, fused_experts
from ep_moe.cli.usual_recipe import usual_recipe
from ep_moe.integrations.transformers import parallelize

SHAPE = Shape(0, 2048, 768, 16, 8)  # one of eight ranks of qwen3-30b


def layers(tokens: int) -> dict[str, Callable[..., Tensor]]:
    experts, group = SHAPE.experts, dist.group.WORLD
    transports = AllToAll(experts, group), StaticAllToAll(experts, group, tokens), PeerMemory(experts, group, tokens)
    across = {type(t).__name__: functools.partial(expert_parallel, transport=t) for t in transports}
    return {
        "Experts alone": fused_experts,
        **across,
        "A row for each assignment": functools.partial(usual_recipe, group=group),
    }


def forward_and_training_ms(layer: Callable[..., Tensor], inputs: Inputs) -> tuple[float, float]:
    grad, leaves = torch.randn_like(inputs.x), [tensor for tensor in inputs if tensor.requires_grad]
    with torch.no_grad():
        want = fused_experts(*inputs).float()
        assert (layer(*inputs) - want).norm() < 0.01 * want.norm()
        forward = wall_ms(lambda: layer(*inputs))
    return forward, wall_ms(lambda: torch.autograd.grad(layer(*inputs), leaves, grad))


@torch.no_grad()
def many_ranks_ms(ranks: int, experts: int) -> float:
    """A forward of 128 tokens, with experts so small that the host is all there is to time."""
    (x, w13, w2, ids, weights), _ = random_inputs(Shape(128, 128, 64, experts, 8))
    transport, local = AllToAll(experts, Mirror(0, ranks)), experts // ranks
    with mock.patch.object(dist, "all_to_all_single", Mirror.all_to_all):
        return wall_ms(functools.partial(expert_parallel, x, w13[:local], w2[:local], ids, weights, transport), 50)


def eager_generation() -> None:
    model, prompt = granite().eval(), torch.randint(5, 1000, (1, 16), device="cuda")
    eight_tokens = dict(max_new_tokens=8, min_new_tokens=8, do_sample=False, pad_token_id=0)
    plain = wall_ms(lambda: model.generate(prompt, **eight_tokens), calls=1) / 8
    parallelize(model, dist.group.WORLD)
    ours = wall_ms(lambda: model.generate(prompt, **eight_tokens), calls=1) / 8
    print(f"Eager generate, ms a token: transformers {plain:.1f}, parallelized {ours:.1f} ({ours / plain:.2f} times)")


def main() -> None:
    cases = []
    for tokens in (128, 4096, 16384):
        inputs, _ = random_inputs(SHAPE._replace(tokens=tokens))
        for name, layer in layers(tokens).items():
            cases.append((f"{tokens} tokens, {name}", layer, inputs, forward_and_training_ms(layer, inputs)))
    for ranks, experts in ((1, 16), (8, 128), (64, 256), (64, 2048)):
        print(
            f"AllToAll with the counts of {ranks} ranks and {experts} experts: {many_ranks_ms(ranks, experts):.3f} ms"
        )
    eager_generation()
    for label, layer, inputs, (forward, training) in cases:  # last, because a profiler leaves launches slower
        with torch.no_grad():
            launches = len(kernel_spans(functools.partial(layer, *inputs)))
        print(f"{label}: forward {forward:.2f} ms in {launches} launches, forward and backward {training:.2f} ms")


if __name__ == "__main__":
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    main()
    dist.destroy_process_group()
