"""What users do around DDP and FSDP2, against one process. `test_training.py` has the plain step."""

import copy
import functools
import itertools

import pytest
import torch
from hosts import TOKENS, build, largest_error, loss, make_mesh, wrap
from integrations.test_training import HOSTS, check_step, plain_backward
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.utils import parametrizations, parametrize
from torch.optim.swa_utils import AveragedModel

from ep_moe import AllToAll, Placement, simulate
from ep_moe.training import rebalance
from ep_moe.training.state import named_tensors


def on_mesh(ranks, ep, fn, **options):
    """`fn(model, mesh, this rank's tokens)` on every rank."""

    def on_rank(world):
        mesh = make_mesh(world, ep)
        return fn(build("own", mesh.get_group("ep"), **options), mesh, TOKENS.chunk(ranks)[world.rank()])

    return simulate(on_rank, ranks)


def stepped(model, tokens, weights=None):
    plain_backward(model, tokens)
    torch.optim.SGD(weights or model.parameters(), lr=1).step()
    model.zero_grad()
    return model


@pytest.mark.parametrize(
    ("host", "ep", "experts", "apart"),
    [*itertools.product(["ddp", "fsdp"], [2, 4], [8], [False, True]), ("ddp", 1, 8, True), ("ddp", 4, 3, False)],
)
def test_a_grad_scaler_skips_on_every_rank_when_one_expert_overflows(host, ep, experts, apart):
    """If `apart`, the experts have an optimizer of their own. With 3 experts, one rank has none."""
    want = named_tensors(stepped(build("own", experts=experts), TOKENS))

    def on_rank(bare, mesh, tokens):
        model, scaler = wrap(bare, host, mesh), torch.amp.GradScaler("cpu", init_scale=1024)
        groups = [[], []]
        for name, weight in reversed(list(model.named_parameters())):
            groups[apart and "experts" in name].append(weight)
        optimizers = [torch.optim.SGD(group, lr=1) for group in groups if group]

        def overflow(experts, _):
            if mesh.get_rank() == 1:
                experts.w2.register_hook(lambda grad: grad * torch.inf if scaler.get_scale() == 1024 else grad)

        bare.layers[1].experts.register_forward_pre_hook(overflow)
        for step in range(2):
            model.zero_grad()
            scaler.scale(loss(model, tokens)).backward()
            for optimizer in optimizers if step else optimizers[-1:]:
                scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), largest_error(model, want) < 1e-5

    assert on_mesh(4, ep, on_rank, experts=experts) == [(512, True)] * 4


@HOSTS
def test_fp16_autocast_with_a_grad_scaler(host):
    def backward(model, tokens):
        scaler = torch.amp.GradScaler("cpu", init_scale=256)
        with torch.autocast("cpu", torch.float16):
            value = loss(model, tokens)
        scaler.scale(value).backward()
        scaler.unscale_(torch.optim.SGD(model.parameters()))

    check_step(host, 2, backward, tolerance=5e-3)


@HOSTS
@pytest.mark.parametrize("ep", [1, 2, 4])
def test_training_only_the_experts(host, ep):
    def freeze(model):
        for name, weight in model.named_parameters():
            weight.requires_grad_("experts" in name)
        return model

    want = named_tensors(stepped(stepped(freeze(build("own")), TOKENS), TOKENS))

    def on_rank(bare, mesh, tokens):
        return largest_error(stepped(stepped(wrap(freeze(bare), host, mesh), tokens), tokens), want)

    assert max(on_mesh(4, ep, on_rank)) < 1e-5


@HOSTS
def test_experts_that_are_unfrozen_later(host):
    want = named_tensors(stepped(build("own"), TOKENS))

    def on_rank(bare, mesh, tokens):
        bare.layers[0].experts.requires_grad_(False)
        plain_backward(model := wrap(bare, host, mesh), tokens)
        model.zero_grad()
        bare.layers[0].experts.requires_grad_(True)
        return largest_error(stepped(model, tokens), want)

    assert max(on_mesh(4, 2, on_rank)) < 1e-5


class Scaled(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(experts).add(1.0).view(-1, 1, 1))

    def forward(self, weight):
        return weight * self.scale


@HOSTS
def test_parametrized_experts(host):
    def change(model):
        first, second = model.layers
        parametrize.register_parametrization(first.experts, "w2", Scaled(first.local_experts))
        if host == "ddp":  # DTensor lacks its backward
            parametrizations.weight_norm(second.experts, "w13")

    check_step(host, 2, plain_backward, change=change)


@pytest.mark.slow_unless("^2-")
@pytest.mark.parametrize("second", ["ddp", "fsdp", "a copy of the wrapper", "the wrapper in another"])
@pytest.mark.parametrize("ep", [2, 4])
def test_wrapping_again(second, ep):
    want = named_tensors(stepped(stepped(build("own"), TOKENS), TOKENS))

    def on_rank(bare, mesh, tokens):
        first = stepped(wrap(bare, "ddp", mesh), tokens)
        loss(first, tokens)  # a forward that no backward follows
        if second == "a copy of the wrapper":
            model = copy.deepcopy(first)
        else:
            model = wrap(bare, second, mesh) if second in ("ddp", "fsdp") else wrap(first, "ddp", mesh)
        return largest_error(stepped(model, tokens), want)

    assert max(on_mesh(4, ep, on_rank)) < 1e-5


def test_a_model_leaves_ddp_as_it_came():
    def on_rank(bare, mesh, tokens):
        untouched = copy.deepcopy(bare)
        plain_backward(wrapper := wrap(bare, "ddp", mesh), tokens)
        wrapper.zero_grad()
        torch.testing.assert_close(*(named_tensors(stepped(model, tokens)) for model in (bare, untouched)))
        with pytest.raises(RuntimeError, match="DDP overwrites"):
            loss(nn.parallel.DistributedDataParallel(bare), tokens)

    on_mesh(4, 2, on_rank)


def test_fsdp_refuses_to_be_wrapped_again():
    def on_rank(bare, mesh, _):
        wrap(bare, "fsdp", mesh)
        with pytest.raises(ValueError, match="call shard_experts once"):
            wrap(bare, "fsdp", mesh)
        with pytest.raises(ValueError, match="FSDP2 already"):
            wrap(bare, "ddp", mesh)

    on_mesh(2, 2, on_rank)


@pytest.mark.slow
@HOSTS
def test_an_ema_copy(host):
    """FSDP2 copies no module that it holds, so there the copy is made first, and sharded too."""

    def train(bare, tokens, wrapped=lambda model: model):
        if host == "fsdp":
            average = AveragedModel(bare)
            wrapped(average.module)
        model = wrapped(bare)
        if host == "ddp":
            average = AveragedModel(bare)
        for _ in range(3):
            stepped(model, tokens)
            average.update_parameters(bare)
        return average.module

    want = train(build("own"), TOKENS)

    def on_rank(bare, mesh, tokens):
        average = train(bare, tokens, functools.partial(wrap, host=host, mesh=mesh))
        assert largest_error(average, named_tensors(want)) < 1e-5
        with torch.no_grad():
            torch.testing.assert_close(loss(average, TOKENS), loss(want, TOKENS))

    on_mesh(4, 2, on_rank)


@pytest.mark.slow
def test_rebalancing_moves_a_copy_too():
    want, moved = loss(build("own"), TOKENS), Placement([[7, 5, 3, 1], [0, 2, 4, 6]])

    def on_rank(bare, mesh, _):
        twin, layers = copy.deepcopy(bare), dict.fromkeys(["layers.0.experts", "layers.1.experts"], moved)
        for model, arrivals in ((bare, 8), (twin, 0)):
            assert rebalance(model, layers) == arrivals
            torch.testing.assert_close([loss(bare, TOKENS), loss(twin, TOKENS)], [want, want])
        torch.testing.assert_close(twin.state_dict(), bare.state_dict(), rtol=0, atol=0)

    on_mesh(2, 2, on_rank, placement=Placement.contiguous)


def test_rebalancing_one_of_two_layers_that_share_a_transport_is_refused():
    def on_rank(group):
        model = build("own", group, transport=AllToAll(8, group, placement=Placement.contiguous(8, 2)))
        with pytest.raises(ValueError, match="shares its transport with a layer outside"):
            rebalance(model.layers[0], {"experts": torch.arange(8)})

    simulate(on_rank, 2)


@pytest.mark.parametrize("context", [lambda model: model.join(), lambda model: Join([model])], ids=["method", "class"])
@pytest.mark.parametrize("ep", [1, 2])
def test_join_needs_equal_numbers_of_batches(context, ep):
    want = named_tensors(stepped(build("own"), TOKENS))

    def on_rank(bare, mesh, tokens):
        with context(model := wrap(bare, "ddp", mesh)):
            stepped(model, tokens)
        assert largest_error(model, want) < 1e-5
        with pytest.raises(RuntimeError, match="join cannot stand in"), context(model):  # noqa: PT012
            for _ in range(2 * mesh.get_rank()):
                stepped(model, tokens)

    on_mesh(2, ep, on_rank)


def test_fsdp_has_no_join():
    def on_rank(bare, mesh, _):
        with pytest.raises(AttributeError, match="join_hook"):
            Join([wrap(bare, "fsdp", mesh)])

    on_mesh(2, 2, on_rank)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [dict(find_unused_parameters=True), dict(static_graph=True), dict(gradient_as_bucket_view=True)], ids=str
)
@pytest.mark.parametrize("frozen", [(), ("embedding", "head", "router", "shared")], ids=["all", "experts"])
def test_ddps_options(options, frozen):
    def train(model, tokens, wrapped=lambda model: model):
        for name, weight in model.named_parameters():
            weight.requires_grad_(not any(part in name for part in frozen))
        return stepped(stepped(stepped(wrapped(model), tokens), tokens), tokens)

    want = named_tensors(train(build("own"), TOKENS))

    def on_rank(bare, mesh, tokens):
        return largest_error(train(bare, tokens, lambda model: wrap(model, "ddp", mesh, **options)), want)

    assert max(on_mesh(4, 2, on_rank)) < 1e-5
