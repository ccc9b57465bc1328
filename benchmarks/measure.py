"""The shapes, inputs and timing method that the benchmarks share."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from triton.testing import do_bench

from ep_moe.experts.checks import prepare
from ep_moe.experts.operators import Call
from ep_moe.experts.weights import needed_gradients
from ep_moe.transport import Transport


class Shape(NamedTuple):
    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int


SHAPES = {
    "qwen3.5-tp4": Shape(8192, 2048, 128, 256, 8),  # Qwen3.5-35B-A3B at TP=4
    "granite": Shape(16384, 1024, 512, 32, 8),
    "qwen3.5-35b": Shape(16384, 2048, 512, 256, 8),
    "qwen3-30b": Shape(16384, 2048, 768, 128, 8),
    "dsv3-ep8": Shape(16384, 7168, 2048, 32, 2),  # one of eight ranks of DeepSeek-V3
    "mixtral": Shape(8192, 4096, 14336, 8, 2),
}


class Inputs(NamedTuple):
    """In the order that `fused_experts` takes them."""

    x: Tensor
    w13: Tensor
    w2: Tensor
    ids: Tensor
    weights: Tensor


def random_inputs(shape: Shape, dtype: torch.dtype = torch.bfloat16) -> tuple[Inputs, Tensor]:
    """Seeded inputs with uniform routing, and the logits that gave the routing."""
    tokens, hidden, inter, experts, top_k = shape
    torch.manual_seed(0)

    def normal(*size: int, scale: float = 1.0) -> Tensor:
        return torch.randn(size, device="cuda", dtype=dtype).mul_(scale).requires_grad_()

    w13, w2 = normal(experts, 2 * inter, hidden, scale=hidden**-0.5), normal(experts, hidden, inter, scale=inter**-0.5)
    logits = torch.randn(tokens, experts, device="cuda")
    top, ids = logits.topk(top_k)
    return Inputs(normal(tokens, hidden), w13, w2, ids, top.softmax(-1).requires_grad_()), logits


def median_ms(work: Callable[[], object], budget_ms: int = 150) -> float:
    """With the L2 cache flushed before each call."""
    return do_bench(work, warmup=budget_ms // 5, rep=budget_ms, return_mode="median")


def graphed(work: Callable[[], object]) -> Callable[[], None]:
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph.replay


def call_without_experts(transport: Transport, x: Tensor, ids: Tensor, weights: Tensor) -> Call:
    """What `Trip.plan` takes, for measuring the transfers alone."""
    w13 = x.new_empty(()).expand(len(transport.local_experts), 2, x.shape[1])
    x, experts = prepare(x, w13, w13[:, :1].mT)
    return Call(x, ids, weights, experts, "auto", needed_gradients(x, weights, experts))
