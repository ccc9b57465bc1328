"""A forward keeps the experts' input only if the backward reads it."""

import functools

import pytest
import torch
from cases import DEVICE, Problem
from pipeline.test_pipeline import OWN_ACTIVATION, in_phases
from transport.test_waves import QUICK_KINDS

from ep_moe import (
    Fp8Weight,
    LoraWeight,
    MoE,
    MoEConfig,
    Mxfp4Weight,
    StaticAllToAll,
    TwoLevelAllToAll,
    expert_parallel,
    fused_experts,
    simulate,
)
from ep_moe.kernels.types import fp8_row_layout

HIDDEN = 96  # no other size of these problems equals it
ROW_WIDTHS = HIDDEN, fp8_row_layout(HIDDEN).row_bytes
KINDS = QUICK_KINDS | dict(
    one_device=None,
    two_level=functools.partial(TwoLevelAllToAll, ranks_per_node=1, waves=2),
    bounded=functools.partial(StaticAllToAll, max_tokens=6, chunks=2, fp8=True, waves=2, max_imbalance=1.9),
)
FORMS = ["plain", "fp8 weights", "mxfp4", "lora", "lora on fp8", "fp8 training"]


def run(function, form, tensors, trained):
    """The gradients of the `trained` tensors, and whether rows as wide as the tokens were kept."""
    generator = torch.Generator(DEVICE).manual_seed(0)
    sizes = dict(a=(len(tensors["w2"]), 2, HIDDEN), b=(len(tensors["w2"]), 64, 2))
    tensors = tensors | {name: torch.randn(size, generator=generator, device=DEVICE) for name, size in sizes.items()}
    leaves = {name: tensor.detach().requires_grad_(name in trained) for name, tensor in tensors.items()}
    w13, w2 = leaves["w13"], leaves["w2"]
    if packed := {"fp8 weights": Fp8Weight, "lora on fp8": Fp8Weight, "mxfp4": Mxfp4Weight}.get(form):
        w13, w2 = packed.quantize(w13), packed.quantize(w2)
    if "lora" in form:
        w13 = LoraWeight(w13, leaves["a"], leaves["b"], 0.1)
    precision = "fp8" if form == "fp8 training" else "full"
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        out = function(x=leaves["x"], w13=w13, w2=w2, ids=leaves["ids"], weights=leaves["weights"], precision=precision)
    out.backward(leaves["grad"])
    has_rows = any(tensor.dim() == 2 and len(tensor) and tensor.shape[1] in ROW_WIDTHS for tensor in kept)
    return {name: leaves[name].grad for name in trained}, has_rows


def check(function, form, tensors, unread=("x", "weights", "w2", "b")):
    got, has_rows = run(function, form, tensors, unread)
    assert not has_rows
    want, has_rows = run(function, form, tensors, (*unread, "a" if "lora" in form else "w13"))
    assert has_rows == (form not in ("fp8 weights", "mxfp4"))
    torch.testing.assert_close(got, {name: want[name] for name in got}, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_rows_are_kept_only_for_a_gradient_of_the_first_projection(kind):
    problem = Problem(12, HIDDEN, 32, 4, 2)

    def on_rank(group):
        tensors, transport = problem.share(group, 6, kind)
        for form in FORMS:
            check(functools.partial(expert_parallel, transport=transport, backend="torch"), form, tensors)

    if kind is not None:
        simulate(on_rank, 2)
        return
    for form in FORMS:
        check(functools.partial(fused_experts, backend="torch"), form, problem.tensors)


def test_the_same_holds_in_phases_and_with_an_activation_of_ones_own():
    problem = Problem(12, HIDDEN, 32, 4, 2)

    def on_rank(group):
        tensors, transport = problem.share(group, 6)
        check(functools.partial(in_phases, transport=transport), "plain", tensors)
        # The routing weights' gradient would read the experts' outputs, which are as wide.
        check(functools.partial(expert_parallel, transport=transport, **OWN_ACTIVATION), "plain", tensors, ("x", "w2"))

    simulate(on_rank, 2)


@pytest.mark.parametrize("form", ["plain", "fp8 training"])
def test_the_same_holds_in_compiled_code(form):
    compiled = torch.compile(fused_experts, fullgraph=True, backend="aot_eager")
    check(compiled, form, Problem(12, HIDDEN, 32, 4, 2).tensors)


@pytest.mark.parametrize("invariant", [False, True])
def test_a_frozen_layer_keeps_no_tokens(invariant):
    layer = MoE(MoEConfig(HIDDEN, 32, 4, 2, invariant=invariant), device=DEVICE, dtype=torch.bfloat16)
    x = torch.randn(12, HIDDEN, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    want = torch.autograd.grad(layer(x).sum(), x)
    layer.requires_grad_(False)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        out = layer(x)
    assert x.shape not in [tensor.shape for tensor in kept]
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x), want, rtol=0, atol=0)
