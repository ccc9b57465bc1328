"""The transport for groups that span nodes."""

import functools
import json
import random
import threading

import pytest
import torch
from cases import HALF, Problem, assert_close
from processes import ON_CPUS, PROGRAMS, on_nodes, succeeded
from transport.test_transports import FAULTS, arguments
from transport.test_waves import assert_same_bits
from transports import conform

from ep_moe import Placement, TwoLevelAllToAll, expert_parallel, plan_placement, simulate
from ep_moe.cli import main

IN_PAIRS = functools.partial(TwoLevelAllToAll, ranks_per_node=2)
WITH_REPLICAS = functools.partial(Placement.contiguous, spare_slots=3)


@pytest.mark.slow_unless("node")
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(
    ("ranks", "options", "placement"),
    [
        (6, dict(ranks_per_node=2, waves=3), None),
        (4, dict(ranks_per_node=2, chunks=2, fp8=True), WITH_REPLICAS),
        (2, dict(ranks_per_node=1), None),
        (2, {}, None),
    ],
    ids=["three nodes", "every option", "a rank a node", "one node"],
)
def test_conformance(ranks, options, placement):
    conform(functools.partial(TwoLevelAllToAll, **options), ranks, backend="torch", placement=placement)


@pytest.mark.usefixtures("poisoned_memory")
def test_each_backend_with_an_empty_rank(backend):
    problem, kind = Problem(14, 32, 16, 7, 3, HALF), functools.partial(IN_PAIRS, waves=2)
    problem["ids"][2] = -1
    assert_close(problem.solve_on_ranks([6, 0, 5, 3], backend, kind), problem.exact(), HALF)


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("seed", range(8))
def test_any_count_of_waves_gives_the_bits_and_the_traffic_of_one(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    (nodes, per_node), experts = choose([(2, 2), (2, 3), (3, 2)]), choose([8, 19, 70])
    tokens = [choose([0, 1, 9, 30]) for _ in range(nodes * per_node)]
    problem = Problem(sum(tokens), 16, 8, experts, choose([1, 3, 6]), choose([torch.float32, torch.bfloat16]))
    problem["ids"] = (torch.rand(problem["ids"].shape) ** choose([1, 4]) * (experts + 1)).long() - 1
    options = dict(ranks_per_node=per_node, chunks=choose([1, 2]), fp8=choose([False, True]))
    frozen = choose([(), ("x",), ("w13", "w2")])

    def solve(waves, group):
        tensors, transport = problem.share(group, tokens, functools.partial(TwoLevelAllToAll, waves=waves, **options))
        return problem.solve(expert_parallel, tensors, frozen, transport=transport, backend="torch"), transport.traffic

    assert_same_bits(*(simulate(functools.partial(solve, waves), len(tokens)) for waves in (choose([2, 5, 16]), 1)))


def test_nodes_too_large_for_waves():
    problem, kind = Problem(54, 8, 4, 40, 4), functools.partial(TwoLevelAllToAll, ranks_per_node=9)
    assert_close(problem.solve_on_ranks([3] * 18, "torch", kind), problem.exact(), torch.float32)
    with pytest.raises(ValueError, match="several waves cannot be combined with nodes of over 8 ranks"):
        simulate(lambda group: kind(40, group, waves=2), 9)


@pytest.mark.parametrize(("nodes", "per_node"), [(2, 4), (4, 2)])
def test_a_token_crosses_once_for_each_other_node_that_it_needs(nodes, per_node):
    problem = Problem(8 * 20, 8, 4, 16, 5)

    def on_rank(group):
        given = arguments(problem, group, 20, functools.partial(TwoLevelAllToAll, ranks_per_node=per_node))
        expert_parallel(**given, backend="torch")
        needed = [{expert // (16 // nodes) for expert in token} for token in given["ids"].tolist()]
        least = sum(len(token - {group.rank() // per_node}) for token in needed)
        assert given["transport"].traffic.cross_node_rows == least

    simulate(on_rank, 8)


@pytest.mark.parametrize("placement", [None, WITH_REPLICAS(8, 4)], ids=["default", "replicas"])
def test_bad_input_on_one_rank_raises_on_all_and_the_group_survives(placement):
    problem, kind = Problem(20, 32, 16, 8, 3), functools.partial(IN_PAIRS, placement=placement)
    faults = [FAULTS[index] for index in (2, 0, 4, 8, 9)] + FAULTS[-2:] * (placement is None)

    def on_rank(group):
        tensors, transport = problem.share(group, 5, kind)
        good = {name: t for name, t in tensors.items() if name != "grad"} | dict(transport=transport, backend="torch")
        for change, message in faults:
            with pytest.raises(ValueError, match=message):
                expert_parallel(**good | (change(good, kind) if group.rank() == 1 else {}))
        return expert_parallel(**good)

    assert_close(dict(out=torch.cat(simulate(on_rank, 4))), dict(out=problem.exact()["out"]), torch.float32)


def test_ranks_that_disagree_on_the_nodes():
    problem = Problem(4, 8, 4, 4, 2)

    def on_rank(group):
        kind = functools.partial(TwoLevelAllToAll, ranks_per_node=1 + group.rank())
        with pytest.raises(ValueError, match=r"disagree on ranks_per_node: they have \[1, 2\]"):
            expert_parallel(**arguments(problem, group, 2, kind), backend="torch")

    simulate(on_rank, 2)


@pytest.mark.parametrize(
    ("hosts", "outcome"),
    [("aabbcc", 2), ("aaa", 3), ("aaab", r"unequal size, with \[3, 1\] ranks"), ("abab", "not consecutive")],
)
def test_nodes_are_found_by_host_name(hosts, outcome, monkeypatch):
    here = threading.local()
    monkeypatch.setattr("socket.gethostname", lambda: getattr(here, "name", "localhost"))

    def on_rank(group):
        here.name = hosts[group.rank()]
        if isinstance(outcome, int):
            assert TwoLevelAllToAll(8, group).ranks_per_node == outcome
        else:
            with pytest.raises(ValueError, match=outcome):
                TwoLevelAllToAll(8, group)

    simulate(on_rank, len(hosts))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(ranks_per_node=2), "splits 3 ranks into nodes of unequal size"),
        (dict(ranks_per_node=0), "ranks_per_node must be a positive integer"),
    ],
)
def test_refused_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        simulate(lambda group: TwoLevelAllToAll(8, group, **options), 3)


@pytest.mark.parametrize(("nodes", "spare_slots"), [(2, 0), (4, 16), (8, 8), (16, 64)])
def test_a_plan_keeps_each_group_on_the_fewest_nodes(nodes, spare_slots):
    load = torch.rand(128, generator=torch.Generator().manual_seed(nodes)) ** 3
    plan = plan_placement(load, 4 * nodes, spare_slots, ranks_per_node=4, num_groups=8)
    assert {len(mine) for mine in plan.experts} <= {
        (128 + spare_slots + up) // (4 * nodes) for up in (0, 4 * nodes - 1)
    }
    assert plan.spare_slots == spare_slots
    pairs = {(expert // 16, rank // 4) for rank, mine in enumerate(plan.experts) for expert in mine}
    assert len(pairs) == max(nodes, 8)
    counts = (load * 1e6).long()
    assert plan.rank_loads(counts).max() < Placement.contiguous(128, 4 * nodes).rank_loads(counts).max()


def test_the_command_plans_by_nodes(tmp_path, capsys):
    (tmp_path / "load.json").write_text(json.dumps(dict(version=1, load=dict(layer=[9, 8, 7, 6, 1, 2, 3, 4]))))
    command = f"balance {tmp_path}/load.json --ranks=4 --groups=4 --output={tmp_path}/plan.json".split()
    assert main([*command, "--node-size=2"]) == 0
    ranks = json.loads((tmp_path / "plan.json").read_text())["layers"]["layer"]
    assert sorted(sorted(a + b) for a, b in (ranks[:2], ranks[2:])) == [[0, 1, 4, 5], [2, 3, 6, 7]]
    for options, message in [([], "--groups needs"), (["--node-size=2", "--current=a"], "leave out --current")]:
        assert main(command + options) == 1
        assert message in capsys.readouterr().err


def test_a_plan_evens_out_the_nodes_too():
    plan = plan_placement([9, 9, 9, 9, 1, 1, 1, 1], 4, ranks_per_node=2, num_groups=4)
    assert plan.rank_loads([9, 9, 9, 9, 1, 1, 1, 1]).tolist() == [10] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(ranks_per_node=4), "splits 6 ranks into nodes of unequal size"),
        (dict(ranks_per_node=2, num_groups=4), "12 experts in 4 groups do not spread evenly over 3 nodes"),
        (dict(ranks_per_node=2, spare_slots=2), "spare_slots must be a multiple of 3"),
        (dict(ranks_per_node=2, current=Placement.contiguous(12, 6)), "leave out current"),
        (dict(num_groups=2), "num_groups needs ranks_per_node"),
    ],
)
def test_a_plan_that_cannot_be_made(options, message):
    with pytest.raises(ValueError, match=message):
        plan_placement([1] * 12, 6, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("sizes", "chosen"), [([2, 2], '["default"]'), ([3, 1], "[]")])
def test_it_is_the_default_where_it_sends_less(sizes, chosen):
    nodes = on_nodes(sizes, PROGRAMS / "default_transport.py", **ON_CPUS)
    assert [line for node in nodes for line in succeeded(node).splitlines() if "Gloo" not in line] == [chosen] * 4
