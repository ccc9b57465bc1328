"""The ways in which expert-parallel systems fail, on every transport and backend.

`check_transport` has more: empty ranks, frozen arguments, dropped slots and NaN. Ranks that disagree are in
test_transports, lost ones in test_torchrun, and what needs a GPU in test_gpu and test_gpu_transports.
"""

import copy
import gc
import math
import os
import random
import sys
import threading

import hosts
import pytest
import torch
from cases import DEVICE, FORMS, GPU, HALF, Problem, assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from transports import KINDS, with_room

from ep_moe import (
    MoE,
    MoEConfig,
    Placement,
    RouterConfig,
    SharedExpertConfig,
    expert_parallel,
    plan_placement,
    simulate,
)
from ep_moe.testing import on_ranks
from ep_moe.training import LoadMeter, clip_grad_norm_, rebalance

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def check(problem, tokens, backend, kind, **options):
    got = problem.solve_on_ranks(tokens, backend, with_room(kind, max(tokens), **options))
    assert_close(got, problem.exact(), problem.dtype)
    return got


@pytest.mark.parametrize("seed", range(18))
def test_random_problems(seed):
    draw, name, backend = (
        random.Random(seed),
        ("all_to_all", "static", "peer_memory")[seed % 3],
        "torch" if seed % 6 > 2 or seed > 5 else "triton",
    )
    interpreted = not GPU and (backend == "triton" or name == "peer_memory")
    if interpreted:
        pytest.importorskip("triton")
    tokens = [
        draw.choice([0, 1, 7] if interpreted else [0, 1, 7, 40])
        for _ in range(draw.randint(1, 3 if interpreted else 6))
    ]
    experts, form = draw.randint(1, 13), draw.choice(list(FORMS.values()))
    dtype = draw.choice(
        [torch.float32, HALF] + ([] if interpreted or backend == "triton" else [torch.float64, torch.bfloat16])
    )
    sizes = draw.randint(8, 40), draw.randint(8, 40), experts, draw.randint(1, min(experts, 5))
    problem = Problem(sum(tokens), *sizes, dtype, **form)
    skewed = (torch.rand(problem["ids"].shape) ** draw.choice([1, 4]) * (experts + 1)).long() - 1
    problem["ids"] = skewed.to(draw.choice([torch.int32, torch.int64]))
    problem["weights"] = problem["weights"].masked_fill(problem["ids"] < 0, math.nan).double()
    spare = draw.randint(0, min(experts * (len(tokens) - 1), 6))
    placement = draw.choice([None, *[plan_placement(torch.rand(experts), len(tokens), spare)] * 2])
    check(problem, tokens, backend, KINDS[name], placement=placement, chunks=draw.randint(1, 2))


@pytest.mark.slow_unless("torch")
@pytest.mark.parametrize("tokens", [[5, 0], [1, 37]], ids=str)
def test_every_token_to_one_rank(kind, backend, tokens):
    problem = Problem(sum(tokens), 32, 16, 4, 2, HALF, biased=True)
    problem["ids"] = problem["ids"] % 2
    assert not check(problem, tokens, backend, kind)["w13"][2:].any()


@pytest.mark.slow_unless("torch|static|peer_memory")
def test_unwritten_rows_never_show_and_runs_repeat_to_the_bit(kind, backend):
    problem = Problem(41 if GPU else 9, 32, 16, 16, 8, HALF)
    problem["ids"] = problem["ids"] // 2 * 2
    tokens = [4, len(problem["x"]) - 4]

    def on_rank(group):
        tensors, transport = problem.share(group, tokens, with_room(kind, max(tokens)))
        runs = 100 if GPU else 3
        first, *others = (
            problem.solve(expert_parallel, tensors, transport=transport, backend=backend) for _ in range(runs)
        )
        assert all(tensor.isfinite().all() for tensor in first.values())
        assert not first["w13"][1::2].any()
        assert all(torch.equal(first[name], other[name]) for other in others for name in first)

    simulate(on_rank, 2)


class FiniteGemms(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            assert all(operand.isfinite().all() for operand in args)
        return function(*args, **kwargs or {})


@pytest.mark.skipif(GPU, reason="a GPU's GEMMs keep rows apart")
@pytest.mark.parametrize("options", [{}, dict(activation=lambda pre: pre[:, ::2].sin())], ids=["fused", "unfused"])
def test_unwritten_rows_reach_no_gemm(options):
    """With AMX, torch's bf16 GEMM lets a NaN spread to the row before, at a depth such as 25."""
    problem, tokens = Problem(47, 25, 16, 4, 2, torch.bfloat16, biased=True, **options), [40, 7]

    def on_rank(group):
        tensors, transport = problem.share(group, tokens, with_room(KINDS["static"], 50))
        with FiniteGemms():
            return problem.solve(expert_parallel, tensors, transport=transport, backend="torch")

    results, want = simulate(on_rank, 2), problem.exact()
    assert_close({name: torch.cat([result[name] for result in results]) for name in want}, want, problem.dtype)


def test_an_odd_width_with_transposed_weights_and_a_broadcast_gradient(kind, backend):
    problem = Problem(3, 1025, 8, 2, 1, transposed=True)
    problem["grad"] = torch.ones(1, 1, device=DEVICE).expand(3, 1025)
    check(problem, [1, 2], backend, kind)


@on_ranks(1, 2)
def test_the_routing_scale_spares_the_shared_expert(group, kind, backend):
    config = MoEConfig(1, 1, 4, 2, RouterConfig(scale=2.5), shared_expert=SharedExpertConfig(1))
    layer = MoE(config, group, transport=kind, backend=backend, device=DEVICE)
    for experts in (layer.experts, layer.shared):  # silu(32) / 32 is 1
        experts.w13.data[:] = torch.tensor([[32], [1 / 32]])
        experts.w2.data.fill_(1)
    assert copy.deepcopy(layer)(torch.ones(1, device=DEVICE)).item() == pytest.approx(3.5)


@on_ranks(2)
def test_recomputation_of_tied_logits_under_autocast(group, kind, backend):
    layer = MoE(MoEConfig(16, 8, 4, 2), group, transport=kind, backend=backend, device=DEVICE)
    layer.router.weight.data.zero_()
    x, meter = torch.randn(10, 16, device=DEVICE), LoadMeter(layer)
    with torch.autocast(DEVICE, HALF):
        out = checkpoint(layer, x, use_reentrant=False)
    recomputed = torch.autograd.grad(out.sum(), layer.experts.w13)[0]
    assert (out.dtype, recomputed.dtype) == (HALF, torch.float32)
    assert layer.router.load.sum() == 20
    assert meter.take()["experts"].sum() == 40
    with torch.autocast(DEVICE, HALF):
        out = layer(x)
    assert torch.equal(recomputed, torch.autograd.grad(out.sum(), layer.experts.w13)[0])


@on_ranks(2)
def test_drops_under_a_capacity_are_counted(group, kind):
    layer = MoE(MoEConfig(16, 8, 4, 1, RouterConfig(capacity_factor=1.0)), group, transport=kind, device=DEVICE)
    layer.router.weight.data.zero_()
    assert layer(torch.randn(12, 16, device=DEVICE)).any(1).tolist() == [True] * 3 + [False] * 9
    assert layer.router.dropped.tolist() == [9, 0, 0, 0]


@on_ranks(64)
def test_many_ranks(group):
    torch.manual_seed(0)
    whole, x = MoE(MoEConfig(8, 4, 70, 4)), torch.randn(64, 2, 8)[group.rank()]
    torch.manual_seed(0)
    layer = MoE(MoEConfig(8, 4, 70, 4), group)
    (out := layer(x)).sum().backward()
    torch.testing.assert_close(out, whole(x))


@pytest.mark.slow
@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs procfs")
def test_two_thousand_steps_leave_nothing_growing():
    def usage():
        gc.collect()
        with open("/proc/self/statm") as pages:
            resident = int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return (
            threading.active_count(),
            len(os.listdir("/proc/self/task")),
            len(os.listdir("/proc/self/fd")),
            sys.getallocatedblocks(),
            resident,
        )

    def on_rank(group):
        layer = MoE(MoEConfig(16, 8, 4, 2), group, placement=Placement.contiguous)
        model = hosts.wrap(layer, "ddp", hosts.make_mesh(group, 2))
        optimizer, meter, seen = torch.optim.SGD(model.parameters(), 1e-3, 0.9), LoadMeter(model), []
        for step in range(1, 2001):
            model(torch.randn(step % 13 + group.rank(), 16)).square().sum().backward()
            clip_grad_norm_(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step % 100 == 0:
                rebalance(model, {"experts": meter.take()["experts"] * torch.arange(4).roll(step // 100)}, optimizer)
            if step in (200, 2000):
                torch.distributed.barrier()
                seen.append(usage())
                torch.distributed.barrier()
        return seen

    (*handles, blocks, resident), (*later_handles, later_blocks, later_resident) = simulate(on_rank, 2)[0]
    assert all(later <= first for first, later in zip(handles, later_handles, strict=True))
    assert later_blocks - blocks < 900  # a quarter of an object a step and rank
    assert later_resident - resident < 2**22
