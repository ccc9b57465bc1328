"""Eight ranks of `PeerMemory` that truly run at the same time: one process, and 16 SMs, a stream and a graph each.

Processes that share a GPU take turns, which hides races. Needs CUDA_DEVICE_MAX_CONNECTIONS=32.
"""

import functools
import itertools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

sys.path.insert(0, str(Path(__file__).parent.parent))
from stand_ins import SharedProcess

from ep_moe import PeerMemory, expert_parallel, fused_experts, simulate
from ep_moe.kernels import select
from ep_moe.kernels.triton_ops import runtime
from ep_moe.transport.workspace import Workspace

RANKS, TOKENS, HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, REPLAYS = 8, 512, 512, 320, 64, 4, 2000
DEVICE, BF16 = torch.device("cuda", 0), dict(device="cuda", dtype=torch.bfloat16)
DELAYS = torch.zeros(4096, dtype=torch.int64, device=DEVICE)  # nanoseconds, drawn anew for each replay
SITES = itertools.count()


@triton.jit(do_not_specialize=["site"])
def dawdle(delays, site):
    end = globaltimer() + tl.load(delays + site)
    while globaltimer() < end:
        pass


def delayed(operation):
    def call(*args, **options):
        dawdle[(1,)](DELAYS, next(SITES) % len(DELAYS), num_warps=1)
        return operation(*args, **options)

    return call


class OneProcess(Workspace):
    """The real streams and kernels. The first step allocates, so for that one the ranks take turns."""

    takes_turns, unsupported_reason = True, staticmethod(lambda group: None)
    allocate = SharedProcess.allocate

    def barrier(self, timeout, header=None, *complaints, **steps):
        if not self.takes_turns:
            return super().barrier(timeout, header, *complaints, **steps)
        torch.cuda.synchronize()
        dist.barrier(self._group())
        return header if header is None else header.expand(RANKS, -1)


class Peers(PeerMemory):
    workspace_kind = OneProcess


def step(layer, x, w13, w2, ids, weights, grad):
    """Two layers with different routing, so that each one's transfers follow closely on the other's."""
    leaves = [t.detach().requires_grad_() for t in (x, w13, w2, weights)]
    x, w13, w2, weights = leaves
    out = layer(x + layer(x, w13, w2, ids[:, 0], weights), w13, w2, ids[:, 1], weights)
    return out.detach(), *torch.autograd.grad(out, leaves, grad)


def captured(work):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = work()
    return graph, results


def run(waves, **options):
    x, grad = torch.randn(2, RANKS * TOKENS, HIDDEN, **BF16)
    w13 = torch.randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN, **BF16) * HIDDEN**-0.5
    w2 = torch.randn(EXPERTS, HIDDEN, INTERMEDIATE, **BF16) * INTERMEDIATE**-0.5
    ids, weights = torch.randint(EXPERTS, (len(x), 2, TOP_K), device=DEVICE), torch.rand(len(x), TOP_K, device=DEVICE)
    tensors = x, w13, w2, ids, weights, grad

    def prepare(group):
        mine, works = [t.chunk(RANKS)[group.rank()] for t in tensors], {}
        for count in sorted(set(waves)):
            transport = Peers(EXPERTS, group, TOKENS, waves=count, timeout=20, **options)
            works[count] = functools.partial(step, functools.partial(expert_parallel, transport=transport), *mine)
            works[count]()
        return transport._workspace(DEVICE), works[waves[group.rank()]]

    spaces, works = zip(*simulate(prepare, RANKS, timeout=400), strict=True)
    step(fused_experts, *tensors)
    torch.cuda.synchronize()
    for space in spaces:
        space.takes_turns = False
    graphs, results = zip(*map(captured, works), strict=True)
    reference, want = captured(lambda: step(fused_experts, *tensors))

    streams, worst = [torch.cuda.Stream() for _ in graphs], torch.zeros((), device=DEVICE)
    for _ in range(REPLAYS):
        x.normal_(), grad.normal_(), weights.uniform_(0.5, 1)
        popularity = torch.randn(2, EXPERTS, device=DEVICE) / 2
        ids.copy_((popularity + torch.randn(len(x), 2, EXPERTS, device=DEVICE)).topk(TOP_K).indices)
        DELAYS.random_(200_000).mul_(torch.rand(len(DELAYS), device=DEVICE) < 0.1)
        torch.cuda.synchronize()
        for rank in torch.randperm(RANKS).tolist():
            with torch.cuda.stream(streams[rank]):
                graphs[rank].replay()
        torch.cuda.synchronize()
        reference.replay()
        for parts, exact in zip(zip(*results, strict=True), want, strict=True):
            # Token by token, or expert by expert, so that one stale row shows.
            sizes, errors = (t.flatten(1).float().norm(dim=1) for t in (exact, torch.cat(parts) - exact))
            worst = torch.maximum(worst, (errors / sizes.clamp(min=sizes.mean())).max())
    assert worst < 0.05, worst
    print(f"{REPLAYS} replays were right, the worst row to {worst:.3f}", flush=True)


torch.manual_seed(0)
runtime.hardware = lambda device: runtime.Hardware(16, torch.cuda.get_device_capability())
for ops in {select("auto", DEVICE, dtype) for dtype in (torch.int32, torch.bfloat16)}:
    for name in (
        "swiglu_matmul",
        "swiglu_backward_matmul",
        "weight_gradient",
        "send_listed",
        "sum_rows",
        "copy_busy_rows",
    ):
        setattr(ops, name, delayed(getattr(ops, name)))
run([4] * RANKS)
run([1, 2, 3, 4, 8, 1, 5, 2], max_imbalance=5)
