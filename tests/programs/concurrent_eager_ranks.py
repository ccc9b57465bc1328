"""Eight ranks of the default transport that truly run at the same time: one process, and a thread and 16 SMs each.

Processes that share a GPU take turns, which hides races. Needs CUDA_DEVICE_MAX_CONNECTIONS=32.
"""

import contextlib
import functools
import itertools
import os
import random
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from ep_moe import expert_parallel, fused_experts
from ep_moe.kernels import select
from ep_moe.kernels.triton_ops import runtime
from ep_moe.kernels.types import Transfer
from ep_moe.pipeline import chunk
from ep_moe.transport.streaming.link import Link
from ep_moe.transport.streaming.transport import StreamedAllToAll
from ep_moe.transport.streaming.trial import choice_of

RANKS = 8
HIDDEN = 512
INTERMEDIATE = 320
EXPERTS = 64
TOP_K = 4
STEPS = int(os.environ.get("STEPS", "2000"))
TOKEN_COUNTS = 0, 1, 300, 1100, 3000, 5000
PROBLEMS = 12
DEVICE = torch.device("cuda", 0)
BF16 = dict(device="cuda", dtype=torch.bfloat16)
# Threads that all want the interpreter slow each other severalfold. So a rank keeps this until it waits for the others.
HOST = threading.Lock()
THREAD = threading.local()


@contextlib.contextmanager
def letting_others_run():
    HOST.release()
    try:
        yield
    finally:
        HOST.acquire()


class Group(dist.ProcessGroup):
    group_name = "threads"

    def getBackendName(self):
        return "threads"


class LinkOfThreads(Link):
    sms = 2
    most_inline_bytes = 2**22  # Some ranks' transfers are inline, and others' overlap.
    is_in_step = False  # If so, the ranks meet around each transfer's launch, so a rank may load a kernel in between.
    meeting = threading.Barrier(RANKS)
    values = [None] * RANKS

    def gather(self, value):
        with letting_others_run():
            self.values[self.rank] = value
            self.meeting.wait(60)
            values = list(self.values)
            self.meeting.wait(60)
        return values

    def start_swap(self, *args):
        self.keep_in_step()
        return super().start_swap(*args)

    def await_messages(self):
        self.keep_in_step()
        with letting_others_run():
            return super().await_messages()

    def gather_words(self, words):
        self.keep_in_step()
        gathered = super().gather_words(words)
        self.keep_in_step()
        return gathered

    def send_copies(self, *args):
        sending = super().send_copies(*args)
        self.keep_in_step()
        return sending

    def keep_in_step(self):
        if self.is_in_step:
            self.gather(None)

    def allocate(self, size):
        mine = torch.zeros(size, dtype=torch.uint8, device=self.device)
        with letting_others_run():
            torch.cuda.synchronize()
        return tuple(self.gather(mine))


class Mirror(LinkOfThreads):
    """What this rank writes to a peer arrives here as that peer's."""

    def gather(self, value):
        return [value] * RANKS

    def targets(self, memories):
        return tuple(map(memories[0].written_by, range(RANKS)))


def layers_over(kind, group):
    """Two on one link, of which the first borrows."""
    choice = choice_of(group)
    choice.link = THREAD.link = kind(group, DEVICE)
    choice.link.timeout = 10
    choice.is_made = True
    transports = [StreamedAllToAll(EXPERTS, group, borrow=borrow) for borrow in (True, False)]
    return [functools.partial(expert_parallel, transport=transport) for transport in transports]


def step(layers, x, w13, w2, ids, weights, grad):
    """Two layers with different routing, so that each one's transfers follow closely on the other's.

    The second has a frozen `w13`, so its combine follows the backward's GEMM tile by tile.
    """
    leaves = [t.detach().requires_grad_() for t in (x, w13, w2, weights)]
    x, w13, w2, weights = leaves
    out = layers[1](x + layers[0](x, w13, w2, ids[:, 0], weights), w13.detach(), w2, ids[:, 1], weights)
    with torch.autograd.set_multithreading_enabled(False):
        return out.detach(), *torch.autograd.grad(out, leaves, grad)


def draw_tokens(count, skew):
    x, grad = torch.randn(2, count, HIDDEN, **BF16)
    popularity = skew * torch.randn(2, EXPERTS, device=DEVICE)
    ids = (popularity + torch.randn(count, 2, EXPERTS, device=DEVICE)).topk(TOP_K).indices
    return x, ids, torch.rand(count, TOP_K, device=DEVICE) / 2 + 0.5, grad


def delayed(operation):
    def call(*args, **options):
        if random.random() < 0.1:
            streams = [arg.stream for arg in args if isinstance(arg, Transfer)]
            with torch.cuda.stream(streams[0] if streams else None):
                torch.cuda._sleep(random.randrange(3_000_000))
        return operation(*args, **options)

    return call


def in_step(operation):
    def call(*args):
        if getattr(args[1], "is_tentative", False):  # Only some ranks may try this. All meet before their sync.
            return operation(*args)
        THREAD.link.keep_in_step()
        operation(*args)
        return THREAD.link.keep_in_step()

    return call


def count_differences(got, want):
    return sum((a != b).any().int() for a, b in zip(got, want, strict=True))


def load_the_transfers(w13, w2):
    """Loading a kernel waits for the whole GPU, where another rank's kernel may be waiting for this rank."""
    group = Group(0, RANKS)
    layers = layers_over(Mirror, group)
    torch.cuda._sleep(1)
    for count in (0, max(TOKEN_COUNTS)):  # These have the two kinds of exchange.
        x, ids, weights, grad = draw_tokens(count, 0)
        # A mirror would show rows in scratch slots that have no expert. A call with no tokens takes no loan.
        results = step(
            layers[1:] * 2 if count else layers, x, w13.chunk(RANKS)[0], w2.chunk(RANKS)[0], ids, weights, grad
        )
        int(sum(count_differences(results, results) for _ in range(2)))


def on_rank(rank, w13, w2, problems, order):
    """Each problem's first results, and how many later ones differed from those."""
    try:
        stream = torch.cuda.Stream()
        with HOST, torch.cuda.stream(stream):
            group = Group(rank, RANKS)
            layers = layers_over(LinkOfThreads, group)
            first = {}
            differences = 0
            for count, number in enumerate(order):
                THREAD.link.is_in_step = count < PROBLEMS  # These steps load the kernels that the loans lead to.
                x, ids, weights, grad = problems[number][rank]
                results = step(layers, x, w13.chunk(RANKS)[rank], w2.chunk(RANKS)[rank], ids, weights, grad)
                differences += count_differences(results, first.setdefault(number, results))
                if rank == 0 and count % 250 == PROBLEMS:
                    print(f"step {count} at {time.strftime('%X')}", flush=True)
        with torch.cuda.stream(stream):
            return first, int(differences)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def main():
    torch.manual_seed(0)
    random.seed(0)
    gpu = runtime.Hardware(16, torch.cuda.get_device_capability())
    runtime.hardware = lambda device: gpu
    for ops in {select("auto", DEVICE, dtype) for dtype in (torch.int32, torch.bfloat16)}:
        for name in (
            "swiglu_matmul",
            "matmul",
            "weight_gradient",
            "read_records",
            "send_rows",
            "send_copies",
            "return_rows",
            "sum_rows",
        ):
            setattr(ops, name, delayed(getattr(ops, name)))
        ops.send_rows = in_step(ops.send_rows)
        ops.return_rows = in_step(ops.return_rows)
    chunk.is_cheap_to_join = lambda *_: THREAD.link.rank % 2 == 1
    w13 = torch.randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN, **BF16) * HIDDEN**-0.5
    w2 = torch.randn(EXPERTS, HIDDEN, INTERMEDIATE, **BF16) * INTERMEDIATE**-0.5
    # The rows get a head start only if all ranks have many, as they do in every other problem.
    choices = itertools.islice(itertools.cycle((TOKEN_COUNTS, TOKEN_COUNTS[-2:])), PROBLEMS)
    problems = [[draw_tokens(random.choice(counts), 0.5) for _ in range(RANKS)] for counts in choices]
    order = [*range(PROBLEMS), *random.choices(range(PROBLEMS), k=STEPS - PROBLEMS)]
    exact = []
    for by_rank in problems:
        x, ids, weights, grad = map(torch.cat, zip(*by_rank, strict=True))
        exact.append(step([fused_experts] * 2, x, w13, w2, ids, weights, grad))
    with HOST:
        load_the_transfers(w13, w2)
    torch.cuda.synchronize()

    began = time.perf_counter()
    with ThreadPoolExecutor(RANKS) as threads:
        run = functools.partial(on_rank, w13=w13, w2=w2, problems=problems, order=order)
        firsts, differences = zip(*threads.map(run, range(RANKS)), strict=True)
    assert not any(differences), differences
    worst = 0.0
    for number, wanted in enumerate(exact):
        for parts, want in zip(zip(*(first[number] for first in firsts), strict=True), wanted, strict=True):
            # Token by token, or expert by expert, so that one stale row shows.
            sizes, errors = (t.flatten(1).float().norm(dim=1) for t in (want, torch.cat(parts) - want))
            worst = max(worst, float((errors / sizes.clamp(min=sizes.mean())).max()))
    assert worst < 0.05, worst
    print(f"{STEPS} steps were right in {time.perf_counter() - began:.0f} s, the worst row to {worst:.3f}", flush=True)


main()
