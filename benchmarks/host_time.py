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
from torch.distributed.nn.functional import all_to_all_single

from ep_moe import AllToAll, PeerMemory, StaticAllToAll, expert_parallel, fused_experts, generate_permute_indices
from ep_moe.integrations.transformers import parallelize

SHAPE = Shape(0, 2048, 768, 16, 8)  # one of eight ranks of qwen3-30b
ALIGNMENT = 8


def row_for_each_assignment(x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """As DeepSpeed and torchtitan do it: sort, exchange counts and rows, permute, `grouped_mm`, and back again."""
    experts, by_expert = len(w2), ids.flatten().argsort(stable=True)
    counts = ids.flatten().int().histc(experts, 0, experts)
    dist.all_to_all_single(arriving := torch.empty_like(counts), counts)
    send, receive = torch.stack([counts.sum(), arriving.sum()])[:, None].tolist()
    rows = all_to_all_single(x.new_empty(receive[0], x.shape[1]), x[by_expert // ids.shape[1]], receive, send)
    order, _, ends = generate_permute_indices(arriving, experts, 1, len(rows) + ALIGNMENT * experts, ALIGNMENT)
    rows = torch.cat([rows, rows.new_zeros(1, x.shape[1])])  # for the padding's -1
    gate, up = torch._grouped_mm(rows[order], w13.mT, offs=ends).chunk(2, dim=1)
    results = torch.empty_like(rows)
    results[order] = torch._grouped_mm(torch.nn.functional.silu(gate) * up, w2.mT, offs=ends)
    returned = all_to_all_single(x.new_empty(send[0], x.shape[1]), results[:-1], send, receive)
    by_token = torch.empty_like(returned)
    by_token[by_expert] = returned
    return (weights.to(x.dtype).unsqueeze(1) @ by_token.unflatten(0, ids.shape)).squeeze(1)


def layers(tokens: int) -> dict[str, Callable[..., Tensor]]:
    experts, group = SHAPE.experts, dist.group.WORLD
    transports = AllToAll(experts, group), StaticAllToAll(experts, group, tokens), PeerMemory(experts, group, tokens)
    across = {type(t).__name__: functools.partial(expert_parallel, transport=t) for t in transports}
    return {"Experts alone": fused_experts, **across, "A row for each assignment": row_for_each_assignment}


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
