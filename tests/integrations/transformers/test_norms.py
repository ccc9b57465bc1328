"""The families with a norm after each expert: when that norm is fused, and that the results stay transformers'."""

import copy

import pytest
import torch
from cases import assert_close

from ep_moe import Placement, TransportConfig, simulate

families = pytest.importorskip("families")
hosts = pytest.importorskip("hosts")
from ep_moe.integrations.transformers import parallelize  # noqa: E402
from ep_moe.integrations.transformers.interface import expert_modules  # noqa: E402

TOKENS = torch.arange(3, 27).view(2, 12)


@pytest.fixture(params=["ergo", "muse_spark_text"])
def plain(request):
    if request.param not in families.all_families():
        pytest.skip("this release has no such family on the experts interface")
    model = families.tiny_model(request.param).double()
    for norm in norms_of(model):
        torch.nn.init.normal_(norm.weight)
    return model


def norms_of(model):
    return [experts.post_expert_norm for experts in expert_modules(model).values()]


def are_fused(model):
    return {experts.runner.options.post_expert is None for experts in expert_modules(model).values()}


def results(model, tokens):
    """The outputs, and the gradients of the embeddings and of the norms."""
    outputs = model(tokens, use_cache=False)[0]
    outputs.sin().mean(-1).sum().backward()
    return outputs.detach(), model.get_input_embeddings().weight.grad, *(norm.weight.grad for norm in norms_of(model))


def assert_equal_on_two_ranks(plain, is_fused, change=lambda model: None, **options):
    def on_rank(group):
        model = parallelize(copy.deepcopy(plain), group, **options)
        change(model)
        got = results(model, TOKENS[group.rank()][None])
        assert are_fused(model) == {is_fused}
        return got

    outputs, *gradients = zip(*simulate(on_rank, 2), strict=True)
    change(plain)
    got = torch.cat(outputs), *map(sum, gradients)
    assert_close(dict(enumerate(got)), dict(enumerate(results(plain, TOKENS))), torch.float32)


@pytest.mark.parametrize("spare", [0, 2])
def test_the_norm_is_fused(plain, spare):
    experts = next(iter(expert_modules(plain).values())).down_proj.shape[0]
    assert_equal_on_two_ranks(plain, True, placement=Placement.contiguous(experts, 2, spare))


def test_a_later_change_of_eps_is_followed(plain):
    def change(model):
        for norm in norms_of(model):
            norm.eps = 0.5

    assert_equal_on_two_ranks(plain, True, change)


def test_a_norm_with_a_hook_is_called(plain):
    def change(model):
        for norm in norms_of(model):
            norm.register_forward_hook(lambda module, arguments, output: output.tanh())

    assert_equal_on_two_ranks(plain, False, change)


def test_the_experts_compile_into_one_graph(plain):
    def on_rank(group):
        model = parallelize(copy.deepcopy(plain), group, transport=TransportConfig("all_to_all"))
        for experts in expert_modules(model).values():
            experts.compile(backend="aot_eager", fullgraph=True)
        return results(model, TOKENS)

    (got,) = simulate(on_rank, 1)
    assert_close(dict(enumerate(got)), dict(enumerate(results(plain, TOKENS))), torch.float32)


@pytest.mark.parametrize("recomputes", [False, True])
def test_fsdp_keeps_the_norm_fused(plain, recomputes):
    """Two micro-batches, on two copies of two ranks."""
    tokens = torch.arange(3, 51).view(4, 2, 1, 6)

    def on_rank(world):
        mesh = hosts.make_mesh(world, 2)
        model = parallelize(copy.deepcopy(plain), mesh.get_group("ep")).train()
        if recomputes:
            model.gradient_checkpointing_enable()
        hosts.wrap(model, "fsdp", mesh)
        for batch in tokens[world.rank()]:
            _, *gradients = results(model, batch)
        assert are_fused(model) == {True}
        return [world.size() * gradient.full_tensor() for gradient in gradients]

    got = simulate(on_rank, 4)[0]
    _, *want = results(plain, tokens.view(8, 6))
    assert_close(dict(enumerate(got)), dict(enumerate(want)), torch.float32)
