"""What the one pipeline promises every caller: its phases, its derivatives and its sums."""

import contextlib
import functools

import pytest
import torch
from cases import DEVICE, FORMS, Problem, assert_close
from transports import with_room

from ep_moe import (
    AllToAll,
    MoE,
    MoEConfig,
    Phases,
    Placement,
    expert_parallel,
    reference,
    simulate,
    start_expert_parallel,
)
from ep_moe.testing import on_ranks

OWN_ACTIVATION = dict(activation=lambda pre: torch.mul(*pre.tanh().chunk(2, -1)))


def in_phases(**arguments):
    phases = Phases(**arguments)
    return phases.combine(phases.experts(phases.dispatch().wait())).wait()


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("form", [FORMS["gpt-oss"], OWN_ACTIVATION], ids=["fused", "own_activation"])
@pytest.mark.parametrize("placement", [None, Placement.contiguous(5, 2, 1)], ids=["blocks", "a_replica"])
def test_the_phases_one_by_one_equal_the_whole_call(kind, form, placement):
    problem, tokens = Problem(7, 16, 8, 5, 2, **form), [2, 5]

    def on_rank(group):
        tensors, transport = problem.share(group, tokens, with_room(kind, 5, placement=placement))
        whole, phased = (problem.solve(call, tensors, transport=transport) for call in (expert_parallel, in_phases))
        assert_close(phased, whole, problem.dtype)

    simulate(on_rank, 2)


@on_ranks(2)
@pytest.mark.parametrize("fp8", [False, True])
def test_the_phases_of_two_calls_can_interleave(group, kind, fp8):
    kind = functools.partial(kind, fp8=fp8)
    layer, xs = MoE(MoEConfig(16, 8, 4, 2), group, transport=kind, device=DEVICE), torch.randn(2, 6, 16, device=DEVICE)
    w13, w2, routings = layer.experts.w13, layer.experts.w2, list(map(layer.router, xs))
    calls = [Phases(x, w13, w2, r.ids, r.weights, layer.transport) for x, r in zip(xs, routings, strict=True)]
    arrivals = [call.dispatch() for call in calls]
    results = [call.combine(call.experts(rows.wait())) for call, rows in zip(calls, arrivals, strict=True)]
    got, want = torch.stack([result.wait() for result in results]), layer(xs)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), layer.parameters()) for out in (got, want)))


@pytest.mark.parametrize("loss", [torch.sum, lambda out: out.square().sum()], ids=["linear", "square"])
@pytest.mark.parametrize("form", [{}, OWN_ACTIVATION], ids=["fused", "own_activation"])
@pytest.mark.parametrize("of", ["x", "w2", "weights"])
@on_ranks(1, 2)
def test_a_second_derivative_raises(group, loss, form, of):
    problem = Problem(6, 16, 8, 4, 2, **form)
    tensors, transport = problem.share(group, [6 // group.size()] * group.size(), AllToAll)
    source, other = (tensors[name].requires_grad_() for name in (of, "w13"))
    out = expert_parallel(**problem.arguments(tensors), transport=transport)
    (slope,) = torch.autograd.grad(loss(out), source, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(slope.square().sum() + other.sum(), other)


@pytest.mark.parametrize("form", [{}, OWN_ACTIVATION], ids=["fused", "own_activation"])
def test_more_chunks_round_the_weights_gradients_no_more(form):
    problem = Problem(2048, 16, 8, 2, 2, torch.bfloat16, **form)
    exact = problem.exact()

    def error(chunks):
        got = problem.solve_on_ranks([1024] * 2, "torch", with_room(AllToAll, 1024, chunks=chunks))
        return max(reference.relative_error(got[name], exact[name]) for name in ("w13", "w2"))

    assert error(64) < 1.25 * error(1)


MODES = {
    "grad": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": functools.partial(torch.autocast, DEVICE, torch.bfloat16),
}


def begin_whole(**arguments):
    return start_expert_parallel(**arguments).wait


def begin_phases(**arguments):
    phases = Phases(**arguments)
    return lambda: phases.combine(phases.experts(phases.dispatch().wait())).wait()


@pytest.mark.parametrize("begin", [begin_whole, begin_phases])
@pytest.mark.parametrize("form", [{}, OWN_ACTIVATION], ids=["fused", "own_activation"])
@pytest.mark.parametrize("at_start", MODES.values(), ids=MODES)
def test_a_started_call_keeps_the_modes_of_its_start(begin, form, at_start):
    problem = Problem(8, 16, 8, 4, 2, **form)

    def on_rank(group):
        tensors, transport = problem.share(group, 4, functools.partial(AllToAll, fp8=True))
        leaves = [tensors[name].requires_grad_() for name in ("x", "w13", "weights")]

        def solve(later):
            with at_start():
                finish = begin(**problem.arguments(tensors), transport=transport, backend="torch")
            with later():
                out = finish()
            return out, torch.autograd.grad(out.square().sum(), leaves) if out.requires_grad else ()

        want = solve(at_start)
        assert want[0].requires_grad == (at_start not in (torch.no_grad, torch.inference_mode))
        for later in MODES.values():
            torch.testing.assert_close(solve(later), want, rtol=0, atol=0)

    simulate(on_rank, 2)
