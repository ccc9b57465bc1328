"""Runs of a flattened tensor, as ZeRO holds them, in a distributed checkpoint."""

import math
import random

import pytest
import torch

from ep_moe import simulate
from ep_moe.training import shards
from ep_moe.training.fragments import Fragment, boxes


@pytest.mark.parametrize("seed", range(30))
def test_a_few_boxes_hold_just_the_run_in_order(seed):
    draw = random.Random(seed)
    shape = [draw.randint(1, 5) for _ in range(seed % 5)]
    whole = torch.arange(math.prod(shape)).view(shape)
    start, end = sorted(draw.randint(0, whole.numel()) for _ in range(2))
    found = [
        whole[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))] for box in boxes(shape, start, end)
    ]
    assert [value for part in found for value in part.flatten().tolist()] == list(range(start, end))
    assert len(found) <= max(2 * len(shape) - 1, 1)


def test_fragments_load_whole_and_under_other_cuts(tmp_path):
    whole = torch.randn(3, 4, 5)

    def mine(group, cuts, values):
        start, end = cuts[group.rank() : group.rank() + 2]
        return {"w": Fragment.of(values.flatten()[start:end], whole.shape, start)}

    simulate(lambda group: shards.write(tmp_path, mine(group, [0, 7, 7, 60], whole), group), 3)
    plain = {"w": torch.zeros_like(whole)}
    shards.read(tmp_path, plain, None)
    assert torch.equal(plain["w"], whole)
    filled = torch.zeros_like(whole)
    simulate(lambda group: shards.read(tmp_path, mine(group, [0, 43, 60], filled), group), 2)
    assert torch.equal(filled, whole)
