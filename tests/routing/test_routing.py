"""The router's defaults, its losses, and replaying what a capacity has thinned."""

import copy
import dataclasses
import pickle
import random

import pytest
import torch
from cases import DEVICE
from layer.test_layer import random_layer

from ep_moe import MoE, MoEConfig, RouterConfig, reference
from ep_moe.testing import on_ranks


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_a_top_1_router_weighs_its_expert_by_its_score_and_learns(backend, score):
    layer = random_layer(MoEConfig(16, 8, 4, 1, RouterConfig(score)), backend=backend)
    x = torch.randn(20, 16, device=DEVICE)
    router = layer.router.weight.detach().double().requires_grad_()
    logits = x.double() @ router.T
    weights, ids = (logits.softmax(-1) if score == "softmax" else logits.sigmoid()).topk(1)
    want = reference.experts(x, layer.experts.w13.detach(), layer.experts.w2.detach(), ids, weights)
    out = layer(x)
    torch.autograd.backward([out.square().sum(), want.square().sum()])
    assert reference.relative_error(out, want) < 1e-5
    assert reference.relative_error(layer.router.weight.grad, router.grad) < 1e-5


@pytest.mark.parametrize("stated", [None, False, True])
@pytest.mark.parametrize(("first", "then"), [(1, 2), (2, 1)])
def test_normalizing_follows_top_k_unless_it_is_stated(stated, first, then):
    config = MoEConfig(16, 8, 4, first, RouterConfig(normalize=stated))
    changed = dataclasses.replace(pickle.loads(pickle.dumps(config)), top_k=then)
    for each in (config, changed):
        assert dataclasses.asdict(each)["router"]["normalize"] is (each.top_k > 1 if stated is None else stated)
        weights = MoE(each).router(torch.randn(5, 16)).weights
        assert torch.allclose(weights.sum(1), torch.ones(5)) == each.router.normalize


@on_ranks(2)
@pytest.mark.parametrize("top_k", [1, 2])
def test_fp64_with_padding_takes_a_rank_with_no_tokens(group, top_k):
    def step(group):
        torch.manual_seed(0)
        layer = MoE(MoEConfig(8, 8, 4, top_k), group, dtype=torch.float64)
        x = torch.randn(tokens, 8, dtype=torch.float64, requires_grad=True)
        out = layer(x, torch.ones(tokens, dtype=torch.bool))
        return out, torch.autograd.grad(out.square().sum(), x)

    tokens = 3 * group.rank()
    torch.testing.assert_close(step(group), step(None))


def training_step(layer, x, **inputs):
    x = x.clone().requires_grad_()
    out, routing = layer(x, **inputs, return_routing=True)
    losses = routing.balance_loss() + routing.z_loss()
    (out.square().sum() + losses).backward()
    gradients = {name: weight.grad for name, weight in layer.named_parameters()}
    return dict(out=out, x=x.grad, losses=losses, ids=routing.ids) | gradients | dict(layer.named_buffers())


@pytest.mark.slow_unless("torch|triton-0")
@pytest.mark.parametrize("seed", range(6))
def test_replaying_thinned_ids_repeats_the_recorded_step_bit_for_bit(backend, seed):
    choose = random.Random(seed).choice
    score = choose(["softmax", "sigmoid"])
    groups = choose([{}, dict(num_groups=2, selection_bias=True)])
    router = RouterConfig(score, normalize=seed > 0, capacity_factor=choose([0.4, 0.9]), **groups)
    layer = random_layer(MoEConfig(16, 8, 8, choose([2, 3, 4]), router), backend=backend)
    twin = copy.deepcopy(layer)
    x = torch.randn(24, 16, device=DEVICE)
    mask = choose([None, torch.arange(24, device=DEVICE) % 5 > 0])
    recorded = training_step(layer, x, mask=mask)
    assert layer.router.dropped.any()
    torch.testing.assert_close(training_step(twin, x, mask=mask, ids=recorded["ids"]), recorded, rtol=0, atol=0)


def test_a_changed_router_replays_just_the_ids_that_were_kept():
    layer = random_layer(MoEConfig(16, 8, 8, 3, RouterConfig(capacity_factor=0.7)))
    x = torch.randn(40, 16, device=DEVICE)
    ids = layer.router(x).ids
    layer.router.weight.data.normal_(std=0.3)
    layer.router.reset_counters()
    routing = layer.router(x, None, ids)
    assert torch.equal(routing.ids, ids)
    assert layer.router.dropped.sum() == (ids < 0).sum()
    scores = (x @ layer.router.weight.T).softmax(-1)
    for token, chosen in enumerate(ids.tolist()):
        kept = [expert for expert in chosen if expert >= 0]
        others = [expert for expert in scores[token].argsort(descending=True).tolist() if expert not in kept]
        total = scores[token, (kept + others)[:3]].sum()
        torch.testing.assert_close(routing.weights[token, ids[token] >= 0], scores[token, kept] / total)


@on_ranks(1, 3)
def test_the_losses_with_absent_experts_follow_their_definitions(group):
    torch.manual_seed(0)
    layer = MoE(MoEConfig(16, 8, 6, 3))
    x = torch.randn(group.size(), 10, 16)
    ids = torch.randint(6, (group.size(), 10, 3)).masked_fill(torch.rand(group.size(), 10, 3) < 0.5, -1)
    mask = torch.rand(group.size(), 10) < 0.8
    rank = group.rank()
    _, routing = layer(x[rank], mask[rank], ids[rank], return_routing=True)
    loss = routing.balance_loss(group)
    got = torch.cat([loss.detach()[None], torch.autograd.grad(loss, layer.router.weight)[0].flatten()])
    torch.distributed.all_reduce(got, group=group)

    chosen = ids[mask][ids[mask] >= 0]
    probabilities = (x[mask] @ layer.router.weight.T).softmax(-1)
    loss = 6 * (chosen.bincount(minlength=6) / len(chosen) * probabilities.mean(0)).sum()
    want = torch.cat([loss.detach()[None], torch.autograd.grad(loss, layer.router.weight)[0].flatten()])
    torch.testing.assert_close(got / group.size(), want)
    logits = x[rank, mask[rank]] @ layer.router.weight.T
    torch.testing.assert_close(routing.z_loss(), logits.logsumexp(-1).square().mean())
