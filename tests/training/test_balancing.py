"""Layers and models under a placement: replicas in training, and moving experts while they train."""

import copy
import functools
import json

import hosts
import pytest
import torch
import torch.distributed as dist
from cases import DEVICE, GPU, HALF
from transports import KINDS, conform

from ep_moe import AllToAll, MoE, MoEConfig, Placement, TransportConfig, expert_parallel, plan_placement, simulate
from ep_moe.cli import main
from ep_moe.layer.model import expert_parameters
from ep_moe.training import LoadMeter, clip_grad_norm_, load_checkpoint, rebalance, save_checkpoint
from ep_moe.training.state import named_tensors

CONFIG = MoEConfig(16, 8, 6, 2)


def scattered(spare):
    def place(experts, ranks):
        return plan_placement([(5 * e % 7) ** 3 + 1 for e in range(experts)], ranks, min(spare, experts * (ranks - 1)))

    return place


def with_spare(spare):
    return functools.partial(Placement.contiguous, spare_slots=spare)


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(("ranks", "spare", "options"), [(2, 0, {}), (3, 4, dict(chunks=2))], ids=str)
def test_conformance(kind, ranks, spare, options):
    if kind is KINDS["peer_memory"] and not GPU:  # the interpreter is slow
        if not spare:
            pytest.skip("with no replicas it is the same lookup as for the others")
        ranks, options = 2, {}
    conform(functools.partial(kind, **options), ranks, placement=scattered(spare), backend="torch")


@pytest.mark.parametrize("name", ["all_to_all", "static"])
def test_conformance_with_uneven_slots(name):
    def lopsided(experts, ranks):
        return Placement([[], list(range(experts))[::-1], [0]])

    conform(KINDS[name], 3, placement=lopsided, backend="torch")


@pytest.mark.parametrize("spare", [0, 3])
def test_the_experts_get_the_rows_that_rank_loads_says(kind, backend, spare):
    placement, ids = scattered(spare)(6, 3), (torch.rand(3, 12, 2, device=DEVICE) ** 2 * 6).long()

    def on_rank(group):
        transport, seen = kind(6, group, placement=placement), []
        w13, w2 = (torch.ones(len(transport.local_experts), rows, 16, device=DEVICE, dtype=HALF) for rows in (32, 16))
        x, plan = torch.ones(12, 16, device=DEVICE, dtype=HALF), transport.plan
        transport.plan = lambda *args: seen.append(plan(*args)) or seen[-1]
        expert_parallel(x, w13, w2, ids[group.rank()], x[:, :2], transport, backend=backend)
        return int(seen[0].grouping.offsets[-1])

    assert simulate(on_rank, 3) == placement.rank_loads(ids.flatten().bincount(minlength=6)).tolist()


@pytest.mark.parametrize("warm", [False, True], ids=["first call", "later"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("id", r"rank 1: ids\[0, 0\] is 6, but there are 6 experts"),
        ("width", "rank 1: x is"),
        ("frozen", "replica_grad"),
    ],
)
def test_a_fault_on_one_rank_raises_on_all(kind, fault, message, warm):
    if kind is KINDS["peer_memory"] and (warm or (GPU and fault == "id")):
        pytest.skip("the other rank then trips an assert on the device")

    def on_rank(group):
        transport = kind(6, group, placement=with_spare(2)(6, 2))
        torch.set_default_device(DEVICE)  # for this thread

        def call(fault=None):
            x, w13 = torch.ones(3, 7 if fault == "width" else 8), torch.ones(4, 8, 8, requires_grad=True)
            w2, ids = (
                torch.ones(4, 8, 4, requires_grad=fault != "frozen"),
                torch.full((3, 1), 6 if fault == "id" else 3),
            )
            return expert_parallel(x, w13, w2, ids, x[:, :1], transport, backend="torch")

        want = call() if warm else None
        with pytest.raises(ValueError, match=message):
            call(fault if group.rank() else None)
        assert torch.equal(call(), call() if want is None else want)

    simulate(on_rank, 2)


@pytest.mark.parametrize("other", [None, scattered(0), scattered(2)], ids=["none", "no replicas", "other replicas"])
def test_ranks_with_different_placements_all_raise(kind, other):
    def on_rank(group):
        layer = MoE(CONFIG, group, transport=kind, placement=other if group.rank() else with_spare(2), device=DEVICE)
        with pytest.raises(ValueError, match="the ranks disagree on placement"):
            layer(torch.ones(3, 16, device=DEVICE))

    simulate(on_rank, 2)


def train(model, optimizer, steps, rank=0, ranks=1, after_step=lambda step: None):
    for step in steps:
        tokens = torch.randint(3, 20 + 7 * step, (12, 6), generator=torch.Generator().manual_seed(step))
        for part in tokens.chunk(ranks)[rank].chunk(2):
            hosts.loss(model, part).backward()
        assert clip_grad_norm_(model, hosts.CLIP) > 2 * hosts.CLIP
        optimizer.step()
        optimizer.zero_grad()
        after_step(step)


def adam(model):
    return torch.optim.Adam(model.parameters(), 1e-2, eps=1e-5)  # a smaller one would magnify rounding


def assert_replicas_are_identical(model, optimizer, group):
    for weight, layout in expert_parameters(model).items():
        tensors = torch.stack([weight.detach(), *(t for t in optimizer.state[weight].values() if t.dim())], 1)
        everyone, seen = [None] * group.size(), {}
        dist.all_gather_object(everyone, dict(zip(layout.local_experts, tensors, strict=True)), group=group)
        assert all(torch.equal(seen.setdefault(e, t), t) for theirs in everyone for e, t in theirs.items())


@pytest.mark.slow_unless("gpt_oss")
@pytest.mark.parametrize(
    ("family", "ranks", "ep", "transport"),
    [
        ("own", 3, 3, TransportConfig()),
        ("own", 6, 2, TransportConfig("static", 50)),
        ("gpt_oss", 2, 2, TransportConfig(chunks=2)),
    ],
    ids=["own", "three data-parallel copies", "gpt_oss"],
)
def test_training_with_rebalancing_gives_the_weights_of_a_plain_run(family, ranks, ep, transport, tmp_path):
    sizes = {} if family == "own" else dict(num_local_experts=8)
    plain = hosts.build(family, **sizes)
    train(plain, adam(plain), range(7))

    def on_rank(world):
        mesh = hosts.make_mesh(world, ep)
        built = hosts.build(family, mesh.get_group("ep"), placement=with_spare(3), transport=transport, **sizes)
        model = hosts.wrap(built, "ddp", mesh)
        optimizer, meter, moved = adam(model), LoadMeter(model), []
        addresses = [weight.data_ptr() for weight in model.parameters()]

        def after_step(step):
            if step % 2:
                loads, shuffled = meter.take(), plan_placement(torch.arange(8).roll(step), ep, 3)
                moved.append(rebalance(model, loads if step == 3 else dict.fromkeys(loads, shuffled), optimizer))
            assert_replicas_are_identical(model, optimizer, world)

        train(model, optimizer, range(6), world.rank(), ranks, after_step)
        save_checkpoint(tmp_path, model, optimizer)
        train(model, optimizer, [6], world.rank(), ranks)
        assert moved[0] > 0 < moved[2]
        assert addresses == [weight.data_ptr() for weight in model.parameters()]
        return hosts.largest_error(model, named_tensors(plain))

    assert max(simulate(on_rank, ranks)) < 1e-5

    def resume(world):
        mesh = hosts.make_mesh(world, world.size())
        model = hosts.build(family, mesh.get_group("ep"), placement=scattered(2) if world.size() > 1 else None, **sizes)
        model = hosts.wrap(model, "ddp", mesh)
        load_checkpoint(tmp_path, model, optimizer := adam(model))
        train(model, optimizer, [6], world.rank(), world.size())
        return hosts.largest_error(model, named_tensors(plain))

    assert max(simulate(resume, 1) + simulate(resume, 2)) < 1e-5


def test_layers_that_share_a_transport_move_together_with_their_copies():
    def on_rank(group):
        torch.manual_seed(0)
        shared = AllToAll(6, group, placement=with_spare(1)(6, 2))
        model = torch.nn.Sequential(*(MoE(CONFIG, transport=t) for t in (shared, shared)))
        twin, x = copy.deepcopy(model), torch.randn(5, 16)
        want = model(x)
        want.sum().backward()
        gradients = dict(zip(shared.local_experts, model[1].experts.w2.grad.clone(), strict=True))
        target = Placement([[5, 4, 3, 0], [0, 1, 2]])
        assert rebalance(model, {"0.experts": target, "1.experts": target}) == 5
        assert (shared.layout.placement, twin[0].transport.layout.placement) == (target, target)
        torch.testing.assert_close([model(x), twin(x)], [want, want])
        everyone = [None, None]
        dist.all_gather_object(everyone, gradients, group=group)
        assert torch.equal(
            model[1].experts.w2.grad, torch.stack([(everyone[0] | everyone[1])[e] for e in shared.local_experts])
        )

    simulate(on_rank, 2)


@pytest.mark.parametrize(
    ("options", "wish", "error", "message"),
    [
        ({}, lambda rank: torch.ones(6), ValueError, "experts: its experts are fixed; build it with a placement"),
        (dict(placement=with_spare(2)), lambda rank: torch.ones(5), ValueError, r"the load must be \[6\]"),
        (
            dict(placement=with_spare(2)),
            lambda rank: torch.eye(6)[rank + 1],
            ValueError,
            "ranks 0 and 1 disagree on experts",
        ),
        (dict(placement=with_spare(2)), lambda rank: with_spare(1)(6, 2), ValueError, r"have \[4, 4\] slots"),
    ],
)
def test_a_bad_rebalance_raises_on_every_rank_and_moves_nothing(options, wish, error, message):
    def on_rank(group):
        layer = MoE(CONFIG, group, **options)
        before = layer.local_experts
        with pytest.raises(error, match=message):
            rebalance(layer, {"experts": wish(group.rank())})
        assert layer.local_experts == before

    simulate(on_rank, 2)


def test_hosts_that_shard_the_optimizer_are_refused_by_name():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def on_rank(world):
        mesh, loads = hosts.make_mesh(world, 2), {f"layers.{n}.experts": torch.ones(8) for n in range(2)}
        placed = hosts.build("own", mesh.get_group("ep"), placement=Placement.contiguous)
        with pytest.raises(NotImplementedError, match="cannot move under ZeroRedundancyOptimizer"):
            rebalance(placed, loads, ZeroRedundancyOptimizer(placed.parameters(), torch.optim.Adam, world))
        with pytest.raises(NotImplementedError, match=r"FSDP2 shards .* takes no placement"):
            hosts.wrap(placed, "fsdp", mesh)
        with pytest.raises(NotImplementedError, match="cannot move under FSDP2"):
            rebalance(hosts.wrap(hosts.build("own", mesh.get_group("ep")), "fsdp", mesh), loads)

    simulate(on_rank, 2)


def test_data_parallel_copies_must_share_a_placement():
    def on_rank(world):
        mesh = hosts.make_mesh(world, 2)
        model = hosts.build("own", mesh.get_group("ep"), placement=scattered(0) if world.rank() < 2 else None)
        with pytest.raises(ValueError, match="must have the same placement"):
            hosts.wrap(model, "ddp", mesh)

    simulate(on_rank, 4)


@pytest.mark.parametrize(("family", "quantize"), [("mixtral", None), ("gpt_oss", None), ("granitemoe", "fp8")])
def test_record_plan_and_run_again(family, quantize, tmp_path, capsys):
    families, transformers = pytest.importorskip("families"), pytest.importorskip("ep_moe.integrations.transformers")
    plain = families.tiny_model(family, num_local_experts=6)
    for part in (plain, families.word_tokenizer()):
        part.save_pretrained(tmp_path / "model")

    def run(options):
        common = f"run {tmp_path}/model --ranks=2 --device=cpu --max-new-tokens=4 --raw --prompt=w1 --prompt=w2"
        assert main([*common.split(), options, *([f"--quantize={quantize}"] if quantize else []), "--traceback"]) == 0
        return capsys.readouterr().out.partition("[rank 0]")[2].partition("\nrank ")[0]

    text = run(f"--record-load={tmp_path}/load.json")
    assert "[rank 1] w2" in text
    options = f"--ranks=2 --spare-slots=3 --output={tmp_path}/placement.json --plot={tmp_path}/load.png --traceback"
    assert main(["balance", f"{tmp_path}/load.json", *options.split()]) == 0
    assert "once planned" in capsys.readouterr().out
    assert (tmp_path / "load.png").read_bytes().startswith(b"\x89PNG")
    assert run(f"--placement={tmp_path}/placement.json") == text
    layers = json.loads((tmp_path / "placement.json").read_text())["layers"]

    def on_rank(group):
        model = transformers.from_pretrained(tmp_path / "model", group, placement=tmp_path / "placement.json")
        for name, experts in layers.items():
            want = plain.get_submodule(name).down_proj[experts[group.rank()]]
            assert torch.equal(model.get_submodule(name).down_proj, want)
        transformers.export(model, tmp_path / "exported", group)

    simulate(on_rank, 2)
    exported = type(plain).from_pretrained(tmp_path / "exported")
    assert all(torch.equal(p, plain.get_parameter(name)) for name, p in exported.named_parameters())
    assert main(["run", f"{tmp_path}/model", "--ranks=3", f"--placement={tmp_path}/placement.json"]) == 1
    assert "has 6 experts on 2 ranks, not 6 on 3" in capsys.readouterr().err


def test_the_meter_leaves_out_what_an_attention_mask_marks_as_padding():
    pytest.importorskip("transformers")

    def on_rank(group):
        model = hosts.build("mixtral", group).eval()
        meter, tokens = LoadMeter(model), hosts.TOKENS[:1]
        model.generate(tokens[:, 2:], max_new_tokens=3, min_new_tokens=3)
        want = meter.take()
        model.generate(tokens, attention_mask=torch.tensor([[0, 0, 1, 1, 1, 1]]), max_new_tokens=3, min_new_tokens=3)
        torch.testing.assert_close(meter.take(), want)
        return [int(load.sum()) for load in want.values()]

    assert simulate(on_rank, 2) == [[2 * (4 + 2) * 2] * 2] * 2


def test_a_meter_can_count_only_the_tokens_that_train():
    pytest.importorskip("transformers")
    tokens = hosts.TOKENS
    mask = (torch.arange(6) < torch.tensor([[6], [2]])).long()

    def on_rank(group):
        model = hosts.build("qwen3_moe", group)
        meter = LoadMeter(model, needs_gradients=True)
        model(tokens[:2], attention_mask=mask)
        model.model(tokens[:1])
        with torch.no_grad():
            model(tokens)
        meter.pause()
        model(tokens)
        meter.pause(False)
        meter.remove()
        model(tokens)
        choices = [load.sum() / model.config.num_experts_per_tok for load in meter.take(group).values()]
        return choices, meter.take_tokens(group), meter.take_tokens(group)

    assert simulate(on_rank, 2) == [([28, 28], 28, 0)] * 2
