"""Borrowing experts: it evens the load, and nothing else shows that it happened."""

import functools
import random

import pytest
import torch
from cases import DEVICE, FORMS, HALF, Problem, assert_close
from stand_ins import PeerThreadsOnTorch, StreamedThreads
from torch.utils.checkpoint import checkpoint

from ep_moe import (
    AllToAll,
    Fp8Weight,
    LoraWeight,
    Mxfp4Weight,
    Placement,
    StaticAllToAll,
    TwoLevelAllToAll,
    expert_parallel,
    fused_experts,
    reference,
    simulate,
)

KINDS = {
    "all_to_all": AllToAll,
    "streamed": StreamedThreads,
    "two_level": functools.partial(TwoLevelAllToAll, ranks_per_node=2),
    "static": functools.partial(StaticAllToAll, max_tokens=40),
    "peer_memory": functools.partial(PeerThreadsOnTorch, max_tokens=40),
}
every_kind = pytest.mark.parametrize("name", KINDS)


def borrowing(name="all_to_all", **options):
    return functools.partial(KINDS[name], borrow=True, **options)


def uneven(*sizes, **options):
    """A problem in which the first experts are the busiest."""
    problem = Problem(*sizes, **options)
    popularity = 0.55 ** torch.arange(problem.num_experts, dtype=torch.float32)
    tokens, top_k = problem["ids"].shape
    if tokens:
        problem["ids"] = torch.multinomial(popularity.expand(tokens, -1), top_k)
    return problem


def solve(problem, tokens, kind, call=expert_parallel, backend="torch", **options):
    """The ranks' results put together, and the assignments that each has computed."""

    def on_rank(group):
        tensors, transport = problem.share(group, tokens, kind)
        results = problem.solve(call, tensors, transport=transport, backend=backend, **options)
        return results, transport.traffic.computed

    results, computed = zip(*simulate(on_rank, len(tokens)), strict=True)
    return {name: torch.cat([result[name] for result in results]) for name in results[0]}, computed


def owned_loads(problem, ranks):
    counts = problem["ids"].flatten().bincount(minlength=problem.num_experts)
    return tuple(Placement.contiguous(problem.num_experts, ranks).rank_loads(counts).tolist())


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("seed", range(40))
def test_random_calls_equal_the_oracle(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    name = list(KINDS)[seed % len(KINDS)]
    tokens = [choose([0, 1, 9, 30, 30]) for _ in range(choose([2, 4] if name == "two_level" else [2, 3, 5]))]
    experts = choose([3, 8, 19, 70])
    problem = uneven(sum(tokens), 16, 8, experts, choose([1, 3]), **FORMS[choose(list(FORMS))])
    problem["ids"] = problem["ids"].masked_fill(torch.rand(problem["ids"].shape, device=DEVICE) < 0.1, -1)
    spare = choose([None, None, len(tokens) - 1])
    placement = None if spare is None or experts < len(tokens) else Placement.contiguous(experts, len(tokens), spare)
    kind = borrowing(name, chunks=choose([1, 1, 3]), waves=choose(["auto", 1, 3]), placement=placement)
    frozen = choose([(), (), ("x",), ("weights",), ("w2", "b13"), ("w13", "gate", "up", "w2", "b13", "b2")])
    got = problem.solve_on_ranks(tokens, "torch", kind, frozen=frozen)
    assert_close(got, problem.exact(frozen=frozen), problem.dtype)


@every_kind
def test_the_load_is_evened_and_runs_repeat_to_the_bit(name):
    problem = uneven(4 * 40, 16, 8, 8, 2, **FORMS["gpt-oss"])
    got, computed = solve(problem, [40] * 4, borrowing(name))
    assert_close(got, problem.exact(), problem.dtype)
    torch.testing.assert_close(solve(problem, [40] * 4, borrowing(name))[0], got, rtol=0, atol=0)

    owned = owned_loads(problem, 4)
    assert solve(problem, [40] * 4, functools.partial(KINDS[name], borrow=False))[1] == owned
    node = 2 if name == "two_level" else 4
    assert sum(computed[:node]) == sum(owned[:node])
    assert max(computed) <= sum(owned[:node]) / node + 1 < owned[0] / 1.3


@pytest.mark.parametrize("waves", [1, 3])
@pytest.mark.parametrize("name", ["streamed", "static"])
@pytest.mark.triton
def test_the_triton_kernels(name, waves):
    problem = uneven(24, 32, 16, 6, 2, HALF, biased=True)
    got, computed = solve(problem, [10, 14], borrowing(name, waves=waves), backend="triton")
    assert computed == (24, 24)
    assert_close(got, problem.exact(), HALF)


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("packing", [None, Mxfp4Weight, Fp8Weight])
@pytest.mark.parametrize(("name", "waves"), [("all_to_all", 1), ("streamed", 3), ("static", 2)])
def test_lora_on_plain_and_packed_weights(name, waves, packing):
    problem = uneven(60, 128, 128, 9, 2)
    for factor, shape in dict(a13=(4, 128), b13_=(256, 4), a2=(4, 128), b2_=(128, 4)).items():
        problem[factor] = torch.randn(9, *shape) / 8

    def pack(weight):
        return weight if packing is None else packing.quantize(weight)

    def with_lora(function, w13, w2, a13, b13_, a2, b2_, **arguments):
        return function(w13=LoraWeight(pack(w13), a13, b13_), w2=LoraWeight(pack(w2), a2, b2_), **arguments)

    def merged(w13, w2, a13, b13_, a2, b2_, **arguments):
        w13, w2 = (weight if packing is None else pack(weight).decode() for weight in (w13, w2))
        return reference.experts(w13=w13 + b13_ @ a13, w2=w2 + b2_ @ a2, **arguments).float()

    frozen = ("w13", "w2")
    call = functools.partial(with_lora, expert_parallel)
    got, computed = solve(problem, [20] * 3, borrowing(name, waves=waves), call, frozen=frozen)
    assert computed == (40, 40, 40)
    # An fp8 base quantizes its inputs, which the oracle does not.
    oracle = functools.partial(with_lora, fused_experts, backend="torch") if packing is Fp8Weight else merged
    assert_close(got, problem.solve(oracle, frozen=frozen), problem.dtype)


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("waves", [1, 3])
@pytest.mark.parametrize("name", ["all_to_all", "streamed", "peer_memory"])
def test_training_in_fp8(name, waves):
    problem = uneven(60, 128, 128, 9, 2, biased=True)
    got, computed = solve(problem, [20] * 3, borrowing(name, waves=waves), precision="fp8")
    assert computed == (40, 40, 40)
    alone = problem.solve(fused_experts, backend="torch", precision="fp8")
    for key, want in problem.exact().items():
        # The weights' gradients quantize each expert's rows in runs, and a loan changes those runs.
        assert reference.relative_error(got[key], want) <= 1.2 * reference.relative_error(alone[key], want), key
    per_token = ("out", "x", "weights")
    assert_close(*({key: results[key] for key in per_token} for results in (got, alone)), problem.dtype)


@every_kind
def test_dispatch_in_fp8(name):
    problem = uneven(60, 16, 8, 8, 2)
    want, _ = solve(problem, [30] * 2, functools.partial(AllToAll, fp8=True, borrow=False))
    assert_close(solve(problem, [30] * 2, borrowing(name, fp8=True, waves=2))[0], want, problem.dtype)


@every_kind
def test_an_invariant_call_has_one_devices_bits(name):
    problem = uneven(18, 32, 16, 8, 2, torch.bfloat16, biased=True)
    got, computed = solve(problem, [7, 11], borrowing(name), invariant=True)
    assert computed == (18, 18)
    assert torch.equal(got["out"], problem.solve(fused_experts, backend="torch", invariant=True)["out"])
    assert_close(got, problem.exact(), problem.dtype)


@every_kind
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_layers_and_micro_batches_in_flight_with_recomputation(name, reentrant):
    layers = [uneven(36, 16, 8, 8, 2) for _ in range(2)]
    layers[1]["ids"] = 7 - layers[1]["ids"]

    def model(run, x, matrices, tokens):
        for layer, (w13, w2) in zip(layers, matrices, strict=True):
            x = x + run(x, w13, w2, layer["ids"][tokens], layer["weights"][tokens]).float()
        return x

    def gradients(run, experts, micro_batches):
        matrices = [[layer[key][experts].requires_grad_() for key in ("w13", "w2")] for layer in layers]
        outputs = [model(run, layers[0]["x"][tokens].requires_grad_(), matrices, tokens) for tokens in micro_batches]
        for out in outputs:
            out.square().sum().backward()
        return torch.cat([matrix.grad.flatten(1) for pair in matrices for matrix in pair], dim=1)

    def on_rank(group):
        transport = borrowing(name)(8, group)
        run = functools.partial(expert_parallel, transport=transport, backend="torch")
        if reentrant is not None:
            run = functools.partial(checkpoint, run, use_reentrant=reentrant)
        return gradients(run, transport.local_experts, torch.arange(36).view(2, 3, 6)[group.rank()])

    want = gradients(reference.experts, list(range(8)), [torch.arange(36)])
    assert reference.relative_error(torch.cat(simulate(on_rank, 2)), want) < 1e-5


def test_frozen_weights_send_no_gradient_back():
    problem = Problem(8, 64, 64, 2, 1)
    problem["ids"] = torch.zeros(8, 1, dtype=torch.int64)
    one_matrix = 64 * 64 * 4

    def matrices_sent(group, frozen):
        tensors, transport = problem.share(group, 4, borrowing())
        problem.solve(expert_parallel, tensors, frozen, transport=transport, backend="torch")
        return transport.traffic.bytes // one_matrix

    for frozen, returned in (((), 3), (("w13",), 1), (("w13", "w2"), 0)):
        assert simulate(functools.partial(matrices_sent, frozen=frozen), 2) == [2 * 3, returned]
