"""A tool that knows nothing of experts gives one process's result, or an error that names the cause.

`EP_MOE_TOOL_SEEDS=20` tries each tool on that many random models.
"""

import copy
import os
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hosts import TOKENS, build, largest_error, loss, make_mesh, wrap
from tools import RIGHT, TOOLS
from torch import nn
from torch.nn.utils import parametrize

from ep_moe import MoE, MoEConfig, Placement, simulate
from ep_moe.layer.guards import shares
from ep_moe.testing import on_ranks
from ep_moe.training import clip_grad_norm_, load_checkpoint, rebalance, save_checkpoint
from ep_moe.training.state import named_tensors

CONFIG = MoEConfig(16, 8, 4, 2)
X = torch.randn(32, 16, generator=torch.Generator().manual_seed(0))


class Pruned(nn.Module):
    """A buffer and a number for each expert, and a vector that all share."""

    def __init__(self, weight, experts):
        super().__init__()
        self.register_buffer("mask", (weight.detach().abs() > 0.1).float())
        self.gain = nn.Parameter(1 + torch.tensor(experts) / 10)
        self.shared = nn.Parameter(torch.ones(weight.shape[-1]))

    def forward(self, weight):
        return weight * self.mask * self.gain[:, None, None] * self.shared


def prune(layer):
    parametrize.register_parametrization(layer.experts, "w2", Pruned(layer.experts.w2, layer.local_experts))
    layer.experts.dense_parts = ("parametrizations.w2.0.shared",)


def seeded_layer(group=None, **options):
    torch.manual_seed(0)
    return MoE(CONFIG, group, **options)


class Run:
    """Five steps with a tool. With no `world` it is the one process, and draws the same numbers."""

    def __init__(self, name, seed, folder, world=None):
        draw = random.Random(f"{name} {seed}")
        self.moment, _, self.tool = TOOLS[name]
        self.ranks, ep = draw.choice([(2, 2), (2, 2), (4, 2), (4, 4)])
        self.first_use = draw.randrange(4)
        self.folder, self.tokens = folder, TOKENS
        self.mesh = world and make_mesh(world, ep)
        self.model = build("own", world and self.mesh.get_group("ep"))
        if draw.random() < 0.6:
            prune(self.model.layers[0])
        only_experts = draw.random() < 0.3
        for key, weight in self.model.named_parameters():
            weight.requires_grad_("experts" in key or not only_experts)
        self.trained = [weight for weight in self.model.parameters() if weight.requires_grad]

    def train(self):
        model = self.model
        if self.mesh is not None:
            model = wrap(model, "ddp", self.mesh)
            self.tokens = TOKENS.chunk(self.ranks)[dist.get_rank()]
        self.optimizer = torch.optim.SGD(self.trained, lr=0.3, momentum=0.5)
        if self.moment == "optimizer":
            self.optimizer = self.tool(self)
        for step in range(5):
            if self.moment == "weights" and step == self.first_use:
                self.tool(self)
            loss(model, self.tokens).backward()
            if self.moment == "gradients" and step >= self.first_use:
                self.tool(self)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self.model


@pytest.mark.slow_unless("(our_|torchs_norm|adafactor|first_rank|average_parameters).*-0$")
@pytest.mark.parametrize("seed", range(int(os.environ.get("EP_MOE_TOOL_SEEDS", "2"))))
@pytest.mark.parametrize("name", TOOLS)
def test_a_tool_is_right_or_raises(name, seed, tmp_path, monkeypatch):
    _, outcome, _ = TOOLS[name]
    (tmp_path / "alone").mkdir()
    alone = Run(name, seed, tmp_path / "alone")
    want = named_tensors(alone.train())

    def on_rank(world):
        return largest_error(Run(name, seed, tmp_path, world).train(), want)

    if outcome is RIGHT:
        assert max(simulate(on_rank, alone.ranks)) < 1e-4
    else:
        monkeypatch.setattr(shares, "_PATIENCE_SECONDS", 0.1)
        with pytest.raises((RuntimeError, NotImplementedError), match=outcome):
            simulate(on_rank, alone.ranks)


# Without DDP


@on_ranks(2, 4)
def test_a_broadcast_before_the_first_call_raises_on_every_rank(group):
    layer = seeded_layer(group)
    for parameter in layer.parameters():
        dist.broadcast(parameter.data, 0)
    with pytest.raises(RuntimeError, match="w13 has been made equal"), torch.no_grad():
        layer(X)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda ps: [dist.all_reduce(p.grad) for p in ps], "reduced"),
        (lambda ps: nn.utils.clip_grad_norm_(ps, 1e-4), "clip"),
    ],
)
@on_ranks(2)
def test_a_handwritten_loop_that_spoils_the_gradients_raises(group, change, words):
    layer = seeded_layer(group)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        layer(X + group.rank()).square().mean().backward()
        change(list(layer.parameters()))
        optimizer.step()
    with pytest.raises(RuntimeError, match=words):
        layer(X)


@on_ranks(2)
def test_a_late_average_is_noticed_after_more_training_and_is_not_saved(group, tmp_path):
    layer = seeded_layer(group)
    optimizer = torch.optim.Adam(layer.parameters(), lr=1e-3)
    save_checkpoint(tmp_path, layer)
    for step in range(15):
        if step == 5:
            dist.all_reduce(layer.experts.w2.data.div_(2))
        optimizer.zero_grad()
        layer(X).square().sum().backward()
        optimizer.step()
    for use in (lambda: save_checkpoint(tmp_path, layer), lambda: layer(X)):
        with pytest.raises(RuntimeError, match="w2 has been made equal"):
            use()
    load_checkpoint(tmp_path, layer)
    torch.testing.assert_close(layer(X), seeded_layer()(X))


# Experts that are alike on purpose, or by accident


@pytest.mark.parametrize("noise", [0, 1e-3])
@on_ranks(2, 4)
def test_experts_that_all_start_from_one_dense_block_train(group, noise):
    layer = seeded_layer(group)
    for weight in (layer.experts.w13, layer.experts.w2):
        weight.data[:] = torch.randn(weight.shape[1:]) / 4 + noise * torch.randn_like(weight) * group.rank()
    model = wrap(layer, "ddp", make_mesh(group, group.size()))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(model(X).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]


@on_ranks(2)
def test_a_whole_state_dict_loads_even_if_its_experts_repeat(group):
    whole = seeded_layer()
    whole.experts.w2.data[2:] = whole.experts.w2.data[:2]
    layer = seeded_layer(group)
    layer.load_state_dict(whole.state_dict())
    torch.testing.assert_close(wrap(layer, "ddp", make_mesh(group, 2))(X), whole(X))


@on_ranks(2)
def test_ddp_refuses_experts_that_one_seed_has_made_equal_unless_told(group):
    layer = seeded_layer(group)
    nn.init.normal_(layer.experts.w2)
    model = wrap(layer, "ddp", make_mesh(group, 2))
    with pytest.raises(RuntimeError, match="initialization from one seed"):
        model(X)
    layer.experts.is_audited = False
    assert model(X).isfinite().all()


# Parametrizations


class Normalized(nn.Module):
    def forward(self, weight):
        return weight / weight.norm()


class SharedVector(nn.Module):
    """Its length happens to be a rank's number of experts."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(2))

    def forward(self, weight):
        return weight * self.scale.repeat(4)


@pytest.mark.parametrize("kind", [Normalized, SharedVector])
@on_ranks(2)
def test_a_parametrization_that_mixes_experts_is_refused(group, kind):
    layer = seeded_layer(group)
    parametrize.register_parametrization(layer.experts, "w2", kind())
    with pytest.raises(NotImplementedError, match="parametrization of w2 mixes"):
        layer(X)


def test_buffers_follow_their_experts_through_a_move_and_a_checkpoint(tmp_path):
    prune(whole := seeded_layer())
    whole.experts.parametrizations.w2[0].shared.requires_grad_(False)
    whole(X).square().sum().backward()
    want_norm = nn.utils.clip_grad_norm_(whole.parameters(), 1e9)

    def save(group):
        prune(layer := seeded_layer(group, placement=Placement.contiguous(4, 2, spare_slots=2)))
        rebalance(layer, {"experts": Placement([[3, 1, 0], [0, 2, 3]])})
        with pytest.raises(NotImplementedError, match="cannot train with replicas"):
            layer(X)
        layer.experts.parametrizations.w2[0].shared.requires_grad_(False)
        model = wrap(layer, "ddp", make_mesh(group, 2))
        model(X).square().sum().backward()
        torch.testing.assert_close(clip_grad_norm_(model, 1e9), want_norm)
        save_checkpoint(tmp_path, layer)

    def load(group):
        prune(layer := MoE(CONFIG, group))
        load_checkpoint(tmp_path, layer)
        torch.testing.assert_close(layer(X), whole(X))

    simulate(save, 2)
    simulate(load, 3)


# Copies and state_dicts


def test_torchs_checkpoint_of_a_state_dict_loads_at_other_ranks(tmp_path):
    simulate(
        lambda group: dcp.save(
            seeded_layer(group, placement=Placement([[3, 0], [0, 1, 2]])).state_dict(), checkpoint_id=tmp_path
        ),
        2,
    )

    def load(group):
        torch.manual_seed(1)
        layer = MoE(CONFIG, group)
        dcp.load(layer.state_dict(), checkpoint_id=tmp_path)
        torch.testing.assert_close(layer(X), seeded_layer()(X))

    simulate(load, 3)
    simulate(load, 1)


@pytest.mark.slow
@on_ranks(2)
def test_copies_and_optimizers_move_with_the_experts(group):
    """Neither is passed to `rebalance`."""

    def train(layer, move):
        average = copy.deepcopy(layer)
        optimizer = torch.optim.Adam(layer.experts.parameters(), lr=0.01, eps=0.01)
        for step in range(3):
            optimizer.zero_grad()
            layer(X if layer.transport is None else X.chunk(2)[group.rank()]).square().sum().backward()
            optimizer.step()
            move([layer, average][step % 2], step)
            for mean, weight in zip(average.parameters(), layer.parameters(), strict=True):
                mean.data.lerp_(weight.data, 0.5)
        return average(X)

    placements = [Placement([[0, 2], [1, 3]]), Placement([[3, 2], [1, 0]]), Placement([[1, 3], [2, 0]])]
    spread = seeded_layer(group, placement=Placement.contiguous)
    got = train(spread, lambda model, step: rebalance(model, {"experts": placements[step]}))
    torch.testing.assert_close(got, train(seeded_layer(), lambda *_: None))


@on_ranks(2)
def test_a_state_dict_from_before_a_move_is_reordered_or_refused(group):
    layer = seeded_layer(group, placement=Placement.contiguous)
    snapshot = copy.deepcopy(layer.state_dict())
    rebalance(layer, {"experts": Placement([[1, 0], [3, 2]])})
    with pytest.raises(ValueError, match="after a rebalance"):
        snapshot["experts.w2"].lerp_(layer.state_dict()["experts.w2"], 0.5)
    with pytest.raises(ValueError, match="after a rebalance"):
        torch._foreach_lerp_(list(snapshot.values()), list(layer.state_dict().values()), 0.5)
    layer.load_state_dict(snapshot)
    torch.testing.assert_close(layer(X), seeded_layer()(X))
    rebalance(layer, {"experts": Placement([[0, 2], [1, 3]])})
    with pytest.raises(ValueError, match="this rank holds"):
        layer.load_state_dict(snapshot)
