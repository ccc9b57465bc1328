"""Random lives of a model, across hosts and meshes, against one process that lives the same life.

`EP_MOE_LIFECYCLES=500` runs that many seeds.
"""

import contextlib
import copy
import functools
import os
import random

import pytest
import torch
from hosts import CLIP, TOKENS, build, largest_error, loss, make_mesh, wrap
from torch.nn.utils import parametrize

from ep_moe import Placement, TransportConfig, simulate
from ep_moe.training import clip_grad_norm_, load_checkpoint, rebalance, save_checkpoint
from ep_moe.training.state import named_tensors

FROZEN = [(), ("experts",), ("0.experts.w13", "router"), ("embedding", "head", "router", "shared")]
TRANSPORTS = [TransportConfig(), TransportConfig(chunks=2), TransportConfig("static", TOKENS.numel())]


class Life:
    """Its methods are the events. With no `world` it is the one process, and draws the same numbers."""

    EVENTS = ("step", "step", "step", "evaluate", "wrap_again", "go_on_with_a_copy", "cast", "resume", "rebalance")

    def __init__(self, seed, ranks, folder, world=None):
        self.draw, self.ranks, self.folder, self.world = random.Random(seed), ranks, folder, world
        self.experts, self.is_parametrized = self.draw.choice([3, 4, 8]), self.draw.random() < 0.3
        self.dtype, self.frozen, self.originals = torch.float32, self.draw.choice(FROZEN), []
        self.build()
        self.wrap()

    def build(self):
        draw = self.draw
        self.ep = draw.choice([ep for ep in (1, 2, 4) if self.ranks % ep == 0])
        spare_slots, transport, from_meta = (
            draw.choice([None, None, 0, 2]),
            draw.choice(TRANSPORTS),
            draw.random() < 0.3,
        )
        self.is_movable = spare_slots is not None and self.ep > 1 and self.experts > self.ep
        options = {}
        if self.world is not None:
            self.mesh = make_mesh(self.world, self.ep)
            placement = Placement.contiguous(self.experts, self.ep, spare_slots) if self.is_movable else None
            options = dict(group=self.mesh.get_group("ep"), transport=transport, placement=placement)
        with torch.device("meta" if from_meta else "cpu"):
            self.bare = build("own", experts=self.experts, **options)
        if from_meta:
            for module in self.bare.modules():
                module.to_empty(device="cpu", recurse=False)
                getattr(module, "reset_parameters", lambda: None)()
        if self.is_parametrized:
            parametrize.register_parametrization(self.bare.layers[0].experts, "w2", torch.nn.Tanh())
        self.bare.to(self.dtype)

    def wrap(self):
        hosts = ["ddp"] if self.is_movable or self.experts % self.ep else ["ddp", "fsdp"]
        self.host = self.draw.choice(hosts)
        for name, weight in self.bare.named_parameters():
            weight.requires_grad_(not any(part in name for part in self.frozen))
        self.model = self.bare if self.world is None else wrap(self.bare, self.host, self.mesh)
        self.optimizer = torch.optim.SGD(self.bare.parameters(), lr=0.5, momentum=0.5)

    def live(self):
        """Yields each event's name once it has happened."""
        for event in [*self.draw.choices(self.EVENTS, k=7), "step"]:
            # FSDP2 owns the model for good, so what follows starts from a checkpoint.
            if self.host == "fsdp" and event in ("wrap_again", "go_on_with_a_copy", "cast"):
                event = "resume"
            getattr(self, event)()
            yield event

    def step(self):
        parts, defers = self.draw.choice([1, 2]), self.draw.random() < 0.5
        tokens = TOKENS if self.world is None else TOKENS.chunk(self.ranks)[self.world.rank()]
        for left, part in zip(reversed(range(parts)), tokens.chunk(parts), strict=True):
            is_deferred = defers and left and hasattr(self.model, "no_sync")
            with self.model.no_sync() if is_deferred else contextlib.nullcontext():
                (loss(self.model, part) / parts).backward()
        if self.world is None:
            torch.nn.utils.clip_grad_norm_(self.bare.parameters(), CLIP)
        else:
            clip_grad_norm_(self.model, CLIP)
        self.optimizer.step()
        self.optimizer.zero_grad()
        for layer in self.bare.layers:
            layer.update_selection_bias(0.01)

    def evaluate(self):
        with torch.no_grad():
            loss(self.model.eval(), TOKENS)
        self.model.train()

    def wrap_again(self):
        self.frozen, self.last_wrapper = self.draw.choice(FROZEN), self.model
        self.wrap()

    def go_on_with_a_copy(self):
        self.originals.append((self.bare, copy.deepcopy(named_tensors(self.bare))))
        self.bare = copy.deepcopy(self.bare)
        self.wrap()

    def cast(self):
        self.dtype = torch.float64 if self.dtype == torch.float32 else torch.float32
        self.bare.to(self.dtype)
        self.wrap()

    def resume(self):
        """On another mesh, host, transport and placement. The one process copies its state with torch alone."""
        model, optimizer = self.model, self.optimizer
        self.build()
        self.wrap()
        if self.world is None:
            self.model.load_state_dict(model.state_dict())
            self.optimizer.load_state_dict(optimizer.state_dict())
        else:
            save_checkpoint(self.folder, model, optimizer)
            load_checkpoint(self.folder, self.model, self.optimizer)

    def rebalance(self):
        loads = {f"layers.{i}.experts": [self.draw.randrange(9) ** 3 for _ in range(self.experts)] for i in range(2)}
        if self.world is not None and self.is_movable:
            rebalance(self.model, {name: torch.tensor(load) for name, load in loads.items()}, self.optimizer)


@pytest.mark.slow_unless("^[357]$")
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("seed", range(int(os.environ.get("EP_MOE_LIFECYCLES", "8"))))
def test_a_life_across_ranks_equals_that_of_one_process(seed, tmp_path):
    ranks = 2 if seed % 2 else 4
    born = functools.partial(Life, seed, ranks, tmp_path)
    alone = born()
    wanted = [copy.deepcopy(named_tensors(alone.bare)) for _ in alone.live()]

    def on_rank(world):
        life, events = born(world), []
        for event, want in zip(life.live(), wanted, strict=True):
            events.append(f"{event} ({life.host}, EP {life.ep})")
            assert largest_error(life.bare, want) < 2e-5, events
        for original, tensors in life.originals:
            torch.testing.assert_close(named_tensors(original), tensors, rtol=0, atol=0)

    simulate(on_rank, ranks)
