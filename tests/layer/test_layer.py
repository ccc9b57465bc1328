import dataclasses
import math

import pytest
import torch
from cases import DEVICE, HALF, assert_close
from torch.utils.checkpoint import checkpoint

from ep_moe import MoE, MoEConfig, RouterConfig, reference, simulate
from ep_moe.cli.configs.config_file import load_config, named_configs

EXPERT_PARAMETERS = ("experts.w13", "experts.w2", "experts.b13", "experts.b2")


def shrunk(name):
    config = load_config(name)
    shared = config.shared_expert and dataclasses.replace(config.shared_expert, intermediate_size=12)
    experts = min(config.num_experts, 24)
    return dataclasses.replace(config, hidden_size=32, intermediate_size=16, num_experts=experts, shared_expert=shared)


def random_layer(config, **options):
    layer = MoE(config, device=DEVICE, **options)
    for name, tensor in layer.state_dict().items():
        if name.endswith(("bias", "b13", "b2")):
            tensor.normal_(std=0.2)
    return layer


def check_on_ranks(config, ranks, backend):
    state = random_layer(config).state_dict()
    xs, grads = torch.randn(2, ranks, 11, config.hidden_size, device=DEVICE)

    def on_rank(group):
        layer = MoE(config, group, backend=backend, device=DEVICE)
        mine = layer.local_experts
        layer.load_state_dict({name: t[mine] if name in EXPERT_PARAMETERS else t for name, t in state.items()})
        x = xs[group.rank(), None].clone().requires_grad_()
        out = layer(x)
        out.backward(grads[group.rank(), None])
        return dict(out=out, x=x.grad) | {name: p.grad for name, p in layer.named_parameters()}

    results = simulate(on_rank, ranks)
    got = {name: [result[name] for result in results] for name in results[0]}
    got = {
        name: torch.cat(parts) if name in (*EXPERT_PARAMETERS, "out", "x") else sum(parts)
        for name, parts in got.items()
    }
    exact = {name: t.double().requires_grad_() for name, t in (state | dict(x=xs)).items()}
    out = torch.stack([reference.moe(x, exact, config) for x in exact["x"]])
    out.backward(grads.double())
    assert_close(got, {name: exact[name].grad for name in got if name != "out"} | dict(out=out), torch.float32)


@pytest.mark.parametrize("name", named_configs())
@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
def test_every_named_model(name, ranks):
    check_on_ranks(shrunk(name), ranks, "torch")


@pytest.mark.slow_unless("deepseek")
@pytest.mark.triton
@pytest.mark.parametrize("name", ["qwen3.5-35b-a3b", "olmoe-1b-7b", "gpt-oss-20b", "deepseek-v3"])
def test_every_kind_of_model_on_kernels(name):
    check_on_ranks(shrunk(name), 2, "triton")


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, dict(selection_bias=True, num_groups=3, top_groups=2), dict(num_groups=15, top_groups=4)],
    ids=["plain", "grouped", "singletons"],
)
def test_routers(backend, score, normalize, options):
    config = MoEConfig(16, 8, 15, 3, RouterConfig(score, normalize, scale=1.5, logit_bias=True, **options))
    layer, x = random_layer(config, backend=backend), torch.randn(150, 16, device=DEVICE)
    exact = {name: t.double().requires_grad_() for name, t in layer.state_dict().items()}
    routing, (ids, weights) = layer.router(x), reference.route(x, exact, config)
    assert torch.equal(routing.ids, ids)
    assert torch.equal(routing.load, ids.flatten().bincount(minlength=15))
    grad = torch.randn_like(weights)
    torch.autograd.backward([routing.weights, weights], [grad.float(), grad])
    got = dict(weights=routing.weights, grad=layer.router.weight.grad)
    assert_close(got, dict(weights=weights, grad=exact["router.weight"].grad), torch.float32)


@pytest.mark.parametrize(
    "router",
    [RouterConfig(), RouterConfig("sigmoid", selection_bias=True, num_groups=3, top_groups=2)],
    ids=["softmax", "grouped"],
)
def test_a_nan_token_spoils_only_its_row(backend, router):
    layer, x = MoE(MoEConfig(32, 16, 6, 2, router), backend=backend, device=DEVICE), torch.randn(8, 32, device=DEVICE)
    clean = layer(x)
    x[2, 0] = math.nan
    out, others = layer(x), torch.arange(8) != 2
    assert out[2].isnan().all()
    torch.testing.assert_close(out[others], clean[others])


def test_half_precision_layer_routes_in_fp32(backend):
    config = shrunk("qwen3.5-35b-a3b")
    layer, x = random_layer(config, backend=backend, dtype=HALF), torch.randn(40, 32, device=DEVICE, dtype=HALF)
    exact = {name: t.double().requires_grad_() for name, t in layer.state_dict().items()}
    (out, routing), want = layer(x, return_routing=True), reference.moe(x, exact, config)
    torch.autograd.backward([out.square().sum(), want.square().sum()])
    assert routing.logits.dtype == torch.float32
    assert_close(dict(out=out, grad=layer.router.weight.grad), dict(out=want, grad=exact["router.weight"].grad), HALF)


def test_capacity_drops_are_counted(backend):
    config = MoEConfig(32, 16, 4, 1, RouterConfig(logit_bias=True, capacity_factor=1.5))
    layer = MoE(config, backend=backend, device=DEVICE)
    layer.router.bias.data[2] = 100
    out = layer(torch.randn(16, 32, device=DEVICE))
    assert out.any(1).tolist() == [True] * 6 + [False] * 10
    assert (layer.router.load.tolist(), layer.router.dropped.tolist()) == ([0, 0, 16, 0], [0, 0, 10, 0])
    layer.router.reset_counters()
    assert not layer.router.load.any()
    check_on_ranks(dataclasses.replace(config, top_k=2, router=RouterConfig(capacity_factor=0.7)), 2, backend)


def test_auxiliary_losses():
    layer, x = MoE(MoEConfig(8, 4, 5, 2)), torch.randn(12, 8)
    _, routing = layer(x, return_routing=True)
    logits = x @ layer.router.weight.T
    shares = logits.topk(2).indices.flatten().bincount(minlength=5) / 24
    pairs = [
        (routing.balance_loss(), 5 * shares @ logits.softmax(-1).mean(0)),
        (routing.z_loss(), logits.exp().sum(-1).log().square().mean()),
    ]
    for pair in pairs:
        torch.testing.assert_close(*pair)
        torch.testing.assert_close(
            *(torch.autograd.grad(loss, layer.router.weight, retain_graph=True) for loss in pair)
        )

    def on_rank(group):
        return layer.router(x.split([0, 3, 9])[group.rank()]).balance_loss(group)

    torch.testing.assert_close(sum(simulate(on_rank, 3)) / 3, pairs[0][1])
    assert layer.router(x[:0]).balance_loss() == layer.router(x[:0]).z_loss() == 0


def test_the_selection_bias_evens_the_load_and_stays_equal_on_all_ranks():
    def on_rank(group):
        layer = MoE(MoEConfig(8, 4, 8, 2, RouterConfig("sigmoid", selection_bias=True)), group)
        torch.manual_seed(group.rank())
        x, peaks = torch.randn(256, 8) + 1, []
        for _ in range(60):
            peaks.append(int(layer.router(x).load.max()))
            layer.update_selection_bias(0.01)
        bias = layer.router.selection_bias.clone()
        layer.eval()(x)
        layer.update_selection_bias(0.01)
        assert torch.equal(layer.router.selection_bias, bias)
        return peaks, bias

    (peaks, bias), (_, other_bias) = simulate(on_rank, 2)
    assert peaks[0] > 2 * 64
    assert peaks[-1] < 1.4 * 64
    assert torch.equal(bias, other_bias)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_with_tied_logits_counts_once(backend, reentrant):
    def on_rank(group):
        layer = MoE(MoEConfig(32, 16, 4, 2), group, backend=backend, device=DEVICE)
        layer.router.weight.data.zero_()
        x = torch.randn(10, 32, device=DEVICE, requires_grad=True)
        checkpoint(layer, x, use_reentrant=reentrant).sum().backward()
        assert layer.router.load.tolist() == [10, 10, 0, 0]
        torch.testing.assert_close(
            (x.grad, layer.experts.w13.grad), torch.autograd.grad(layer(x).sum(), (x, layer.experts.w13))
        )

    simulate(on_rank, 2)


def test_one_seed_gives_one_model_at_any_size():
    def build(group):
        torch.manual_seed(7)
        layers = [MoE(shrunk("tiny"), group) for _ in range(2)]
        return layers[1].state_dict(), layers[0].experts.w2, torch.rand(())

    whole, other_layer, next_draw = build(None)
    assert len({tuple(expert.flatten().tolist()) for expert in [*whole["experts.w2"], *other_layer]}) == 16
    for ranks in (1, 2, 4):
        states, _, draws = zip(*simulate(build, ranks), strict=True)
        assert all(draw == next_draw for draw in draws)
        for name, want in whole.items():
            parts = [state[name] for state in states]
            assert all(torch.equal(got, want) for got in ([torch.cat(parts)] if name in EXPERT_PARAMETERS else parts))


def test_built_on_the_meta_device():
    config = shrunk("deepseek-v3")
    layer = MoE(config, device="meta").to_empty(device="cpu")
    torch.manual_seed(1)
    layer.reset_parameters()
    torch.manual_seed(1)
    torch.testing.assert_close(layer.state_dict(), MoE(config).state_dict(), rtol=0, atol=0)


def test_casting_spares_the_bias_and_the_counters():
    layer = MoE(shrunk("deepseek-v3"))
    layer.router.selection_bias.fill_(1.0001)
    layer.router.load.fill_(2**40 + 1)
    for cast in (layer.bfloat16, lambda: layer.type(torch.float16)):
        router = cast().router
        assert router.weight.itemsize == 2
        assert torch.equal(router.selection_bias, torch.full((24,), 1.0001))
        assert router.load.tolist() == [2**40 + 1] * 24


def test_autocast():
    layer = MoE(shrunk("qwen3.5-35b-a3b"))
    with torch.autocast("cpu", torch.bfloat16):
        out, routing = layer(torch.randn(2, 5, 32), return_routing=True)
    out.sum().backward()
    assert (out.dtype, routing.logits.dtype, layer.experts.w13.grad.dtype) == (
        torch.bfloat16,
        torch.float32,
        torch.float32,
    )


def test_a_wrong_width_on_one_rank_raises_on_all():
    def on_rank(group):
        with pytest.raises(ValueError, match=r"rank 1: x must be \[..., 8\], not \(4, 4\)"):
            MoE(MoEConfig(8, 4, 4, 2), group)(torch.ones(4, 8 >> group.rank()))

    simulate(on_rank, 2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MoEConfig(0, 4, 4, 2), "hidden_size must be a positive integer"),
        (lambda: MoEConfig(8, 4, 4, 5), r"top_k \(5\) exceeds the 4"),
        (lambda: MoEConfig(8, 4, 8, 5, RouterConfig(num_groups=2)), r"top_k \(5\) exceeds the 4"),
        (lambda: MoEConfig(8, 4, 4, 1, RouterConfig(num_groups=3)), "must divide"),
        (lambda: RouterConfig("relu"), "score must be"),
        (lambda: RouterConfig(scale=0), "scale must be"),
        (lambda: RouterConfig(capacity_factor=0), "capacity_factor"),
    ],
)
def test_bad_configs_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda config: MoE("tiny"), TypeError, "config must be a MoEConfig"),
        (lambda config: MoE(config, transport="static"), TypeError, "transport must be a TransportConfig"),
        (lambda config: MoE(config, backend="cuda"), ValueError, "backend must be"),
        (lambda config: MoE(config)([0.0] * 8), TypeError, "x must be a Tensor"),
        (
            lambda config: MoE(config)(torch.ones(8), return_routing=True)[1].balance_loss(0.01),
            TypeError,
            "group must be",
        ),
    ],
)
def test_the_wrong_kind_of_object_is_named(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(MoEConfig(8, 8, 2, 1))
