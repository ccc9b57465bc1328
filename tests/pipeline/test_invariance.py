"""With `invariant=True`, a token's output bits depend on that token alone."""

import dataclasses
import functools

import pytest
import torch
from cases import DEVICE, FORMS, GPT_OSS, HALF, TOLERANCE, Problem, assert_close
from transports import with_room

from ep_moe import (
    AllToAll,
    Fp8Weight,
    Int4Weight,
    LoraWeight,
    MoE,
    MoEConfig,
    Mxfp4Weight,
    Nvfp4Weight,
    Phases,
    Placement,
    RouterConfig,
    SharedExpertConfig,
    TransportConfig,
    TwoLevelAllToAll,
    expert_parallel,
    fused_experts,
    kernels,
    reference,
    simulate,
)

DTYPES = [("torch", dtype) for dtype in TOLERANCE] + [("triton", HALF), ("triton", torch.float32)]
ROUTERS = {
    "softmax": RouterConfig(logit_bias=True),
    "grouped": RouterConfig("sigmoid", scale=2.5, selection_bias=True, num_groups=2),
    "unnormalized": RouterConfig(normalize=False),
}
QUANTIZERS = [kind.quantize for kind in (Fp8Weight, Mxfp4Weight, Nvfp4Weight, Int4Weight)]


def assert_invariant(run, *inputs, sizes=(1, 3, 17)):
    """`run` on some of the rows of `inputs`, in another order and without gradients, as on all and in training."""
    whole = run(inputs[0].detach().requires_grad_(), *inputs[1:])
    assert whole.isfinite().all()
    for size in sizes:
        some = torch.randperm(len(whole), device=whole.device)[:size]
        with torch.no_grad():
            assert torch.equal(run(*(tensor[some] for tensor in inputs)), whole[some]), f"in a batch of {size}"


def assert_experts_invariant(problem, backend, convert=lambda weight: weight, **sizes):
    arguments = problem.arguments(problem.tensors)
    tokens = [arguments.pop(name) for name in ("x", "ids", "weights")]
    arguments |= {name: convert(arguments[name]) for name in ("w13", "w2")}

    def run(x, ids, weights):
        return fused_experts(x, ids=ids, weights=weights, **arguments, backend=backend, invariant=True)

    assert_invariant(run, *tokens, **sizes)


def with_adapter(w, rank=16):
    a, b = w.new_empty(len(w), rank, w.shape[2]), w.new_empty(len(w), w.shape[1], rank)
    return LoraWeight(w, a.normal_(std=0.05), b.normal_(std=0.05))


def layer_config(router="softmax", gated=True, sizes=(40, 24, 6, 3), invariant=True):
    shared = SharedExpertConfig(sizes[1] + 8, gated)
    return MoEConfig(*sizes, ROUTERS[router], GPT_OSS, shared_expert=shared, expert_bias=True, invariant=invariant)


def build(config, group=None, **options):
    torch.manual_seed(0)
    return MoE(config, group, device=DEVICE, **options)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("depth", [1, 77, 5000])
def test_the_exact_product_is_as_good_as_its_dtype_whatever_the_order_of_its_sum(dtype, depth):
    x, w = (torch.randn(rows, depth, dtype=torch.float64) for rows in (9, 5))
    x, w = (x * torch.logspace(-3, 3, 9)[:, None]).to(dtype), w.to(dtype)
    x[0], order = 0, torch.randperm(depth)
    got, want = kernels.torch_ops.invariant_linear(x, w), x.double() @ w.double().T
    bound = 4 * torch.finfo(dtype).eps if dtype.itemsize > 2 else torch.finfo(dtype).eps / 16
    assert ((got - want).norm(dim=1) <= bound * want.norm(dim=1) + 1e-14 * want.norm(dim=1)).all()
    assert torch.equal(kernels.torch_ops.invariant_linear(x[:, order], w[:, order]), got)


@pytest.mark.slow_unless("-torch-|gpt-oss.*float16")
@pytest.mark.parametrize(("backend", "dtype"), DTYPES, ids=str)
@pytest.mark.parametrize("form", ["stacked", "gpt-oss"])
def test_the_experts_are_right_and_ignore_the_batch(backend, dtype, form):
    problem = Problem(70, 136, 37, 3, 2, dtype, **FORMS[form])
    assert_close(problem.solve(fused_experts, backend=backend, invariant=True), problem.exact(), dtype)
    assert_experts_invariant(problem, backend)


@pytest.mark.parametrize("convert", [*QUANTIZERS, with_adapter], ids=["fp8", "mxfp4", "nvfp4", "int4", "lora"])
@pytest.mark.slow_unless("torch|fp8|mxfp4|lora")
def test_packed_and_adapted_experts_ignore_the_batch(backend, convert):
    assert_experts_invariant(Problem(40, 128, 128, 2, 2, HALF), backend, convert, sizes=(1, 9))


def test_a_token_is_untouched_by_its_neighbours_nan(backend):
    layer, x = build(layer_config(), backend=backend), torch.randn(4, 40, device=DEVICE)
    alone, x[1], x[2] = layer(x[:1]), torch.nan, torch.inf
    assert torch.equal(layer(x)[:1], alone)


@pytest.mark.slow_unless("-torch-|unnormalized.*float16")
@pytest.mark.parametrize(("backend", "dtype"), DTYPES, ids=str)
@pytest.mark.parametrize(("router", "gated"), [("softmax", True), ("grouped", False), ("unnormalized", True)])
def test_the_router_and_the_shared_expert_ignore_the_batch(backend, dtype, router, gated):
    layer, x = build(layer_config(router, gated), backend=backend, dtype=dtype), torch.randn(37, 40).to(DEVICE, dtype)
    assert_invariant(layer, x, sizes=(1, 5))
    out, routing = layer(x, return_routing=True)
    assert torch.equal(layer(x, torch.ones_like(routing.ids[:, 0]), routing.ids), out)


def test_the_layer_and_its_gradients_are_those_of_the_usual_one(backend):
    x, grad, results = *torch.randn(2, 20, 40, device=DEVICE), []
    for invariant in (True, False):
        layer = build(layer_config(invariant=invariant), backend=backend)
        leaves = dict(layer.named_parameters(), x=x.requires_grad_())
        out = layer(x)
        results.append(dict(zip(leaves, torch.autograd.grad(out, list(leaves.values()), grad), strict=True), out=out))
    assert_close(*results, torch.float32)


@pytest.mark.slow_unless("all_to_all|static")
@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        ([9, 0, 14], {}),
        ([12, 11], dict(waves=3)),
        ([3, 20], dict(chunks=2, placement=Placement([[5, 0, 3, 1], [2, 4, 0]]))),
    ],
)
def test_ranks_give_one_devices_bits_and_the_right_gradients(kind, tokens, options):
    problem = Problem(23, 24, 16, 6, 4, HALF, biased=True)
    problem["ids"][::5, 1], problem["weights"][::5, 1] = -1, torch.nan
    got = problem.solve_on_ranks(tokens, "torch", with_room(kind, max(tokens), **options), invariant=True)
    assert torch.equal(got["out"], problem.solve(fused_experts, backend="torch", invariant=True)["out"])
    assert_close(got, problem.exact(), HALF)


@pytest.mark.slow_unless("torch")
@pytest.mark.parametrize("transport", [AllToAll, functools.partial(TwoLevelAllToAll, ranks_per_node=2, waves=2)])
def test_a_layer_gives_the_same_bits_at_any_number_of_ranks(backend, transport):
    config, x = layer_config(sizes=(40, 24, 8, 3)), torch.randn(16, 40).to(DEVICE, HALF)

    def on_rank(group):
        return build(config, group, transport=transport, backend=backend, dtype=HALF)(x.chunk(4)[group.rank()])

    assert torch.equal(torch.cat(simulate(on_rank, 4)), build(config, backend=backend, dtype=HALF)(x))


@pytest.mark.slow
@pytest.mark.parametrize(("transport", "fullgraph"), [(TransportConfig(), True), (TransportConfig("static", 9), False)])
def test_compiled_code_gives_the_same_bits_and_gradients(transport, fullgraph):
    x = torch.randn(9, 40, device=DEVICE, requires_grad=True)

    def on_rank(group):
        layer = build(layer_config(), group, transport=transport)
        got, want = torch.compile(layer, backend="aot_eager", fullgraph=fullgraph)(x), layer(x)
        assert torch.equal(got, want)
        assert reference.relative_error(*(torch.autograd.grad(out.sum(), x)[0] for out in (got, want))) < 1e-6

    simulate(on_rank, 1)


def test_what_cannot_be_invariant_is_refused():
    problem = Problem(4, 8, 8, 4, 2)
    with pytest.raises(ValueError, match="invariant=True cannot be combined with a capacity_factor"):
        dataclasses.replace(layer_config(), router=RouterConfig(capacity_factor=1.0))
    with pytest.raises(ValueError, match="cannot be combined with a transport with fp8"):
        simulate(lambda group: MoE(layer_config(), group, transport=TransportConfig(fp8=True)), 2)
    with pytest.raises(ValueError, match="cannot be combined with a transport with fp8"):
        problem.solve_on_ranks([2, 2], "torch", functools.partial(AllToAll, fp8=True), invariant=True)
    with pytest.raises(ValueError, match="invariant=True cannot be combined with Phases"):
        simulate(lambda group: problem.solve(Phases, transport=AllToAll(4, group), invariant=True), 1)
    with pytest.raises(ValueError, match="cannot be combined with a post_expert"):
        problem.solve(fused_experts, post_expert=lambda rows, _: rows, invariant=True)


def test_ranks_must_agree_on_it(kind):
    problem = Problem(4, 8, 8, 4, 2)

    def on_rank(group):
        tensors, transport = problem.share(group, [2, 2], kind)
        with pytest.raises(ValueError, match="disagree on invariant"):
            problem.solve(expert_parallel, tensors, transport=transport, invariant=bool(group.rank()))

    simulate(on_rank, 2)


def test_a_transport_of_ones_own_must_have_room_for_every_assignment():
    class Bounded(AllToAll):
        def __init__(self, *args):
            super().__init__(*args)
            self.max_tokens = 3

    with pytest.raises(ValueError, match="max_tokens of 3; multiply that by top_k"):
        Problem(4, 8, 8, 4, 2).solve_on_ranks([2, 2], "torch", Bounded, invariant=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "dtype", "convert"),
    [
        *((form, torch.bfloat16, None) for form in ("stacked", "paired", "gpt-oss")),
        *(("stacked", dtype, None) for dtype in (torch.float16, torch.float32)),
        *(("stacked", torch.bfloat16, convert) for convert in (*QUANTIZERS, with_adapter)),
    ],
)
def test_every_height_of_tile_gives_the_same_bits(form, dtype, convert):
    problem = Problem(4096, 1024, 512, 16, 4, dtype, **FORMS[form])
    assert_experts_invariant(problem, "triton", convert or (lambda weight: weight), sizes=(1, 40, 200, 1000))


@pytest.mark.gpu
@pytest.mark.parametrize("router", ROUTERS)
def test_a_large_layer_ignores_the_batch(router):
    layer = build(layer_config(router, sizes=(1024, 512, 64, 8)), dtype=torch.bfloat16)
    assert_invariant(layer, x := torch.randn(8192, 1024).to(DEVICE, torch.bfloat16), sizes=(1, 40, 300))
    out, routing = layer(x, return_routing=True)
    assert torch.equal(layer(x, torch.ones_like(routing.ids[:, 0]), routing.ids), out)
