"""What only a GPU can show."""

import contextlib
import gc
import os
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import FORMS, Problem, assert_close
from processes import PROGRAMS, python, succeeded

from ep_moe import (
    AllToAll,
    MoE,
    MoEConfig,
    RouterConfig,
    TransportConfig,
    expert_parallel,
    fused_experts,
    moe_experts_forward,
    simulate,
    swiglu,
)

pytestmark = pytest.mark.gpu
BF16 = dict(device="cuda", dtype=torch.bfloat16)


@contextlib.contextmanager
def sync_debug_mode(mode):
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("tokens", [3, 40, 3000])
def test_many_tiles_a_program(form, tokens):
    problem = Problem(tokens, 1024, 512, 16, 4, torch.bfloat16, **FORMS[form])
    problem["ids"][problem["ids"] == 5] = -1
    problem.check("triton")


def test_no_host_sync():
    router = RouterConfig("sigmoid", selection_bias=True, num_groups=2, capacity_factor=1.0)
    layer, x = MoE(MoEConfig(1024, 512, 16, 4, router, expert_bias=True), **BF16), torch.randn(3000, 1024, **BF16)
    tokens, offsets = torch.arange(32, device="cuda"), torch.arange(0, 33, 2, device="cuda")
    with sync_debug_mode("error"):
        out, routing = layer(x.requires_grad_(), return_routing=True)
        (out.sum() + routing.balance_loss() + routing.z_loss()).backward()
        layer.update_selection_bias()
        presorted = moe_experts_forward(x[:40], layer.experts.w13, layer.experts.w2, tokens, x[0, :32], offsets, 4)
        activated = swiglu(x, 1.702, row_count=offsets[-1])
    assert all(t.isfinite().all() for t in (x.grad, presorted, activated[:32]))


def test_all_to_all_syncs_once_a_forward():
    def on_rank(group):
        layer, x = MoE(MoEConfig(64, 32, 8, 2), group, **BF16), torch.randn(256, 64, **BF16).requires_grad_()
        layer(x).sum().backward()
        with sync_debug_mode("warn"), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            layer(x).sum().backward()
        return [
            w.filename for w in caught if "synchronizing" in str(w.message) and "ep_moe/simulation" not in w.filename
        ]

    (syncs,) = simulate(on_rank, 1)
    assert [name.rpartition("/")[2] for name in syncs] == ["all_to_all.py"]


@pytest.mark.parametrize("kind", ["all_to_all", "static"])
def test_chunks_bound_the_memory_of_inference(kind):
    def peak(group, chunks):
        layer = MoE(MoEConfig(1024, 512, 8, 8), group, transport=TransportConfig(kind, 8192, chunks), **BF16)
        x = torch.randn(8192, 1024, **BF16)
        with torch.no_grad():
            layer(x)
            torch.cuda.reset_peak_memory_stats()
            layer(x)
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    ((whole, chunked),) = simulate(lambda group: (peak(group, 1), peak(group, 8)), 1)
    rows, assignments = 8192 * 1024 * 2, 8 * 8192 * (1024 + 512) * 2
    assert chunked < (3 * rows + assignments) / 8 + 2 * rows < whole  # the documented peak, and the output's two copies


@pytest.mark.parametrize("tokens", [3, 40, 3000])
def test_repeat_runs_are_bit_equal(tokens):
    problem = Problem(tokens, 1024, 512, 16, 8, torch.bfloat16)

    def run():
        with torch.no_grad():
            inference = fused_experts(*(problem[name] for name in ("x", "w13", "w2", "ids", "weights")))
        return [inference, *problem.solve(fused_experts).values()]

    first = run()
    assert all(all(map(torch.equal, first, run())) for _ in range(100))


@pytest.mark.parametrize("tokens", [3, 40, 3000])
def test_a_graph_replays_with_other_routing(tokens):
    problem = Problem(tokens, 1024, 512, 16, 4, torch.bfloat16)
    problem.solve(fused_experts)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = problem.solve(fused_experts)
    problem["ids"].fill_(7)
    graph.replay()
    assert all(map(torch.equal, captured.values(), problem.solve(fused_experts).values()))


def test_new_token_counts_seldom_compile(monkeypatch):
    import triton

    layer, compiled = MoE(MoEConfig(128, 192, 16, 2), **BF16), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda fn, **_: compiled.append(fn.name))
    for tokens in range(1, 2000, 10):
        layer(torch.randn(tokens, 128, **BF16).requires_grad_()).sum().backward()
    assert 0 < len(compiled) <= 30, compiled


def test_threads_compile_a_kernel_once_and_it_outlives_tritons_cache(monkeypatch, tmp_path):
    import triton

    from ep_moe.kernels.triton_ops.permute import rows

    compiled = []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda fn, **_: compiled.append(fn.name))
    x, positions = torch.randn(7, 331, device="cuda"), torch.arange(7, device="cuda", dtype=torch.int32)[:, None]
    with ThreadPoolExecutor(4) as pool:
        sums = list(pool.map(lambda _: rows.sum_rows(x, positions), range(4)))
    assert len(compiled) == 1
    torch.cuda.synchronize()
    rows._sum_rows.device_caches.clear()
    gc.collect()
    assert all(torch.equal(got, x) for got in [*sums, rows.sum_rows(x, positions)])


def test_a_wrong_id_stops_the_program_and_names_the_cause():
    program = """
import torch, ep_moe
x, w = torch.ones(4, 8).cuda(), torch.ones(2, 16, 8).cuda()
print(ep_moe.fused_experts(x, w, w[:, :8], torch.full((4, 1), 99).cuda(), x[:, :1]).cpu())
"""
    result = python("-c", program)
    assert result.returncode != 0
    assert "an expert id is outside" in result.stdout + result.stderr


def test_offsets_past_32_bits():
    """One test for all three cases, so that they do not hold their memory at once."""
    if torch.cuda.mem_get_info()[0] < 36 * 2**30:
        pytest.skip("needs 36 GiB")
    small = Problem(300, 4096, 128, 2, 1, torch.bfloat16)
    small["ids"].fill_(1)
    want = small.exact()

    rows = 2**19 + 300
    large = {name: t[:1].expand(rows, -1).clone() if len(t) == 300 else t for name, t in small.tensors.items()}
    large["ids"].fill_(0)
    for name in ("x", "ids", "weights", "grad"):
        large[name][-300:] = small[name]
    got = small.solve(fused_experts, large)
    assert_close(
        {name: got[name][-300:] if len(got[name]) == rows else got[name][1] for name in got},
        {name: t if len(t) == 300 else t[1] for name, t in want.items()},
        torch.bfloat16,
    )
    torch.testing.assert_close(swiglu(large["x"], 1.702)[-300:], swiglu(small["x"], 1.702), rtol=0, atol=0)
    del large, got

    experts = 2**12 + 2
    large = small.tensors | {name: small[name][1].expand(experts, -1, -1).clone() for name in ("w13", "w2")}
    large["ids"] = small["ids"] * (experts - 1)
    large["w13"][:-1], large["w2"][:-1] = 0, 0
    got = small.solve(fused_experts, large)
    assert_close(
        {name: t[-1] if t.dim() == 3 else t for name, t in got.items()},
        {name: t[-1] if t.dim() == 3 else t for name, t in want.items()},
        torch.bfloat16,
    )


def test_any_program_ids_give_the_same_bits(monkeypatch):
    from ep_moe.kernels.triton_ops import runtime

    device = torch.device("cuda", 0)
    if not runtime.runs_hopper_kernels(device):
        pytest.skip("needs Hopper")
    from ep_moe.kernels.hopper_ops import scheduler

    problem, sms = Problem(3000, 1024, 512, 16, 4, torch.bfloat16), runtime.count_sms(device)
    ids = scheduler.preferred_ids(device, sms)
    assert sorted(ids[:sms].tolist()) == list(range(sms)) != ids[:sms].tolist()
    want = problem.solve(fused_experts)
    monkeypatch.setitem(scheduler._ids, (device, sms), torch.full_like(ids, -7))  # every program wants the same id
    assert all(map(torch.equal, want.values(), problem.solve(fused_experts).values()))


@pytest.mark.parametrize("part", ["short_groups", "long_groups", "fp8", "mxfp4", "transports", "operators"])
def test_no_bad_memory_access(part):
    """Without torch's cache, each tensor is an allocation of its own, whose ends the tool knows."""
    if (tool := shutil.which("compute-sanitizer")) is None:
        pytest.skip("needs compute-sanitizer")
    options = "--error-exitcode=9", "--report-api-errors=no", "--padding=256"
    command = [tool, *options, sys.executable, PROGRAMS / "ragged_kernels.py", part]
    variables = dict(os.environ, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if "Device not supported" in result.stdout:
        pytest.skip("compute-sanitizer cannot attach to this GPU")
    assert "finished\n========= ERROR SUMMARY: 0 errors" in succeeded(result)


@pytest.mark.parametrize("tokens", [1, 5000])
def test_all_to_all_plans_in_a_few_launches(tokens):
    def on_rank(group):
        problem = Problem(tokens, 64, 32, 16, 8, torch.bfloat16)
        arguments = problem.arguments(problem.tensors) | dict(transport=AllToAll(16, group))
        expert_parallel(**arguments)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            expert_parallel(**arguments)
            torch.cuda.synchronize()
        return [e.name for e in profile.events() if e.device_type.name == "CUDA" and "Memcpy" not in e.name]

    (kernels,) = simulate(on_rank, 1)
    assert 0 < len(kernels) <= 13, kernels  # beside the four transfers and the copy to the host
