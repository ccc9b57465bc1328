import pytest
from cases import Problem, assert_close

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


@pytest.mark.parametrize(("experts", "held"), [(6, [2, 2, 1, 1]), (2, [1, 1, 0, 0])])
def test_uneven_split(backend, experts, held):
    problem = Problem(20, 32, 16, experts, 2, biased=True)
    assert simulate(lambda group: len(problem.share(group, 5)[1].local_experts), 4) == held
    check(problem, [5] * 4, backend)


def test_more_experts_than_the_first_message_holds():
    check(Problem(30, 4, 2, 601, 8), [10, 20], "auto")


@pytest.mark.parametrize("frozen", [("x",), ("weights",), ("x", "weights"), ("w13", "w2")], ids="+".join)
def test_frozen_arguments(frozen):
    check(Problem(12, 8, 4, 4, 2), [5, 7], "torch", frozen=frozen)
