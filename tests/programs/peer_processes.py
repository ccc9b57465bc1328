"""`PeerMemory`'s protocol between CPU processes, under Triton's interpreter."""

import dataclasses
import random
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from triton.runtime.interpreter import interpreter_builder as builder

sys.path.insert(0, str(Path(__file__).parent.parent))
from cases import Problem, assert_close
from stand_ins import PeerProcesses, SharedFiles

from ep_moe import expert_parallel


def delayed(method):
    """Before a write or before a read, a rank may fall behind."""

    def call(*args, **options):
        time.sleep(delays.choice([0, 0, 0.05]))
        result = method(*args, **options)
        time.sleep(delays.choice([0, 0, 0.05]))
        return result

    return call


# Without this, the interpreter skips device asserts.
builder.options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
dist.init_process_group("gloo")
group, delays = dist.group.WORLD, random.Random(dist.get_rank())
SharedFiles.barrier = delayed(SharedFiles.barrier)
torch.manual_seed(0)
for chunks, frozen in [(1, ()), (1, ("x", "weights")), (1, ("x", "weights")), (3, ()), (3, ("weights",))]:
    problem = Problem(12, 16, 8, 4, 2)
    tensors, _ = problem.share(group, 6)
    transport = PeerProcesses(4, group, 6, chunks=chunks, waves=1 + group.rank())  # unequal counts pair up
    got = problem.solve(expert_parallel, tensors, frozen, transport=transport, backend="torch")
    want = {name: t.chunk(2)[group.rank()] for name, t in problem.exact(frozen=frozen).items()}
    assert_close(got, want, torch.float32)
print("right after random delays", flush=True)


def report_failure(*frozen, **options):
    try:
        problem.solve(
            expert_parallel, tensors, frozen, transport=PeerProcesses(4, group, 6, **options), backend="torch"
        )
    except Exception as error:
        print(f"rank {group.rank()} says {error}\n", end="", flush=True)


report_failure(*("x", "weights") * group.rank())  # both forms are known by now, so only the kernel compares them
if group.rank() == 0:
    report_failure(timeout=0.05)
dist.destroy_process_group()
