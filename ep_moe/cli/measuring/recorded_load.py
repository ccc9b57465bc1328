"""What borrowing gains: the routed experts under a recorded load, with and without it, and under an even load."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe.cli.measuring.steps import Step, changed_transport, routed_experts, routed_step
from ep_moe.cli.ranks import Rank
from ep_moe.config import Borrow, MoEConfig
from ep_moe.layer.moe import MoE
from ep_moe.layout.placement import Placement
from ep_moe.training.load import read_record
from ep_moe.transport.base import Transport

UNBALANCED = "borrow=false"
_TICKS = 2**30  # An expert that every token chooses has this chance.


class Layer(NamedTuple):
    name: str
    load: Tensor


class Contender(NamedTuple):
    step: Step
    transport: Transport


def read_layers(record: Path, config: MoEConfig) -> list[Layer]:
    layers = [Layer(name, load.double()) for name, load in read_record(record).items() if load.any()]
    if not layers:
        raise ValueError(f"{record} counts no tokens")
    for name, load in layers:
        if len(load) != config.num_experts:
            raise ValueError(f"{record} has {len(load)} experts in {name}, but the config has {config.num_experts}")
    return layers


def median_layer(layers: list[Layer], ranks: int) -> Layer:
    """Half of the layers have a busier rank than this one has."""
    if ranks == 1:
        raise ValueError("--load needs several ranks; start it with torchrun, or pass --ranks")

    def busiest_share(layer: Layer) -> int:
        shares = (layer.load / layer.load.sum() * _TICKS).round()
        return int(Placement.contiguous(len(shares), ranks).rank_loads(shares).max())

    return sorted(layers, key=busiest_share)[len(layers) // 2]


def contenders(layer: MoE, recorded: Layer, tokens: int, mode: str, rank: Rank) -> dict[str, Contender]:
    """Each has a transport of its own, whose traffic starts at zero."""
    config = layer.config
    x = torch.randn(tokens, config.hidden_size, device=rank.device, dtype=rank.dtype)
    even = draw_ids(torch.ones_like(recorded.load), tokens, config.top_k).to(rank.device)
    uneven = draw_ids(recorded.load, tokens, config.top_k).to(rank.device)
    cases: dict[str, tuple[Tensor, Borrow]] = {
        UNBALANCED: (uneven, False),
        "borrow=auto": (uneven, "auto"),
        "borrow=true": (uneven, True),
        "even load, borrow=false": (even, False),
        "even load, borrow=auto": (even, "auto"),
    }
    found = {}
    for name, (ids, borrow) in cases.items():
        transport = changed_transport(layer, rank, borrow=borrow)
        step = routed_step(layer, routed_experts(layer, transport), x, ids, mode == "train")
        found[name] = Contender(step, transport)
    return found


def draw_ids(load: Tensor, tokens: int, top_k: int) -> Tensor:
    """`[tokens, top_k]` distinct experts, each chosen in proportion to its `load`.

    For each token, the experts' chances are laid end to end in a random order. Then `top_k` points, one whole chance
    apart, pick the experts. Drawing them one after another would favor the rare experts.
    """
    chances = (load / load.sum() * top_k).clamp(max=1)
    shortfall = top_k - chances.sum()  # No token can choose an expert twice, so the others take what it has beyond.
    chances += (1 - chances) * shortfall / (1 - chances).sum().clamp(min=1)
    order = torch.rand(tokens, len(load)).argsort(1)
    ends = (chances * _TICKS).ceil().long().clamp(max=_TICKS)[order].cumsum(1)
    points = torch.randint(_TICKS, (tokens, 1)) + torch.arange(top_k) * _TICKS
    return order.gather(1, torch.searchsorted(ends, points, right=True))
