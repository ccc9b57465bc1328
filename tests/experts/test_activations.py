"""The fused activations other than SwiGLU, against the oracle and with every feature that needs a fused one."""

import functools

import pytest
import torch
from cases import DEVICE, FORMS, GPU, HALF, TOLERANCE, Problem, assert_close
from experts.test_formats import MATRICES, Packed
from experts.test_lora import Adapted
from pipeline.test_invariance import assert_experts_invariant

from ep_moe import (
    Fp8Weight,
    GeGLU,
    Int4Weight,
    MoE,
    MoEConfig,
    Mxfp4Weight,
    PostClampSwiGLU,
    ReLU2,
    SharedExpertConfig,
    SiTU,
    fused_experts,
    reference,
)
from ep_moe.kernels import torch_ops
from ep_moe.kernels.torch_ops.activation import activate_with_slopes

# The limits are low enough that random values pass them.
ALL = [GeGLU(), GeGLU("tanh"), SiTU(0.7, 1.5), PostClampSwiGLU(0.6), ReLU2()]
every_activation = pytest.mark.parametrize("activation", ALL, ids=repr)
with_and_without_a_gate = pytest.mark.parametrize("activation", [GeGLU("tanh"), ReLU2()], ids=repr)


@pytest.mark.parametrize("activation", [*ALL, SiTU()], ids=repr)
def test_the_derivatives_are_autograd_s_at_every_magnitude(activation):
    sizes = torch.logspace(-4, 4, 200, dtype=torch.float64)
    parts = [(torch.randn(200) * sizes).requires_grad_() for _ in range(activation.parts)]
    want = activation(*parts)
    got = activate_with_slopes(activation, *parts)
    torch.testing.assert_close(got, (want, *torch.autograd.grad(want.sum(), parts)), rtol=1e-9, atol=1e-10)


@pytest.mark.usefixtures("poisoned_memory")
@every_activation
def test_outputs_and_gradients(activation, backend):
    Problem(9, 40, 72, 2, 2, biased=True, activation=activation).check(backend)


@pytest.mark.triton
def test_situ_keeps_the_digits_of_small_values():
    problem = Problem(9, 40, 24, 2, 2, activation=SiTU())
    problem["x"] = problem["x"] / 1000
    problem.check("triton")


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(
    ("form", "sizes"),
    [("biased", (1, 40, 72)), ("transposed", (1, 40, 72)), ("interleaved", (70, 72, 136)), ("biased", (140, 64, 392))],
)
@pytest.mark.slow_unless("torch|sizes0")
def test_no_gate_in_every_shape_of_tile(form, sizes, backend):
    Problem(*sizes, 2, 1, HALF, **FORMS[form], activation=ReLU2()).check(backend)


@pytest.mark.gpu
@pytest.mark.usefixtures("poisoned_memory")
@every_activation
@pytest.mark.parametrize("sizes", [(1, 2688, 1856), (100, 2816, 704), (3000, 2688, 1856), (3000, 1000, 136)])
def test_many_tiles(activation, sizes):
    problem = Problem(*sizes, 16, 4, torch.bfloat16, biased=True, activation=activation)
    if isinstance(activation, PostClampSwiGLU):
        with_exact_pre_activations(problem)
    problem.check("auto")


def with_exact_pre_activations(problem):
    """A clamp's derivative jumps, so a value that bf16 rounds across the limit would differ wholly from the oracle's.

    Small multiples of 1/16 are exact in bf16.
    """
    density = 24 / problem["x"].shape[1]
    problem["x"] = problem["x"].sign()
    problem["w13"] = problem["w13"].sign() * (torch.rand_like(problem["w13"], dtype=torch.float32) < density) / 8
    problem["b13"] = (16 * problem["b13"]).round() / 16


@pytest.mark.usefixtures("poisoned_memory")
@with_and_without_a_gate
@pytest.mark.slow_unless("torch")
def test_training_in_fp8(activation, backend):
    sizes = (3000, 1024, 1856, 8, 2) if GPU else (9, 128, 160, 2, 1)
    problem = Problem(*sizes, HALF, biased=True, activation=activation)
    got, want = problem.solve(fused_experts, backend=backend, precision="fp8"), problem.exact()
    errors = {name: reference.relative_error(got[name], want[name]) for name in want}
    assert 0.01 < max(errors.values()) < 0.1, errors


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("kind", [Fp8Weight, Mxfp4Weight, Int4Weight])
@pytest.mark.parametrize("tokens", [1, 2000 if GPU else 9])
@pytest.mark.slow_unless("torch")
def test_no_gate_with_packed_weights(kind, tokens, backend):
    problem = Packed(kind, tokens, 128, 160, 2, 2, HALF, biased=True, activation=ReLU2())
    results = problem.solve(problem.packing(fused_experts), frozen=MATRICES, backend=backend)
    with torch.no_grad():
        results["out"] = problem.packing(fused_experts)(**problem.arguments(problem.tensors), backend=backend)
    want = problem.exact(frozen=MATRICES)
    errors = {name: reference.relative_error(results[name], want[name]) for name in want}
    assert max(errors.values()) < (0.1 if kind is Fp8Weight else TOLERANCE[HALF]), errors


@with_and_without_a_gate
@pytest.mark.slow_unless("torch")
def test_lora(activation, backend):
    problem = Adapted(9, 40, 72, 2, 2, ranks=dict(w13=3, w2=5), activation=activation)
    assert_close(problem.solve(fused_experts, backend=backend), problem.exact(), problem.dtype)


@every_activation
def test_invariance(activation):
    problem = Problem(40, 40, 27, 2, 2, activation=activation)
    assert_experts_invariant(problem, "auto", lambda weight: weight, sizes=(1, 3, 9))


@with_and_without_a_gate
def test_across_ranks_in_waves_and_with_loans(activation, kind):
    problem = Problem(19, 16, 8, 8, 2, activation=activation)
    for options in (dict(waves=2), dict(borrow=True)):
        got = problem.solve_on_ranks([12, 7], "torch", functools.partial(kind, **options))
        assert_close(got, problem.exact(), problem.dtype)


@every_activation
def test_one_graph_holds_the_call_and_the_backward_keeps_no_output(activation):
    problem = Problem(9, 16, 24, 3, 2, activation=activation)
    torch.compiler.reset()
    compiled = torch.compile(fused_experts, fullgraph=True, backend="inductor" if GPU else "aot_eager")
    assert_close(problem.solve(compiled), problem.exact(), problem.dtype)
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or t, lambda t: t):
        problem.solve(fused_experts, backend=torch_ops)
    assert [shape for shape in shapes if len(shape) == 2 and shape[0] == 18] == [(18, activation.parts * 24)]


@every_activation
@pytest.mark.parametrize("invariant", [False, True])
def test_the_layer_and_its_shared_expert(activation, invariant):
    config = MoEConfig(16, 8, 4, 2, activation=activation, shared_expert=SharedExpertConfig(12), invariant=invariant)
    layer, x = MoE(config, device=DEVICE), torch.randn(9, 16, device=DEVICE)
    assert layer.experts.w13.shape == (4, activation.parts * 8, 16)
    assert reference.relative_error(layer(x), reference.moe(x, layer.state_dict(), config)) < 1e-5


def test_with_a_function_after_the_experts():
    problem = Problem(9, 16, 24, 3, 2, activation=ReLU2(), post_expert=lambda rows, _: rows.tanh())
    assert_close(problem.solve(fused_experts), problem.exact(), problem.dtype)


def without_a_gate(**form):
    problem = Problem(3, 16, 8, 2, 1, **form)
    return fused_experts(**problem.arguments(problem.tensors), activation=ReLU2())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: GeGLU("erf"), "approximate must be 'none' or 'tanh'"),
        (lambda: SiTU(0), "gate_limit must be positive and finite"),
        (lambda: PostClampSwiGLU(float("nan")), "limit must be positive and finite"),
        (without_a_gate, r"w13 is \(2, 16, 16\), but w2 .* calls for \(2, 8, 16\)"),
        (lambda: without_a_gate(paired=True), "has no gate, so w13 must be one tensor"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
