import os
import re
import threading
import time
import traceback

import pytest
import torch
import torch.distributed as dist
from processes import python

from ep_moe import simulate
from ep_moe.simulation import scheduler


def test_torch_distributed_works_as_under_torchrun():
    def on_rank(group):
        rank, total = dist.get_rank(), torch.tensor([group.rank()])
        dist.all_reduce(total, group=group)
        pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
        word = [f"from {rank}"]
        dist.broadcast_object_list(word, src=rank // 2 * 2, group=pair)
        gathered, neighbour = torch.empty(4), torch.empty(1)
        dist.all_gather_into_tensor(gathered, torch.tensor([10.0 * rank]))
        sent = dist.isend(torch.tensor([float(rank)]), (rank + 1) % 4)
        dist.recv(neighbour, (rank - 1) % 4)
        sent.wait()
        dist.barrier()
        return dist.get_world_size(group), int(total), word[0], gathered.tolist(), int(neighbour)

    assert simulate(on_rank, 4) == [(4, 6, f"from {r // 2 * 2}", [0, 10, 20, 30], (r - 1) % 4) for r in range(4)]
    assert not dist.is_initialized()


def test_functional_collectives_and_device_mesh():
    from torch.distributed._functional_collectives import all_reduce
    from torch.distributed.device_mesh import init_device_mesh

    def on_rank(group):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
        return all_reduce(torch.tensor([group.rank()]), "sum", mesh.get_group("ep")).tolist()

    assert simulate(on_rank, 4) == [[1], [1], [5], [5]]


@pytest.mark.parametrize(
    "others",
    [dist.barrier, lambda: time.sleep(8), lambda: dist.recv(torch.ones(1), 2)],
    ids=["collective", "asleep", "recv"],
)
def test_an_error_reaches_the_caller_at_once_with_its_rank_and_traceback(others):
    def failing_step(group):
        if group.rank() == 2:
            raise ZeroDivisionError("oops")
        others()

    start = time.monotonic()
    with pytest.raises(ZeroDivisionError, match=r"oops \(on simulated rank 2\)") as caught:
        simulate(failing_step, 3, timeout=8)
    assert time.monotonic() - start < 3
    assert "failing_step" in "".join(traceback.format_exception(caught.value))
    assert simulate(lambda group: group.rank(), 2) == [0, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda r: dist.barrier() if r else dist.all_reduce(torch.ones(2)),
            r"0 called all_reduce\(2 x.*\n.*1 called barrier",
        ),
        (lambda r: dist.all_reduce(torch.ones(2 + r)), r"0 called all_reduce\(2 x.*\n.*1 called all_reduce\(3 x"),
        (lambda r: dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if r else dist.ReduceOp.SUM), r"SUM.*\n.*MAX"),
        (lambda r: dist.broadcast(torch.ones(2), r), r"root 0.*\n.*root 1"),
        (
            lambda r: dist.all_to_all_single(torch.ones(3), torch.ones(3), [1, 2], [1, 2]),
            r"sending \[1, 2\] and expecting",
        ),
        (lambda r: r and dist.barrier(), r"rank 0 returned\n.*rank 1 called barrier"),
        (lambda r: dist.barrier([dist.new_group(), dist.new_group()][r]), "can never finish"),
    ],
)
def test_disagreement_says_who_called_what(call, message):
    with pytest.raises(RuntimeError, match=message):
        simulate(lambda group: call(group.rank()), 2)


def test_each_rank_has_its_own_random_state():
    def draws(seed, pause):
        torch.manual_seed(seed)
        return [(pause(), torch.rand(()).item())[1] for _ in range(5)]

    before = torch.get_rng_state()
    got = simulate(lambda group: draws(group.rank(), dist.barrier), 3)
    assert torch.equal(torch.get_rng_state(), before)
    assert got == [draws(rank, lambda: None) for rank in range(3)]


def test_ranks_may_wait_for_each_other_by_their_own_means():
    barrier = threading.Barrier(3)
    assert sorted(simulate(lambda group: barrier.wait(30), 3)) == [0, 1, 2]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs procfs")
def test_many_ranks_leave_nothing_behind():
    simulate(lambda group: None, 2)
    before = len(os.listdir("/proc/self/fd")), threading.active_count()
    groups = simulate(lambda group: dist.barrier() or group, 64)
    assert len(os.listdir("/proc/self/fd")) <= before[0]
    assert threading.active_count() <= before[1]
    with pytest.raises(RuntimeError, match="has ended"):
        groups[0].barrier()


@pytest.mark.slow
def test_too_few_descriptors_get_a_message():
    program = "import resource, ep_moe; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)); ep_moe.simulate(id, 64)"
    result = python("-c", program)
    assert result.returncode == 1
    assert re.search(r"64 simulated ranks need about \d+ file descriptors, but the limit .* is 256", result.stderr)


def test_no_nesting():
    with pytest.raises(RuntimeError, match="from a simulated rank"):
        simulate(lambda group: simulate(print, 1), 1)


def test_first_collectives_of_many_groups():
    """Ranks that start one at the same moment can corrupt torch's flight recorder, and crash the process."""

    def on_rank(_):
        total = torch.ones(1)
        for _ in range(10):
            dist.all_reduce(total, group=dist.new_group())
        return total.item()

    for _ in range(10):
        assert simulate(on_rank, 4) == [4**10] * 4


@pytest.mark.timeout(60)
def test_a_rank_that_is_slow_to_wake_keeps_its_turn(monkeypatch):
    """On a busy machine it looks idle. Here every rank does, at once."""
    monkeypatch.setattr(scheduler, "_PATIENCE_SECONDS", 1e-5)
    monkeypatch.setattr(scheduler, "_IDLE_CPU_SECONDS", 1.0)
    assert simulate(lambda group: sum(dist.barrier() or 1 for _ in range(100)), 8) == [100] * 8
