"""An RMS norm after each expert, fused: its values, and that the rows still travel while the experts run."""

import functools
import random

import pytest
import torch
from cases import DEVICE, FORMS, HALF, Problem, assert_close
from transport.test_borrowing import KINDS, solve, uneven

from ep_moe import LoraWeight, Nvfp4Weight, ReLU2, reference
from ep_moe.kernels import torch_ops
from ep_moe.kernels.types import Norm
from ep_moe.options import ExpertOptions
from ep_moe.pipeline.runner import ExpertRunner

EPS = 0.25  # This is large enough to show in the results.
either_side = pytest.mark.parametrize("side", ["before", "after"])


def with_scale(problem):
    problem["scale"] = 1 + torch.randn(problem.num_experts, problem["x"].shape[1]) / 2
    return problem


def fused(side, x, ids, weights, w13, w2, scale, b13=None, b2=None, transport=None, **options):
    eps = scale.new_full(scale.shape[:1], EPS)
    norm = Norm(scale, None, eps) if side == "before" else Norm(None, scale, eps)
    return ExpertRunner(ExpertOptions(**options), transport)(x, ids, weights, w13, w2, b13, b2, norm)


def oracle(side, scale, **arguments):
    def norm(rows, experts):
        rows = rows * scale[experts] if side == "before" else rows
        normed = rows / (rows.square().mean(1, keepdim=True) + EPS).sqrt()
        return normed if side == "before" else normed * scale[experts]

    return reference.experts(**arguments, post_expert=norm)


@pytest.mark.usefixtures("poisoned_memory")
@either_side
@pytest.mark.parametrize("form", [FORMS["gpt-oss"], dict(activation=ReLU2(), transposed=True)], ids=["biased", "ergo"])
def test_outputs_and_gradients_equal_the_oracles(backend, form, side):
    tokens, width = (700, 1280) if DEVICE == "cuda" else (30, 48)
    problem = with_scale(Problem(tokens, width, 128, 5, 2, HALF, **form))
    problem["ids"][problem["ids"] == 3] = -1
    want = problem.exact(functools.partial(oracle, side))
    assert_close(problem.solve(functools.partial(fused, side), backend=backend), want, HALF)
    with torch.no_grad():
        out = fused(side, **problem.arguments(problem.tensors), backend=backend)
    assert_close(dict(out=out), dict(out=want["out"]), HALF)


def test_lora_on_a_packed_base(backend):
    problem = with_scale(Problem(30, 128, 128, 3, 2, HALF))
    w13, w2 = (Nvfp4Weight.quantize(problem.tensors.pop(name)) for name in ("w13", "w2"))
    problem["a"] = torch.randn(3, 4, 128).to(HALF) / 8
    problem["b"] = torch.randn(3, 128, 4).to(HALF) / 2

    def ours(a, b, **arguments):
        return fused("after", w13=w13, w2=LoraWeight(w2, a, b, 1.0), backend=backend, **arguments)

    def merged(a, b, **arguments):
        return oracle("after", w13=w13.decode(a.dtype), w2=w2.decode(a.dtype) + b @ a, **arguments)

    assert_close(problem.solve(ours), problem.exact(merged), HALF)


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("seed", range(24))
def test_random_calls_across_ranks_equal_the_oracle(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    tokens = [choose([0, 1, 9, 30, 30]) for _ in range(choose([2, 4]))]
    problem = with_scale(uneven(sum(tokens), 16, 8, choose([3, 8, 19]), choose([1, 3]), **FORMS[choose(list(FORMS))]))
    options = dict(borrow=choose([False, True]), chunks=choose([1, 3]), waves=choose(["auto", 1, 3]))
    kind = functools.partial(list(KINDS.values())[seed % len(KINDS)], **options)
    side = choose(["before", "after"])
    frozen = choose([(), (), ("x",), ("weights",), ("scale",), ("w13", "gate", "up", "w2", "b13", "b2")])
    got, _ = solve(problem, tokens, kind, functools.partial(fused, side), frozen=frozen)
    assert_close(got, problem.exact(functools.partial(oracle, side), frozen=frozen), problem.dtype)


@pytest.mark.triton
def test_the_triton_kernels_report_their_progress_to_a_streamed_combine():
    problem = with_scale(uneven(24, 32, 16, 6, 2, HALF))
    got, _ = solve(problem, [10, 14], KINDS["streamed"], functools.partial(fused, "after"), backend="triton")
    assert_close(got, problem.exact(functools.partial(oracle, "after")), HALF)


def test_it_runs_in_waves(monkeypatch):
    calls = []
    normalize = torch_ops.normalize
    monkeypatch.setattr(torch_ops, "normalize", lambda *args: calls.append(normalize(*args)))
    problem = with_scale(Problem(40, 16, 8, 12, 2))
    solve(problem, [20, 20], functools.partial(KINDS["all_to_all"], waves=3), functools.partial(fused, "after"))
    assert len(calls) == 2 * 3


@either_side
def test_it_compiles_into_one_graph(side):
    problem = with_scale(Problem(20, 16, 8, 3, 2))
    compiled = torch.compile(functools.partial(fused, side), backend="aot_eager", fullgraph=True)
    assert_close(problem.solve(compiled), problem.exact(functools.partial(oracle, side)), problem.dtype)


@pytest.mark.parametrize("option", [dict(invariant=True), dict(precision="fp8")])
def test_what_it_does_not_combine_with_is_refused(option):
    problem = with_scale(Problem(4, 128, 128, 2, 1, torch.bfloat16))
    with pytest.raises(ValueError, match="cannot be combined with a norm after each expert"):
        problem.solve(functools.partial(fused, "after"), **option)
