"""The runner decides once for each form of call. What it has kept must never be applied to a call of another form."""

import collections
import copy
import gc
import itertools
import random
import sys
import weakref
from pathlib import Path

import pytest
import torch
from cases import DEVICE, Problem, assert_close

import ep_moe
from ep_moe import AllToAll, MoE, MoEConfig, StaticAllToAll, expert_parallel, fused_experts, simulate
from ep_moe.options import ExpertOptions
from ep_moe.pipeline import runner as runner_module
from ep_moe.pipeline.runner import ExpertRunner
from ep_moe.testing import on_ranks


def tensors_of(problem):
    return [problem[name] for name in ("x", "ids", "weights", "w13", "w2")]


@pytest.mark.parametrize("seed", range(3))
def test_calls_of_many_forms_in_any_order_equal_the_oracle(seed):
    generator = random.Random(seed)
    names = "x", "weights", "w13", "w2"
    for _ in range(25):
        dtype = generator.choice([torch.float32, torch.float64])
        tokens = generator.choice([0, 1, 5, 9])
        problem = Problem(tokens, 8, 4, 4, generator.choice([1, 2]), dtype, biased=generator.random() < 0.3)
        frozen = generator.sample(names, generator.randrange(len(names)))
        got = problem.solve(fused_experts, frozen=frozen, backend="torch")
        assert_close(got, problem.exact(frozen=frozen), dtype)


def test_a_form_is_decided_once_whatever_the_count_of_tokens(monkeypatch):
    decide = runner_module.decide
    decisions = []
    monkeypatch.setattr(runner_module, "decide", lambda *args: decisions.append(1) or decide(*args))

    def on_rank(group):
        transport = AllToAll(4, group)
        for tokens in (3, 7, 0, 7):
            x, ids, weights, w13, w2 = tensors_of(Problem(tokens, 8, 4, 4, 2))
            assert expert_parallel(x, w13, w2, ids, weights, transport, backend="torch").shape == (tokens, 8)

    simulate(on_rank, 1)
    assert len(decisions) == 1


def test_grad_mode_and_autocast_are_part_of_the_form():
    runner = ExpertRunner(ExpertOptions(backend="torch"))
    tensors = tensors_of(Problem(5, 8, 4, 4, 2))
    tensors[0].requires_grad_()
    for has_grad, dtype in itertools.product([True, False, True], [None, torch.bfloat16, torch.float16, None]):
        with torch.set_grad_enabled(has_grad), torch.autocast(DEVICE, dtype, enabled=dtype is not None):
            out = runner(*tensors)
        assert (out.requires_grad, out.dtype) == (has_grad, dtype or torch.float32)


@pytest.mark.parametrize(
    ("position", "spoil", "message"),
    [
        (0, lambda x: x[:-1], "ids and weights must both be"),
        (0, lambda x: x[:, :-1], "want .T, H."),
        (0, lambda x: x.double(), "cast one"),
        (1, lambda ids: ids + 4, "there are 4 experts"),
        (1, lambda ids: ids.float(), "ids must be int32 or int64"),
        (2, lambda weights: weights[:, :1], "ids and weights must both be"),
        (3, lambda w13: w13[:, :-1], "calls for"),
        (4, lambda w2: None, "w2 must be a tensor"),
    ],
)
def test_bad_input_is_refused_after_a_good_call(position, spoil, message):
    runner = ExpertRunner(ExpertOptions(backend="torch"))
    tensors = [tensor.cpu() for tensor in tensors_of(Problem(5, 8, 4, 4, 2))]
    runner(*tensors)
    tensors[position] = spoil(tensors[position])
    with pytest.raises((TypeError, ValueError), match=message):
        runner(*tensors)


@on_ranks(2)
def test_too_many_tokens_are_refused_after_a_good_call(group):
    runner = ExpertRunner(ExpertOptions(backend="torch"), StaticAllToAll(8, group, 4))
    runner(*tensors_of(Problem(4, 8, 4, 4, 2)))
    with pytest.raises(ValueError, match="rank 1: 5 tokens exceed"):
        runner(*tensors_of(Problem(4 + group.rank(), 8, 4, 4, 2)))


@on_ranks(1)
def test_kept_forms_hold_no_tensor_and_no_transport(group):
    transport = AllToAll(4, group)
    x, ids, weights, w13, w2 = tensors_of(Problem(5, 8, 4, 4, 2))
    expert_parallel(x, w13.requires_grad_(), w2, ids, weights, transport, backend="torch").sum().backward()
    references = [weakref.ref(value) for value in (transport, x, w13, w2)]
    gc.disable()
    try:
        del transport, x, w13, w2
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


@on_ranks(2)
def test_a_copy_of_a_layer_has_a_runner_of_its_own(group):
    torch.manual_seed(0)
    layer = MoE(MoEConfig(8, 4, 4, 2, invariant=True), group, backend="torch")
    x = torch.randn(3, 8)
    want = layer(x)
    twin = copy.deepcopy(layer)
    assert twin.experts.runner.options == layer.experts.runner.options
    assert twin.experts.layout is twin.transport.layout is not layer.transport.layout
    assert torch.equal(twin(x), want)


def test_a_step_enters_few_files_and_functions_outside_the_kernels():
    package = Path(ep_moe.__file__).parent
    left_out = str(package / "kernels"), str(package / "simulation")

    def on_rank(group):
        layer = MoE(MoEConfig(16, 8, 4, 2), group, backend="torch")
        x = torch.randn(6, 16, requires_grad=True)
        for _ in range(4):  # The first calls decide and audit.
            layer(x).sum().backward()
        calls = collections.Counter()

        def note(frame, event, _):
            file = frame.f_code.co_filename
            if event == "call" and file.startswith(str(package)) and not file.startswith(left_out):
                calls[file] += 1

        sys.setprofile(note)
        try:
            layer(x).sum().backward()
        finally:
            sys.setprofile(None)
        return calls

    calls = simulate(on_rank, 2)[0]
    assert len(calls) <= 20, calls
    assert calls.total() <= 130, calls


def test_a_rank_whose_output_gets_no_gradient_still_serves_the_others():
    class StopsGradient(torch.autograd.Function):
        forward = staticmethod(lambda ctx, out: out.clone())
        backward = staticmethod(lambda ctx, grad: None)

    problem = Problem(6, 8, 4, 4, 2)

    def on_rank(group):
        def layer(**arguments):
            out = expert_parallel(**arguments)
            return StopsGradient.apply(out) if group.rank() else out

        tensors, transport = problem.share(group, [3, 3])
        return problem.solve(layer, tensors, transport=transport, backend="torch")["w2"]

    got = torch.cat(simulate(on_rank, 2))
    problem["grad"][3:] = 0
    assert_close(dict(w2=got), dict(w2=problem.exact()["w2"]), torch.float32)
