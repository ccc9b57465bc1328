import math
import random

import pytest
import torch
from cases import DEVICE, FORMS, GPT_OSS, GPU, HALF, Problem, assert_close

from ep_moe import SwiGLU, fused_experts, kernels, moe_experts_forward, reference
from ep_moe.pipeline import runner


@pytest.fixture(params=[pytest.param("hopper", marks=pytest.mark.gpu), "tma", "pointers"])
def each_triton_path(request, monkeypatch):
    runtime = pytest.importorskip("ep_moe.kernels.triton_ops.runtime")
    if request.param == "hopper" and not runtime.runs_hopper_kernels(torch.device("cuda", 0)):
        pytest.skip("needs Hopper")
    if request.param == "tma":
        monkeypatch.setattr(runtime, "runs_hopper_kernels", lambda device: False)
    if request.param == "pointers":
        monkeypatch.setattr(runtime, "hardware", lambda device: runtime.Hardware(5, (8, 0)))
    monkeypatch.setattr(runner, "_forms_on_one_device", {})  # A form remembers its backend.
    kernels.select.cache_clear()
    yield
    kernels.select.cache_clear()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_every_form_on_torch(form, dtype):
    Problem(37, 24, 16, 5, 2, dtype, **FORMS[form]).check("torch")


@pytest.mark.usefixtures("each_triton_path", "poisoned_memory")
# The interpreter takes half a minute a form. These three have every option between them.
@pytest.mark.parametrize("form", FORMS if GPU else ["stacked", "paired-transposed", "gpt-oss"])
@pytest.mark.slow_unless("tma|stacked")
def test_every_form_on_large_tiles(form):
    Problem(210, 328, 264, 3, 2, HALF, **FORMS[form]).check("triton")


@pytest.mark.triton
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("form", ["stacked", "paired", "gpt-oss"])
@pytest.mark.parametrize(("tokens", "dtype"), [(1, HALF), (9, torch.float16), (70, HALF), (70, torch.float32)], ids=str)
def test_small_tiles(form, tokens, dtype):
    Problem(tokens, 136, 72, 4, 2, dtype, **FORMS[form]).check("triton")


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("form", ["stacked", "paired-transposed", "biased", "gpt-oss"])
def test_decoding_without_a_sort(backend, form):
    problem = Problem(2, 40, 21, 48, 3, HALF, **FORMS[form])
    problem["ids"][1, 0], problem["weights"][1, 0] = -1, math.nan
    problem.check(backend)


@pytest.mark.parametrize("seed", range(8))
def test_random_problems(backend, seed):
    draw = random.Random(seed)
    experts = draw.randint(1, 9)
    sizes = draw.randint(1, 150), draw.randint(2, 90), draw.randint(2, 70), experts, draw.randint(1, experts)
    problem = Problem(*sizes, draw.choice([torch.float32, torch.float16]), **draw.choice(list(FORMS.values())))
    # Repeated and absent experts, in either integer type.
    problem["ids"] = torch.randint(-1, experts, problem["ids"].shape, dtype=draw.choice([torch.int32, torch.int64]))
    problem.check(backend)


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("form", ["stacked", "paired-transposed", "gpt-oss"])
@pytest.mark.parametrize("own", ["activation", "post_expert"])
def test_the_callers_code_between_the_products(backend, form, own):
    gain = torch.rand(5, 64, device=DEVICE, requires_grad=True)
    code = dict(
        activation=lambda pre: pre[:, :32].relu() * pre[:, 32:].tanh() * gain[0, :32],
        post_expert=lambda rows, experts: rows.tanh() * gain[experts],
    )
    dtype = torch.bfloat16 if backend == "torch" else HALF
    problem = Problem(200 if dtype == torch.bfloat16 else 30, 64, 32, 5, 2, dtype, **FORMS[form] | {own: code[own]})
    problem["ids"][problem["ids"] == 3] = -1
    problem["weights"][problem["ids"] < 0] = math.nan
    got = problem.solve(fused_experts, backend=backend) | dict(gain=gain.grad.clone())
    gain.grad = None
    assert_close(got, problem.exact() | dict(gain=gain.grad), dtype)


def test_experts_with_no_gate(backend):
    problem = Problem(30, 24, 16, 4, 2, activation=torch.relu)
    with pytest.raises(ValueError, match=r"activation returned \(60, 32\), but w2 calls for \(60, 16\)"):
        problem.check(backend)
    problem["w13"] = problem["w13"][:, :16]
    problem.check(backend)


def test_clamps_stop_gradients(backend):
    Problem(40, 32, 16, 3, 2, activation=SwiGLU(1.702, 0.5, 1.0)).check(backend)


def test_gradcheck():
    problem = Problem(4, 3, 2, 3, 2, torch.float64, biased=True)
    names = ["x", "w13", "w2", "weights", "b13", "b2"]

    def function(*tensors):
        return fused_experts(**dict(zip(names, tensors, strict=True)), ids=problem["ids"], backend="torch")

    assert torch.autograd.gradcheck(function, [problem[name].requires_grad_() for name in names])


@pytest.mark.parametrize("frozen", [("x",), ("w13", "w2"), ("weights", "x", "w2")], ids="+".join)
def test_frozen_arguments(backend, frozen):
    Problem(70, 136, 72, 4, 2).check(backend, frozen=frozen)


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
def test_empty_experts_get_exact_zeros(backend, dtype):
    problem = Problem(41, 32, 16, 4, 1, dtype, biased=True)
    problem["ids"] = torch.tensor([0] * 16 + [2] * 25)[:, None]
    for _ in range(3):
        got = problem.check(backend)
        assert not any(got[name][1::2].any() for name in ("w13", "w2", "b13", "b2"))


@pytest.mark.usefixtures("poisoned_memory")
def test_no_tokens(backend):
    assert Problem(0, 32, 16, 4, 2, HALF, biased=True).check(backend)["out"].shape == (0, 32)


@pytest.mark.usefixtures("poisoned_memory")
def test_dropped_slots_ignore_their_weights(backend):
    problem = Problem(2, 32, 16, 4, 2, biased=True)
    problem["ids"], problem["weights"] = (
        torch.tensor([[1, -1], [-1, -1]]),
        torch.tensor([[0.5, math.nan], [math.nan] * 2]),
    )
    got = problem.check(backend)
    assert not got["out"][1].any()
    assert not got["weights"].flatten()[1:].any()


@pytest.mark.parametrize("tokens", [8, 300])
def test_a_nan_token_stays_in_its_row_and_its_expert(backend, tokens):
    problem = Problem(tokens, 64, 64, 4, 1, HALF, activation=GPT_OSS)
    clean = problem.solve(fused_experts, backend=backend)
    problem["x"][3, 5] = math.nan
    got = problem.solve(fused_experts, backend=backend)
    others, other_experts = torch.arange(tokens) != 3, torch.arange(4) != int(problem["ids"][3])
    assert got["out"][3].isnan().all()
    for name, rows in (("out", others), ("x", others), ("w13", other_experts), ("w2", other_experts)):
        assert torch.equal(got[name][rows], clean[name][rows])


def test_odd_width_strided_inputs_and_broadcast_gradient(backend):
    problem = Problem(5, 1025, 7, 3, 2, HALF, transposed=True)
    for name in ("x", "ids", "weights"):
        problem[name] = problem[name].repeat_interleave(2, dim=1)[:, ::2]
    problem["w2"] = problem["w2"].repeat_interleave(2, dim=2)[..., ::2]
    problem["grad"] = torch.ones((), dtype=HALF, device=DEVICE).expand(5, 1025)  # what `y.sum().backward()` sends
    problem.check(backend)


def test_autocast(backend):
    problem, dtype = Problem(70, 136, 72, 4, 2), torch.bfloat16 if backend == "torch" else HALF
    got = problem.solve(torch.autocast(DEVICE, dtype)(fused_experts), backend=backend)
    assert (got["out"].dtype, got["w13"].dtype) == (dtype, torch.float32)
    assert_close(got, problem.exact(), dtype)


def test_backward_keeps_only_the_pre_activation_and_indices(backend):
    problem, saved = Problem(70, 136, 72, 4, 2), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        problem.solve(fused_experts, backend=backend)
    inputs = {t.data_ptr() for t in problem.tensors.values()}
    activations = [t for t in saved if t.numel() and t.data_ptr() not in inputs and t.is_floating_point()]
    assert [t.shape for t in activations] == [(140, 144)]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda p: dict(x=p["x"][None]), ValueError, r"x must be \[T, H\]"),
        (lambda p: dict(x=p["x"][:, 1:]), ValueError, r"x is \(4, 7\) and w2 is"),
        (lambda p: dict(w13=p["w13"].mT), ValueError, r"w13 is \(3, 8, 12\).* calls for \(3, 12, 8\)"),
        (lambda p: dict(w2=p["w2"].half()), TypeError, "w2 is torch.float16, but x is torch.float32"),
        (lambda p: dict(b2=p["w2"][:, 0]), ValueError, "b2 is"),
        (lambda p: dict(w13=p["w13"].chunk(2, 1), interleaved=True), ValueError, "not interleaved"),
        (lambda p: dict(ids=p["ids"].float()), TypeError, "ids must be int32 or int64"),
        (lambda p: dict(ids=p["ids"][:2]), ValueError, "ids and weights must both be"),
        (lambda p: dict(ids=p["ids"] * 0 + 3), ValueError, r"ids\[0, 0\] is 3, but there are 3 experts"),
        (lambda p: dict(ids=p["ids"] * 0 - 2), ValueError, r"ids\[0, 0\] is -2"),
        (lambda p: dict(activation="silu"), TypeError, "must be a SwiGLU"),
        (lambda p: dict(backend="cuda"), ValueError, "backend must be"),
    ],
)
def test_bad_input_is_named(change, error, message):
    problem = Problem(4, 8, 6, 3, 2)
    arguments = {name: t for name, t in problem.tensors.items() if name != "grad"}
    with pytest.raises(error, match=message):
        fused_experts(**arguments | dict(backend="torch") | change(problem))


@pytest.mark.triton
def test_a_named_backend_never_falls_back():
    with pytest.raises(RuntimeError, match=r"Triton backend cannot run.*fp64"):
        Problem(4, 8, 6, 3, 2, torch.float64).check("triton")


def presorted(backend):
    def function(x, w13, w2, ids, weights):
        order = ids.flatten().argsort(stable=True)
        offsets = torch.bincount(ids.flatten() + 1, minlength=len(w2) + 1).cumsum(0)  # the -1s precede every group
        top_k = ids.shape[1]
        return moe_experts_forward(
            x, w13, w2, order // top_k, weights.flatten()[order], offsets, top_k, backend=backend
        )

    return function


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("tokens", [0, 9, 70])
def test_presorted_assignments(backend, tokens):
    problem = Problem(tokens, 136, 72, 4, 2, torch.float16)
    problem["ids"][::3, 0] = -1
    problem["ids"][::6] = -1
    assert_close(problem.solve(presorted(backend)), problem.exact(), torch.float16)


def test_presorted_example(backend):
    eye = torch.eye(4, device=DEVICE)
    x, one = torch.tensor([[1.0, 2, 3, 4]], device=DEVICE), torch.ones(1, 1, device=DEVICE)
    out = presorted(backend)(x, eye[None], eye[None, :, :2], one.long() - 1, one)
    assert out[0].tolist() == pytest.approx([2.193, 7.046, 0, 0], abs=1e-3)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.gpu)])
def test_sums_are_fp32(backend):
    bf16 = dict(dtype=torch.bfloat16, device=DEVICE)
    w13 = torch.tensor([[32.0], [1 / 32]], **bf16).expand(8, 2, 1)  # silu(32) / 32 is 1
    ids, weights = torch.arange(8, device=DEVICE)[None], torch.tensor([[256.0] + [1] * 7], **bf16)
    assert presorted(backend)(torch.ones(1, 1, **bf16), w13, torch.ones(8, 1, 1, **bf16), ids, weights) == 264


@pytest.mark.parametrize(
    ("tokens", "offsets", "message"),
    [
        ([0, 9], [0, 1, 2], "outside hidden_states"),
        ([1, 1], [0, 1, 2], "more than topk"),
        ([0, 1], [0, 2, 1], "decrease"),
        ([0, 1], [0, 1, 3], "within"),
        ([0, 1], [0, 2], r"must be \[3\]"),
    ],
)
def test_bad_presorted_input_is_named(tokens, offsets, message):
    problem = Problem(2, 8, 6, 2, 1)
    with pytest.raises(ValueError, match=message):
        moe_experts_forward(
            problem["x"],
            problem["w13"],
            problem["w2"],
            torch.tensor(tokens),
            torch.ones(2),
            torch.tensor(offsets),
            1,
            backend="torch",
        )


def test_the_oracle_agrees_with_a_loop_over_tokens():
    p = Problem(6, 8, 4, 3, 2, torch.float64)
    want = torch.zeros_like(p["x"])
    for token, k in torch.cartesian_prod(torch.arange(6), torch.arange(2)).tolist():
        expert = p["ids"][token, k]
        gate, up = (p["w13"][expert] @ p["x"][token]).chunk(2)
        want[token] += p["weights"][token, k] * (p["w2"][expert] @ (torch.nn.functional.silu(gate) * up))
    torch.testing.assert_close(reference.experts(p["x"], p["w13"], p["w2"], p["ids"], p["weights"]), want)


def test_a_second_derivative_through_the_callers_activation_is_refused():
    x = torch.randn(5, 8, requires_grad=True)
    ids, weights = torch.zeros(5, 1, dtype=torch.int64), torch.ones(5, 1)
    out = fused_experts(x, torch.randn(2, 8, 8), torch.randn(2, 8, 4), ids, weights, activation=lambda pre: pre[:, :4])
    (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad((slope * x).sum(), x)
