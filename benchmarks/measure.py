"""The shapes, inputs and timing method that the benchmarks share."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from triton.testing import do_bench

_HEAD_START_CYCLES = 50_000_000  # about 25 ms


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
# ibm-granite/granite-3.1-1b-a400m-instruct
GRANITE = dict(
    vocab_size=49155,
    hidden_size=1024,
    intermediate_size=512,
    num_attention_heads=16,
    num_key_value_heads=8,
    num_local_experts=32,
    num_experts_per_tok=8,
    tie_word_embeddings=True,
    attention_multiplier=0.015625,
    embedding_multiplier=12.0,
    residual_multiplier=0.22,
    logits_scaling=6.0,
)


class Inputs(NamedTuple):
    """In the order that `fused_experts` takes them."""

    x: Tensor
    w13: Tensor
    w2: Tensor
    ids: Tensor
    weights: Tensor


class Mirror(dist.ProcessGroup):
    """Many ranks' worth of counts in one process: each peer sends this rank just what it gets from it."""

    group_name = "mirror"

    def getBackendName(self) -> str:
        return "mirror"

    @staticmethod
    def all_to_all(received: Tensor, items: Tensor, *_: object, **__: object) -> None:
        received.copy_(items)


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


def granite(layers: int = 24, **options: Any) -> Any:
    """A model of that shape with seeded random weights, in bf16 on the GPU."""
    from transformers import AutoModelForCausalLM, GraniteMoeConfig

    torch.manual_seed(0)
    with torch.device("cuda"):
        config = GraniteMoeConfig(**GRANITE, num_hidden_layers=layers)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options)


def wall_ms(work: Callable[[], object], calls: int = 10, rounds: int = 5, warm_up: int = 3) -> float:
    """Of one among `calls` in a row, by the host's clock."""
    for _ in range(warm_up):
        work()
    seconds = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds) / calls


def device_ms(work: Callable[[], object], rounds: int = 11) -> float:
    """With no waiting for the host: the device spins while three calls are queued, and the last two are timed."""
    times = []
    for _ in range(rounds):
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
        torch.cuda._sleep(_HEAD_START_CYCLES)
        for mark in marks:
            work()
            mark.record()
        torch.cuda.synchronize()
        times.append(marks[0].elapsed_time(marks[2]) / 2)
    return statistics.median(times)


def kernel_spans(work: Callable[[], object]) -> list[float]:
    """The milliseconds of each kernel and copy in one call."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        work()
        torch.cuda.synchronize()
    on_device = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return [event.time_range.elapsed_us() / 1e3 for event in on_device if not event.name.startswith("nccl:")]


def median_ms(work: Callable[[], object], budget_ms: int = 150) -> float:
    """With the L2 cache flushed before each call."""
    return do_bench(work, warmup=budget_ms // 5, rep=budget_ms, return_mode="median")


def peak_mib(work: Callable[[], object]) -> float:
    """Beyond what was allocated before."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def graphed(work: Callable[[], object]) -> Callable[[], None]:
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph.replay
