import math
import random

import pytest
import torch
from cases import FORMS, HALF, Problem, assert_close

from ep_moe import simulate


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


def test_repeat_runs_are_bit_equal():
    problem = Problem(48, 32, 16, 16, 8, torch.bfloat16)
    first, *others = (problem.solve_on_ranks([12] * 4, "torch") for _ in range(3))
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)
