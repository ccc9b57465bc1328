"""`torch.compile(fullgraph=True)`, and the custom operators behind it."""

import copy
import importlib
import re

import pytest
import torch
from cases import DEVICE, FORMS, GPU, HALF, Problem, assert_close
from processes import ON_CPUS, PROGRAMS, succeeded, torchrun
from project.test_examples import PAGES
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from ep_moe import MoE, MoEConfig, RouterConfig, SharedExpertConfig, TransportConfig, fused_experts, simulate
from ep_moe.training import LoadMeter

COMPILER = "inductor" if GPU else "aot_eager"  # on CPUs, inductor runs once, under torchrun
ROUTER = RouterConfig("sigmoid", scale=2.5, logit_bias=True, selection_bias=True, num_groups=2, capacity_factor=1.5)
CONFIG = MoEConfig(32, 16, 8, 2, ROUTER, expert_bias=True, shared_expert=SharedExpertConfig(16, gated=True))


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


def step(layer, x, forward=None):
    x = x.detach().requires_grad_()
    out = layer(x) if forward is None else forward(x)
    names, parameters = zip(*layer.named_parameters(), strict=True)
    return dict(
        zip(("out", "x", *names), (out, *torch.autograd.grad(out.square().sum(), (x, *parameters))), strict=True)
    )


@pytest.mark.slow_unless("torch")
@pytest.mark.parametrize("form", ["stacked", "paired-transposed", "gpt-oss"])
def test_fused_experts_with_a_changing_token_count(backend, form):
    counter = CompileCounterWithBackend(COMPILER)
    compiled = torch.compile(fused_experts, fullgraph=True, backend=counter)
    for tokens in (5, 9, 14):
        problem = Problem(tokens, 32, 16, 4, 2, HALF, **FORMS[form])
        assert_close(problem.solve(compiled, backend=backend), problem.exact(), HALF)
    assert counter.frame_count == 2  # for the first count, and for any


@pytest.mark.parametrize("has_empty_plan", [True, False])
def test_the_manuals_own_transport(has_empty_plan, tmp_path, monkeypatch):
    """Without `empty_plan` the graph breaks, and the result is right all the same."""
    source = re.search(r"## A transport of your own.*?```python\n(.*?)build =", PAGES["transports.md"], re.DOTALL)[1]
    name = f"with_empty_plan_{has_empty_plan}"
    (tmp_path / f"{name}.py").write_text(source if has_empty_plan else source.replace("def empty_plan", "def unused"))
    monkeypatch.syspath_prepend(tmp_path)

    def on_rank(group):
        layer = MoE(CONFIG, transport=importlib.import_module(name).AllGather(8, group, max_tokens=12), device=DEVICE)
        x, compiled = (
            torch.randn(9, 32, device=DEVICE),
            torch.compile(layer, fullgraph=has_empty_plan, backend=COMPILER),
        )
        assert_close(step(layer, x, compiled), step(layer, x), torch.float32)

    simulate(on_rank, 1)


def test_frozen_arguments_inference_and_autocast():
    compiled, problem = torch.compile(fused_experts, fullgraph=True, backend=COMPILER), Problem(7, 32, 16, 4, 2)
    assert_close(problem.solve(compiled, frozen=("x", "w2")), problem.exact(frozen=("x", "w2")), torch.float32)
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
        out = compiled(**problem.arguments(problem.tensors))
    assert out.dtype == torch.bfloat16
    assert_close(dict(out=out), dict(out=problem.exact()["out"]), torch.bfloat16)


def test_the_callers_activation_breaks_the_graph_and_stays_right():
    problem = Problem(7, 32, 16, 4, 2, activation=lambda pre: pre[:, ::2].sin())
    assert_close(problem.solve(torch.compile(fused_experts, backend=COMPILER)), problem.exact(), torch.float32)


@pytest.mark.slow_unless("auto")
@pytest.mark.parametrize(
    "transport", [None, TransportConfig(), TransportConfig("static", 40, 2, True, waves=2)], ids=str
)
def test_whole_layers_share_their_compiled_code(transport):
    def on_rank(group):
        counter = CompileCounterWithBackend(COMPILER)
        for tokens in (8, 13, 40):
            layer = MoE(CONFIG, transport and group, transport=transport, device=DEVICE)
            twin, x = copy.deepcopy(layer), torch.randn(2, tokens // 2, 32, device=DEVICE)
            got = step(layer, x, torch.compile(layer, fullgraph=True, backend=counter))
            assert_close(got, step(twin, x), torch.float32)
            assert all(map(torch.equal, layer.router.counters(), twin.router.counters()))
        return counter.frame_count

    assert simulate(on_rank, 1) == [2]


def test_a_recomputed_layer_counts_its_tokens_once():
    layer, x = MoE(CONFIG, device=DEVICE), torch.randn(10, 32, device=DEVICE)
    meter, compiled = LoadMeter(layer), torch.compile(layer, fullgraph=True, backend=COMPILER)
    inside = torch.compile(lambda x: checkpoint(layer, x, use_reentrant=False), fullgraph=True, backend=COMPILER)
    for forward in (lambda x: checkpoint(compiled, x, use_reentrant=False), inside):
        want = step(layer, x)
        layer.router.reset_counters()
        meter.take()
        assert_close(step(layer, x, forward), want, torch.float32)
        assert layer.router.load.sum() == meter.take()["experts"].sum() == 20


@pytest.mark.slow
def test_inductor_at_two_ranks():
    assert succeeded(torchrun(2, PROGRAMS / "compiled_ranks.py", **ON_CPUS)).count("equals eager") == 2


def as_leaves(args, differentiable):
    return tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(differentiable and t.requires_grad), args)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "ep_moe":
            self.calls[operator] = args
        return operator(*args, **kwargs or {})


@pytest.mark.slow_unless("^None")
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(
    "transport", [None, TransportConfig(chunks=2, waves=3), TransportConfig("static", 16, waves=3)], ids=str
)
def test_every_operator_passes_opcheck(transport, monkeypatch):
    def on_rank(group):
        layer = MoE(CONFIG, transport and group, transport=transport, device=DEVICE)
        with monkeypatch.context() as patch, Recorder() as recorder:
            patch.setattr(torch.compiler, "is_compiling", lambda: True)  # so that eager code calls the operators
            step(layer, torch.randn(10, 32, device=DEVICE))
        for operator, args in recorder.calls.items():
            torch.library.opcheck(operator, as_leaves(args, differentiable="backward" not in operator.name()))
        return {operator.name().removeprefix("ep_moe::") for operator in recorder.calls}

    experts = "expert_parallel"
    assert simulate(on_rank, 1) == [{"top_k", "top_k_backward", "count", "drop_latest", experts, f"{experts}_backward"}]
