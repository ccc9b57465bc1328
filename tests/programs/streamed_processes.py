"""The streaming kernels between CPU processes, under Triton's interpreter."""

import dataclasses
import functools
import random
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from triton.runtime.interpreter import interpreter_builder as builder

sys.path.insert(0, str(Path(__file__).parent.parent))
import haste
from cases import Problem
from stand_ins import LinkOfFiles, StreamedProcesses

from ep_moe import AllToAll, expert_parallel
from ep_moe.kernels import triton_ops
from ep_moe.pipeline import chunk


def delayed(operation):
    """Before a write or before a read, a rank may fall behind."""

    def call(*args):
        time.sleep(delays.choice([0, 0, 0.05]))
        result = operation(*args)
        time.sleep(delays.choice([0, 0, 0.05]))
        return result

    return call


haste.trim_the_interpreter()
# Without this, the interpreter skips device asserts.
builder.options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
dist.init_process_group("gloo")
group = dist.group.WORLD
delays = random.Random(group.rank())
for name in ("swap_messages", "gather_words", "send_rows", "send_copies", "return_rows", "await_peers"):
    setattr(triton_ops, name, delayed(getattr(triton_ops, name)))
chunk.is_cheap_to_join = lambda *_: True  # A borrower then writes its own experts beside those that its peers write.
torch.manual_seed(0)
CASES = [
    ([3, 0, 5], 16, 4, torch.float16, (), dict(borrow=True)),
    ([3, 0, 5], 16, 7, torch.float16, (), {}),
    ([2, 9, 4], 136, 50, torch.float32, ("w13", "w2"), {}),  # A row has two pieces, and a section two experts.
    ([2, 3, 1], 16, 2, torch.float16, ("weights",), dict(chunks=2, fp8=True)),
]
for number, (tokens, hidden, experts, dtype, frozen, options) in enumerate(CASES):
    # In turn, the two kinds of exchange meet, or else the rows of all ranks get a head start.
    LinkOfFiles.most_inline_bytes = 2**20 if group.rank() == 2 and number % 2 else -1
    problem = Problem(sum(tokens), hidden, 16, experts, 2, dtype)
    problem["ids"] = torch.randint(-1, experts, problem["ids"].shape)
    results = []
    for kind in (StreamedProcesses, AllToAll):
        tensors, transport = problem.share(group, tokens, functools.partial(kind, **options))
        results.append(problem.solve(expert_parallel, tensors, frozen, transport=transport, backend="triton"))
    torch.testing.assert_close(*results, rtol=0, atol=0)

tensors, transport = problem.share(group, tokens, StreamedProcesses)
link = transport.handshake.choice.link
assert link is not None, transport.handshake.choice
with pytest.raises(ValueError, match="rank 1: w13 is"):
    problem.solve(expert_parallel, tensors | dict(w13=tensors["w13"][:, group.rank() % 2 :]), transport=transport)
leaf = tensors["x"].requires_grad_()
out = expert_parallel(**problem.arguments(tensors), transport=transport)
print("the bits are right after random delays", flush=True)

if group.rank() == 0:
    link.timeout = 0.02
    with pytest.raises(Exception, match="rank 1 did not arrive within the timeout"):
        out.sum().backward()
    print("a backward named the absent rank", flush=True)
dist.barrier()
dist.destroy_process_group()
