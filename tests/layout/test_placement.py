"""Placements as values, planning them, and splitting a batch over their replicas."""

import itertools
import random
import time
import tracemalloc

import pytest
import torch
from cases import DEVICE

from ep_moe import Placement, kernels, plan_placement
from ep_moe.kernels.types import SplitTables


def random_case(seed, most_ranks=6):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    experts, ranks = draw.randint(1, 20), draw.randint(1, most_ranks)
    spare = draw.choice([0, draw.randint(0, min(ranks, experts * (ranks - 1))), draw.randint(0, experts * (ranks - 1))])
    load = (torch.randn(experts, generator=generator) * draw.choice([0, 1, 3])).exp().mul(1000).long()
    return load * (torch.rand(experts, generator=generator) < 0.9), ranks, spare


def least_peak(placement, counts):
    """By Hall's theorem: any set of ranks must carry the experts that only they hold."""
    holders = [{r for r, mine in enumerate(placement.experts) if e in mine} for e in range(len(counts))]
    ranks = range(placement.world_size)
    sets = (set(chosen) for size in ranks for chosen in itertools.combinations(ranks, size + 1))
    return max(sum(int(c) for c, h in zip(counts, holders, strict=True) if h <= s) / len(s) for s in sets)


def arrivals(old, new):
    return sum(len(set(now) - set(then)) for then, now in zip(old.experts, new.experts, strict=True))


@pytest.mark.parametrize("seed", range(4))
def test_plans_are_valid_and_splits_are_nearly_the_best_possible(seed):
    for case in range(40 * seed, 40 * seed + 40):
        load, ranks, spare = random_case(case)
        start, later = Placement.contiguous(len(load), ranks, spare), load.flip(0)
        fresh = plan_placement(load, ranks, spare)
        changed = plan_placement(later, ranks, spare, current=fresh)
        assert fresh == plan_placement(load.tolist(), ranks, spare)
        assert changed.rank_loads(later).max() <= fresh.rank_loads(later).max() + ranks
        for placement in (start, fresh, changed):
            assert (placement.num_experts, placement.spare_slots) == (len(load), spare)
            assert list(map(len, placement.experts)) == list(map(len, start.experts))
            loads = placement.rank_loads(later)
            assert loads.sum() == later.sum()
            assert 0 <= loads.max() - least_peak(placement, later) <= 0.02 * loads.max() + ranks, case


def test_a_hot_expert_is_replicated():
    load = [900, 10, 10, 10, 10, 20, 20, 20]
    assert Placement.contiguous(8, 4).rank_loads(load).tolist() == [910, 20, 30, 40]
    placement = plan_placement(load, 4, spare_slots=4)
    assert all(0 in mine for mine in placement.experts)
    assert placement.rank_loads(load).max() <= 251


def test_a_drifting_load_stays_balanced_with_few_moves():
    load = torch.randn(64).mul(0.7).exp()
    current = plan_placement(load, 8, 8)
    assert plan_placement(load * (1 + 0.01 * torch.randn(64)), 8, 8, current=current) is current
    load[:2] *= 8
    counts, kept, fresh = (load * 1e4).long(), plan_placement(load, 8, 8, current=current), plan_placement(load, 8, 8)
    assert kept.rank_loads(counts).max() <= 1.02 * counts.sum() / 8 < current.rank_loads(counts).max()
    assert arrivals(current, kept) < arrivals(current, fresh) / 3


def test_planning_a_large_model_is_quick():
    loads, began = torch.randn(58, 256).exp(), time.process_time()
    placements = [plan_placement(load, 64, 64) for load in loads]
    assert time.process_time() - began < 2
    counts = (loads[0] * 1e4).long()
    assert placements[0].rank_loads(counts).max() <= 1.02 * counts.sum() / 64


@pytest.mark.parametrize("sizes", [(5, 3, 0), (1, 2, 1), (7, 3, 4), (12, 9, 20), (40, 4, 5)], ids=str)
def test_the_kernels_give_each_rank_what_rank_loads_says(sizes, backend):
    experts, ranks, spare = sizes
    placement, ops = (
        plan_placement(torch.rand(experts), ranks, spare),
        kernels.select(backend, torch.device(DEVICE), torch.float32),
    )
    tables = SplitTables(*(table.to(DEVICE) for table in placement._tables))
    batches = [(torch.rand(97 * (rank % 3), 3, device=DEVICE) ** 2 * (experts + 3)).long() - 2 for rank in range(ranks)]
    groupings = [ops.group_by_key(ids, experts, strict=False) for ids in batches]
    offsets = torch.stack([grouping.offsets for grouping in groupings])
    expert_of, rank_of = torch.tensor(
        [(e, r) for r, mine in enumerate(placement.experts) for e in mine], device=DEVICE
    ).T
    loads = torch.zeros(ranks, dtype=torch.int64, device=DEVICE)
    for rank, (ids, grouping) in list(enumerate(zip(batches, groupings, strict=True))):
        details = (grouping.positions, ops.cut_groups(tables, offsets, rank)) if spare else (None, None)
        slots, real = ops.choose_slots(tables.entries[0], spare, ids, *details), (ids >= 0) & (ids < experts)
        assert torch.equal(expert_of[slots[real]], ids[real])
        assert torch.equal(slots[~real], torch.where(ids < 0, ids, ids + spare)[~real])
        loads += rank_of[slots[real]].bincount(minlength=ranks)
    assert torch.equal(loads, placement.rank_loads(offsets.diff().sum(0)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saving_and_loading(tmp_path, encoding):
    placement, path = Placement([[2, 0], [], [1, 2]]), tmp_path / "placement.json"
    placement.save(path)
    assert path.read_text() == '{"version": 1, "experts": [[2, 0], [], [1, 2]]}\n'
    path.write_bytes(f"\r\n{path.read_text().upper()}\r\n".encode(encoding))
    assert Placement.load(path) == placement


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 2, "experts": [[0]]}', "version is 2, but this release reads version 1"),
        ('{"expert": [[0]]}', r"unknown key expert; did you mean experts\?"),
        ('{"experts": [[0]], "experts": [[0]]}', "the key experts appears twice"),
        ('{"experts": [[0, 2]]}', "no rank holds expert 1"),
        ('{"experts": [[0], [1, 1]]}', "rank 1 holds expert 1 twice"),
        ('{"experts": [0, 1]}', "a list of expert numbers for each rank"),
        ('{"experts": [[0.5]]}', "a list of expert numbers for each rank"),
        ('{"experts": [[0', "Expecting"),
        ("[]", "not a JSON object"),
        ("{}", "exactly one key beside version: experts"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ValueError, match=f"bad.json: .*{message}"):
        Placement.load(tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plan_placement([1, float("nan")], 2), "expert 1 has nan"),
        (lambda: plan_placement([1, -1], 2), "not negative"),
        (lambda: plan_placement([[1, 1]], 2), r"load must be \[E\]"),
        (lambda: plan_placement([], 2), r"load must be \[E\]"),
        (lambda: plan_placement([1, 1], 0), "world_size must be a positive integer"),
        (lambda: plan_placement([1, 1], 2, 3), "spare_slots must be from 0 to 2"),
        (lambda: plan_placement([1, 1], 2, 1, current=Placement.contiguous(2, 2)), "0 spare slots, not 2, 2 and 1"),
        (lambda: Placement.contiguous(2, 2).rank_loads([1, 2, 3]), r"counts must be \[2\]"),
        (lambda: Placement.contiguous(2, 2).rank_loads([1, 0.5]), "whole numbers"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("ranks", "spare_share", "from_blocks"), [(2, 0, False), (8, 8, False), (4, 16, True)])
def test_planning_takes_memory_in_step_with_the_experts(ranks, spare_share, from_blocks):
    def peak(experts):
        load = (torch.rand(experts) ** 8 * 1e6).long().sort().values
        spare = experts // spare_share if spare_share else 0
        current = Placement.contiguous(experts, ranks, spare) if from_blocks else None
        tracemalloc.start()
        try:
            plan = plan_placement(load, ranks, spare, current=current)
            memory = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert plan.rank_loads(load).max() < 1.02 * load.sum() / ranks
        return memory

    assert peak(2048) < 6 * peak(512)


def test_the_most_experts_are_planned_in_seconds():
    load = (torch.rand(65536) ** 8 * 1e6).long().sort().values
    start = time.process_time()
    plan = plan_placement(load, 8, 64, current=Placement.contiguous(65536, 8, 64))
    assert time.process_time() - start < 20
    assert plan.rank_loads(load).max() < 1.02 * load.sum() / 8


@pytest.mark.parametrize("seed", range(40))
def test_no_single_trade_would_relieve_a_plans_busiest_rank(seed):
    load, ranks, spare = random_case(seed)
    held = plan_placement(load + 1, ranks, spare).experts
    copies = torch.tensor([expert for mine in held for expert in mine]).bincount()
    piece = ((load + 1).double() / copies * ranks / (load + 1).sum()).tolist()
    totals = [sum(piece[expert] for expert in mine) for mine in held]

    def can_trade(busiest):
        return any(
            2e-4 < piece[given] - piece[taken] < totals[busiest] - totals[rank] - 2e-4
            for rank, theirs in enumerate(held)
            for given in set(held[busiest]) - set(theirs)
            for taken in set(theirs) - set(held[busiest])
        )

    assert not all(can_trade(rank) for rank in range(ranks) if totals[rank] > max(totals) - 1e-9)
