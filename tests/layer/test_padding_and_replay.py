"""`MoE`'s `mask` and `ids`."""

import copy
import math

import pytest
import torch
from cases import DEVICE, assert_close
from layer.test_layer import random_layer
from transports import with_room

from ep_moe import MoE, MoEConfig, RouterConfig, SharedExpertConfig, reference, simulate
from ep_moe.testing import on_ranks
from ep_moe.training import LoadMeter

ROUTERS = {
    "softmax": RouterConfig(),
    "unnormalized": RouterConfig(normalize=False, scale=2.0, logit_bias=True),
    "sigmoid": RouterConfig("sigmoid", selection_bias=True, num_groups=2, capacity_factor=0.9),
}
routers = pytest.mark.parametrize("router", ROUTERS.values(), ids=ROUTERS)
MASK = torch.tensor([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1], [0] * 5], device=DEVICE)


def config_with(router):
    return MoEConfig(16, 8, 6, 2, router, expert_bias=True, shared_expert=SharedExpertConfig(8, gated=True))


def step(layer, x, grad, group=None, **inputs):
    """All that a training step leaves behind."""
    meter, x = LoadMeter(layer), x.clone().requires_grad_()
    out, routing = layer(x, **inputs, return_routing=True)
    losses = routing.balance_loss(group), routing.z_loss()
    torch.autograd.backward([out, sum(losses)], [grad, None])
    if layer.router.selection_bias is not None:
        layer.update_selection_bias()
    found = {name: p.grad for name, p in layer.named_parameters()} | dict(layer.named_buffers()) | meter.take(group)
    return found | dict(out=out, x=x.grad, losses=torch.stack(losses), load=routing.load)


def assert_padding_counts_for_nothing(layer, mask, group=None):
    twin, real = copy.deepcopy(layer), mask.bool()
    x, grad = torch.randn(2, *mask.shape, 16, device=DEVICE).masked_fill(~real[..., None], math.nan)
    got, want = step(layer, x, grad, group, mask=mask), step(twin, x[real], grad[real], group)
    for name in ("out", "x"):
        assert not got[name][~real].any()
        got[name] = got[name][real]
    torch.testing.assert_close(got, want)
    return twin


@routers
@pytest.mark.parametrize("mask", [MASK, MASK * 0], ids=["some", "all"])
def test_padding_with_nan_equals_no_padding(backend, router, mask):
    assert_padding_counts_for_nothing(random_layer(config_with(router), backend=backend), mask)


@on_ranks(3)
def test_padding_travels_nowhere(group, kind):
    layer = MoE(config_with(ROUTERS["sigmoid"]), group, transport=with_room(kind, 5), backend="torch", device=DEVICE)
    twin = assert_padding_counts_for_nothing(layer, MASK[group.rank()], group)
    assert layer.transport.traffic == twin.transport.traffic


@routers
def test_replaying_a_layers_own_choices_changes_no_bit(backend, router):
    layer = random_layer(config_with(RouterConfig(**vars(router) | dict(capacity_factor=None))), backend=backend)
    x, grad = torch.randn(2, 3, 5, 16, device=DEVICE)
    ids = copy.deepcopy(layer)(x, MASK, return_routing=True)[1].ids.view(3, 5, 2).to(torch.int8)
    got, want = step(copy.deepcopy(layer), x, grad, mask=MASK, ids=ids), step(layer, x, grad, mask=MASK)
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("normalize", [False, True])
def test_replay_takes_its_weights_and_gradients_from_the_current_router(backend, score, normalize):
    layer = random_layer(MoEConfig(16, 8, 6, 3, RouterConfig(score, normalize, scale=1.5)), backend=backend)
    x, ids = torch.randn(40, 16, device=DEVICE), torch.randint(-1, 6, (40, 3), device=DEVICE)  # with repeats
    ids[:, 0].clamp_(min=0)
    exact = {name: t.double().requires_grad_() for name, t in layer.state_dict().items()}
    logits = x.double() @ exact["router.weight"].T
    weights = (logits.softmax(-1) if score == "softmax" else logits.sigmoid()).gather(1, ids.clamp(min=0)) * (ids >= 0)
    weights = 1.5 * weights / (weights.sum(1, keepdim=True) if normalize else 1)
    out, want = layer(x, ids=ids), reference.experts(x, exact["experts.w13"], exact["experts.w2"], ids, weights)
    torch.autograd.backward([out.square().sum(), want.square().sum()])
    got = {name: p.grad for name, p in layer.named_parameters()}
    assert_close(got | dict(out=out), {name: exact[name].grad for name in got} | dict(out=want), torch.float32)
    assert torch.equal(layer.router.load, ids[ids >= 0].bincount(minlength=6))


def test_compiled():
    layer, x = random_layer(config_with(ROUTERS["sigmoid"])), torch.randn(3, 5, 16, device=DEVICE)
    ids, compiled = (
        torch.randint(6, (3, 5, 2), device=DEVICE),
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
    )
    found = [torch.autograd.grad(run(x, MASK, ids), layer.parameters(), x) for run in (compiled, layer)]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (dict(mask=torch.ones(5, dtype=torch.bool)), r"mask must be \(4,\) for x \(4, 16\), not \(5,\)"),
        (dict(mask=torch.zeros(4)), "mask must not be floating point"),
        (dict(ids=torch.zeros(4, 3, dtype=torch.long)), r"ids must be \(4, 2\)"),
        (dict(ids=torch.full((4, 2), 2**32)), r"ids\[0, 0\] is 4294967296, but there are 6 experts"),
    ],
)
def test_bad_input_on_one_rank_is_named_on_all(backend, inputs, message):
    def on_rank(group):
        layer = MoE(config_with(RouterConfig()), group, backend=backend, device=DEVICE)
        mine = {name: t.to(DEVICE) for name, t in inputs.items() if group.rank()}
        with pytest.raises((TypeError, ValueError), match=message):
            layer(torch.randn(4, 16, device=DEVICE), **mine)

    simulate(on_rank, 2)
