import math
import random

import pytest
import torch
from cases import FORMS, HALF, Problem, assert_close

from ep_moe import AllToAll, expert_parallel, reference, simulate


def check(problem, tokens_per_rank, backend, **extra):
    got = problem.solve_on_ranks(tokens_per_rank, backend, **extra)
    assert_close(got, problem.exact(**extra), problem.dtype)
    return got


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
def test_outputs_and_gradients(backend, ranks):
    tokens = [5 + 3 * rank for rank in range(ranks)]
    check(Problem(sum(tokens), 32, 16, 8, 3, biased=True), tokens, backend)


@pytest.mark.parametrize("seed", range(12))
def test_random_problems(seed):
    draw = random.Random(seed)
    tokens, experts = [draw.choice([0, 1, 7, 40]) for _ in range(draw.randint(1, 6))], draw.randint(1, 13)
    dtype, form = draw.choice([torch.float64, torch.float32, torch.bfloat16]), draw.choice(list(FORMS.values()))
    problem = Problem(
        sum(tokens), draw.randint(8, 40), draw.randint(8, 40), experts, draw.randint(1, experts), dtype, **form
    )
    problem["ids"] = torch.randint(-1, experts, problem["ids"].shape, dtype=draw.choice([torch.int32, torch.int64]))
    problem["weights"] = problem["weights"].masked_fill(problem["ids"] < 0, math.nan).double()
    check(problem, tokens, "torch")


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("tokens", [[5, 0], [0, 0], [1, 37]], ids=str)
def test_every_token_to_one_rank(backend, tokens):
    problem = Problem(sum(tokens), 32, 16, 4, 2, HALF, biased=True)
    problem["ids"] = problem["ids"] % 2
    assert not check(problem, tokens, backend)["w13"][2:].any()


@pytest.mark.usefixtures("poisoned_memory")
def test_the_callers_activation_with_idle_and_empty_ranks(backend):
    problem = Problem(9, 32, 16, 3, 2, biased=True, activation=lambda pre: pre[:, ::2].sin())
    problem["ids"] = problem["ids"] % 2
    check(problem, [5, 0, 4, 0], backend)


@pytest.mark.parametrize(("experts", "held"), [(6, [2, 2, 1, 1]), (2, [1, 1, 0, 0])])
def test_uneven_split(backend, experts, held):
    problem = Problem(20, 32, 16, experts, 2, biased=True)
    assert simulate(lambda group: len(problem.share(group, 5)[1].local_experts), 4) == held
    check(problem, [5] * 4, backend)


def test_more_experts_than_the_first_message_holds():
    check(Problem(30, 4, 2, 601, 8), [10, 20], "torch")


@pytest.mark.parametrize("frozen", [("x",), ("weights",), ("x", "weights"), ("w13", "w2")], ids="+".join)
def test_frozen_arguments(frozen):
    check(Problem(12, 8, 4, 4, 2), [5, 7], "torch", frozen=frozen)


def test_a_token_crosses_once_per_destination():
    problem = Problem(6, 16, 4, 4, 3)
    problem["ids"] = torch.tensor([[0, 1, 2], [2, 3, -1], [-1, -1, -1]] * 2)

    def on_rank(group):
        tensors, transport = problem.share(group, 3)
        del tensors["grad"]
        expert_parallel(**tensors, transport=transport, backend="torch")
        return transport.traffic

    traffic = simulate(on_rank, 2)[0]
    assert (traffic.assignments, traffic.rows) == (5, 3)
    assert traffic.bytes == 2 * 64 + 3 * 8 + 1 * 64  # rows and records out, and the result for rank 1's one row


def test_two_calls_in_flight_share_a_transport():
    problem = Problem(12, 8, 4, 4, 2, torch.float64)

    def twice(run):
        return lambda x, ids, **rest: run(x=run(x=x, ids=ids, **rest), ids=3 - ids, **rest)

    def on_rank(group):
        tensors, transport = problem.share(group, [5, 7])
        return problem.solve(twice(expert_parallel), tensors, transport=transport, backend="torch")

    first, second = simulate(on_rank, 2)
    doubled = problem.tensors | dict(weights=problem["weights"].double())
    want = problem.solve(twice(reference.experts), doubled)
    assert_close({name: torch.cat([first[name], second[name]]) for name in want}, want, torch.float32)


def other_experts(tensors, transport):
    return dict(
        w13=tensors["w13"][:3], w2=tensors["w2"][:3], ids=tensors["ids"] % 6, transport=AllToAll(6, transport.group)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, _: dict(ids=t["ids"] * 0 + 99), r"rank 1: ids\[0, 0\] is 99, but there are 8 experts"),
        (lambda t, _: dict(ids=t["ids"] * 0 + 2**32), r"rank 1: ids\[0, 0\] is 4294967296"),
        (lambda t, _: dict(x=t["x"][0]), r"rank 1: x must be \[T, H\]"),
        (lambda t, _: dict(w13=t["w13"][:3], w2=t["w2"][:3]), "rank 1: this rank holds 4 of the 8 experts"),
        (lambda t, _: dict(backend="fast"), "rank 1: backend must be"),
        (other_experts, "num_experts: rank 0 has 8, rank 1 has 6"),
        (lambda t, _: dict(x=t["x"][:, :8], w13=t["w13"][..., :8], w2=t["w2"][:, :8]), "hidden_size: .* rank 1 has 8"),
        (lambda t, _: {name: t[name].half() for name in ("x", "w13", "w2")}, "dtype: .* rank 1 has torch.float16"),
        (lambda t, _: dict(ids=t["ids"][:, :1], weights=t["weights"][:, :1]), "top_k: rank 0 has 3, rank 1 has 1"),
        (lambda t, _: dict(x=t["x"].clone().requires_grad_()), "x_requires_grad: rank 0 has False, rank 1 has True"),
        (lambda t, _: dict(w2=t["w2"].clone().requires_grad_()), "output_requires_grad"),
    ],
)
def test_bad_input_on_one_rank_raises_on_all_and_the_group_survives(backend, change, message):
    problem = Problem(10, 32, 16, 8, 3)

    def on_rank(group):
        tensors, transport = problem.share(group, 5)
        good = {name: t for name, t in tensors.items() if name != "grad"} | dict(transport=transport, backend=backend)
        with pytest.raises(ValueError, match=message):
            expert_parallel(**good | (change(tensors, transport) if group.rank() == 1 else {}))
        return expert_parallel(**good)

    assert_close(dict(out=torch.cat(simulate(on_rank, 2))), dict(out=problem.exact()["out"]), torch.float32)


def test_repeat_runs_are_bit_equal():
    problem = Problem(48, 32, 16, 16, 8, torch.bfloat16)
    first, *others = (problem.solve_on_ranks([12] * 4, "torch") for _ in range(3))
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)
