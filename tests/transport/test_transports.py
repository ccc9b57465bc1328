"""Every transport against the conformance suite, and what sets each apart."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from cases import DEVICE, GPU, HALF, Problem, assert_close
from processes import ON_CPUS, PROGRAMS, succeeded, torchrun
from stand_ins import PeerThreadsOnTorch, SharedProcess
from transports import KINDS, conform

from ep_moe import (
    AllToAll,
    MoE,
    MoEConfig,
    PeerMemory,
    SharedExpertConfig,
    StaticAllToAll,
    TransportConfig,
    expert_parallel,
    kernels,
    reference,
    simulate,
)
from ep_moe.distributed.collective import uses_nccl
from ep_moe.testing.conformance import MOST_TOKENS, check_transport
from ep_moe.transport import Transport
from ep_moe.transport.streaming.exchange import StreamedExchange


@pytest.mark.slow_unless("torch|all_to_all")
@pytest.mark.usefixtures("poisoned_memory")
def test_conformance(kind, backend):
    conform(kind, 2, backend=backend, dtype=HALF if backend == "triton" else torch.float64)


@pytest.mark.slow_unless("all_to_all|static|-1-")
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(("ranks", "options"), [(1, dict(fp8=True)), (2, dict(chunks=3, fp8=True))], ids=str)
def test_conformance_with_options(kind, ranks, options):
    conform(functools.partial(kind, **options), ranks, backend="torch")


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("options", [{}, dict(chunks=2, fp8=True)], ids=str)
def test_peer_memory_on_the_torch_kernels(options):
    conform(functools.partial(PeerThreadsOnTorch, max_tokens=MOST_TOKENS, **options), 3, backend="torch")


@pytest.mark.slow
@pytest.mark.parametrize("config", [TransportConfig(chunks=5), TransportConfig("static", 50, chunks=3)], ids=str)
def test_conformance_at_eight_ranks(config):
    conform(config, 8, backend="torch")


class ForgetsASum(AllToAll):
    def combine(self, ops, plan, terms):
        return super().combine(ops, plan, terms._replace(positions=terms.positions[:, :1].contiguous(), weights=None))


class ReusesItsBuffer(AllToAll):
    def dispatch(self, ops, plan, rows, keep):
        arrived = super().dispatch(ops, plan, rows, keep)
        vars(self).get("last", torch.empty(0)).data.zero_()
        self.last = arrived.wait()
        return arrived


@pytest.mark.parametrize(("faulty", "message"), [(ForgetsASum, "the output"), (ReusesItsBuffer, "the gradient of w13")])
def test_the_suite_catches_a_faulty_transport_on_every_rank(faulty, message):
    def on_rank(group):
        with pytest.raises(AssertionError, match=f"uneven tokens and experts: on rank 0, {message} is off by"):
            check_transport(faulty, group)

    simulate(on_rank, 2)


@pytest.mark.slow
@pytest.mark.triton
def test_peer_memory_between_processes_with_its_own_barrier():
    output = succeeded(torchrun(2, PROGRAMS / "peer_processes.py", **ON_CPUS, TRITON_INTERPRET="1"))
    assert "right after random delays" in output
    assert output.count("disagrees on x_requires_grad") == 2
    assert "rank 1 did not arrive within the timeout" in output


def arguments(problem, group, tokens, kind):
    tensors, _ = problem.share(group, tokens)
    return {name: t for name, t in tensors.items() if name != "grad"} | dict(transport=kind(problem.num_experts, group))


def other_option(**option):
    return lambda t, kind: dict(transport=kind(8, t["transport"].group, **option))


FAULTS = [
    (lambda t, _: dict(ids=t["ids"] * 0 + 99), r"rank 1: ids\[0, 0\] is 99, but there are 8 experts"),
    (lambda t, _: dict(ids=t["ids"] * 0 + 2**32), r"rank 1: ids\[0, 0\] is 4294967296"),
    (lambda t, _: dict(x=t["x"][0]), r"rank 1: x must be \[T, H\]"),
    (lambda t, _: dict(w13=t["w13"][:3], w2=t["w2"][:3]), "rank 1: this rank holds 4 of the 8 experts"),
    (lambda t, _: dict(backend="fast"), "rank 1: backend must be"),
    (
        lambda t, kind: dict(
            w13=t["w13"][:3], w2=t["w2"][:3], ids=t["ids"] % 6, transport=kind(6, t["transport"].group)
        ),
        "num_experts: rank 0 has 8, rank 1 has 6",
    ),
    (lambda t, _: dict(x=t["x"][:, :8], w13=t["w13"][..., :8], w2=t["w2"][:, :8]), "hidden_size: .* rank 1 has 8"),
    (lambda t, _: {name: t[name].half() for name in ("x", "w13", "w2")}, "dtype: .* rank 1 has torch.float16"),
    (lambda t, _: dict(ids=t["ids"][:, :1], weights=t["weights"][:, :1]), "top_k: rank 0 has 3, rank 1 has 1"),
    (lambda t, _: dict(x=t["x"].clone().requires_grad_()), "x_requires_grad: rank 0 has False, rank 1 has True"),
    (lambda t, _: dict(w2=t["w2"].clone().requires_grad_()), "output_requires_grad"),
    (other_option(chunks=2), "chunks: rank 0 has 1, rank 1 has 2"),
    (other_option(fp8=True), "fp8: rank 0 has False, rank 1 has True"),
]
TOO_MANY = (
    lambda t, _: {name: t[name][:1].expand(MOST_TOKENS + 1, -1) for name in ("x", "ids", "weights")},
    "rank 1: 13 tokens exceed the transport's max_tokens of 12",
)


def test_bad_input_on_one_rank_raises_on_all_and_the_group_survives(kind, backend):
    problem = Problem(10, 32, 16, 8, 3)
    if GPU and kind is KINDS["peer_memory"]:
        pytest.skip("on a GPU, PeerMemory checks on the device")

    def on_rank(group):
        good = arguments(problem, group, 5, kind) | dict(backend=backend)
        for change, message in FAULTS + [TOO_MANY] * (kind not in (AllToAll, KINDS["streamed"])):
            with pytest.raises(ValueError, match=message):
                expert_parallel(**good | (change(good, kind) if group.rank() == 1 else {}))
        return expert_parallel(**good)

    assert_close(dict(out=torch.cat(simulate(on_rank, 2))), dict(out=problem.exact()["out"]), torch.float32)


@pytest.mark.parametrize("name", ["all_to_all", "static"])
def test_a_bad_id_in_a_later_chunk_is_named_by_its_place_in_the_batch(name):
    problem, kind = Problem(12, 8, 4, 4, 2), functools.partial(KINDS[name], chunks=3)
    problem["ids"][11, 1] = 99

    def on_rank(group):
        with pytest.raises(ValueError, match=r"rank 1: ids\[5, 1\] is 99"):
            expert_parallel(**arguments(problem, group, 6, kind))

    simulate(on_rank, 2)


def test_a_users_transport_never_sees_a_bad_id():
    class Trusting(Transport):
        plan = dispatch = combine = None

    problem = Problem(2, 8, 4, 4, 1)
    problem["ids"][1] = 4
    with pytest.raises(ValueError, match=r"rank 0: ids\[1, 0\] is 4"):
        simulate(lambda group: expert_parallel(**arguments(problem, group, 2, Trusting)), 1)


def test_a_group_is_not_taken_for_a_transport():
    with pytest.raises(TypeError, match=r"transport must be a Transport, such as AllToAll\(num_experts, group\)"):
        simulate(lambda group: expert_parallel(**arguments(Problem(2, 8, 4, 4, 1), group, 2, lambda *_: group)), 1)


@pytest.mark.skipif(GPU, reason="there the assert would end the process")
def test_a_bad_id_is_not_dropped_when_the_host_cannot_check_it(monkeypatch):
    """As over NCCL, with the torch backend: the mark that travels instead must stop every rank's sort."""
    monkeypatch.setattr(StaticAllToAll.handshake_type, "finds_bad_ids", lambda *_: True)
    problem = Problem(4, 8, 4, 4, 1)
    problem["ids"][3] = 99

    def on_rank(group):
        with pytest.raises(ValueError, match="an expert id is outside"):
            expert_parallel(**arguments(problem, group, 2, KINDS["static"]), backend="torch")

    simulate(on_rank, 2)


def test_a_configs_timeout_reaches_peer_memory(monkeypatch):
    monkeypatch.setattr(PeerMemory, "workspace_kind", SharedProcess)
    config = MoEConfig(8, 8, 2, 1, transport=TransportConfig("peer_memory", 4, timeout=7))
    assert simulate(lambda group: MoE(config, group).transport.timeout, 1) == [7]


def test_a_static_transport_needs_max_tokens():
    with pytest.raises(ValueError, match="the static transport needs max_tokens"):
        simulate(lambda group: MoE(MoEConfig(8, 8, 2, 1), group, transport=TransportConfig("static")), 1)


def test_a_config_refuses_a_table_for_a_part():
    with pytest.raises(TypeError, match="transport must be a TransportConfig"):
        MoEConfig(8, 8, 2, 1, transport={"kind": "static"})


def test_peer_memory_names_the_alternative():
    with pytest.raises(RuntimeError, match=r"no symmetric memory.*StaticAllToAll"):
        simulate(lambda group: PeerMemory(8, group, 16), 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [(("ring",), "kind must be"), (("static", 0), "max_tokens must be a positive")],
)
def test_bad_transport_configs(settings, message):
    with pytest.raises(ValueError, match=message):
        TransportConfig(*settings)


@pytest.mark.parametrize(
    ("name", "sent"),
    [
        ("all_to_all", 2 * 64 + 3 * 8 + 1 * 64),  # rows and records out, and the result for rank 1's one row
        ("static", MOST_TOKENS * (64 + 3 * 8 + 64)),
        pytest.param("peer_memory", 2 * 64 + MOST_TOKENS * 3 * 8 + 1 * 64, marks=pytest.mark.triton),
    ],
)
def test_a_token_crosses_once_per_destination(name, sent):
    problem = Problem(6, 16, 4, 4, 3)
    problem["ids"] = torch.tensor([[0, 1, 2], [2, 3, -1], [-1, -1, -1]] * 2)

    def on_rank(group):
        call = arguments(problem, group, 3, KINDS[name])
        expert_parallel(**call, backend="torch")
        return call["transport"].traffic

    traffic = simulate(on_rank, 2)[0]
    assert (traffic.assignments, traffic.rows, traffic.bytes) == (5, 3, sent)


@pytest.mark.triton
def test_all_transports_give_the_same_bits():
    problem = Problem(27, 32, 16, 16, 8, HALF)

    def on_rank(group):
        tensors, _ = problem.share(group, 9)
        first, *others = (
            problem.solve(expert_parallel, tensors, transport=kind(16, group), backend="torch")
            for kind in KINDS.values()
        )
        return all(torch.equal(first[name], other[name]) for other in others for name in first)

    assert simulate(on_rank, 3) == [True] * 3


@pytest.mark.parametrize("width", [1, 128, 2200])
def test_rows_in_fp8(backend, width):
    x = torch.randn(5, width, device=DEVICE) * torch.tensor([0, 1e-6, 1, 1e4, math.nan], device=DEVICE)[:, None]
    ops = kernels.select(backend, x.device, x.dtype)
    packed, positions = ops.quantize_rows(x), torch.zeros(5, 1, dtype=torch.int32, device=DEVICE)
    assert width < packed.packed.shape[1] <= width * 33 / 32 + 32
    got = ops.dequantize_rows(packed, positions)
    torch.testing.assert_close(got, reference.through_fp8(x).float(), rtol=1e-6, atol=0, equal_nan=True)
    assert reference.relative_error(got[2:4], x[2:4]) < 0.04


def test_the_shared_expert_is_issued_during_a_transfer(kind, monkeypatch):
    """The trace holds the call that starts the last transfer, the shared expert's products, and then the wait."""
    config = MoEConfig(16, 8, 4, 2, shared_expert=SharedExpertConfig(24))

    def on_rank(group):
        layer = MoE(config, group, transport=kind, device=DEVICE, backend="torch")
        start = layer.transport.combine
        if kind is KINDS["streamed"]:
            layer(torch.randn(5, 16, device=DEVICE))  # The trial has transfers of its own.
            start = StreamedExchange.combine

        def traced(*args):
            with torch.profiler.record_function("start"):
                pending = start(*args)
            return pending.then(mark_end)

        def mark_end(rows):
            with torch.profiler.record_function("end"):
                return rows

        monkeypatch.setattr(StreamedExchange if kind is KINDS["streamed"] else layer.transport, "combine", traced)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            layer(torch.randn(5, 16, device=DEVICE))
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        return [event.name for event in events if event.name in ("start", "aten::linear", "end")]

    assert simulate(on_rank, 1) == [["start", "aten::linear", "aten::linear", "end"]]


@pytest.mark.parametrize(("fp8", "row_bytes"), [(False, 2048), (True, 1024 + 32)])
def test_bytes_at_the_collective(monkeypatch, fp8, row_bytes):
    """With top-8 of 32 experts on 2 ranks, nearly every token goes to both: one row crosses, not four."""
    problem, sent, collective = Problem(512, 1024, 8, 32, 8, torch.bfloat16), [], dist.all_to_all_single

    def counting(received, items, receive=None, send=None, *, group, **options):
        if group.rank() == 0:
            sent.append(items[0].nbytes * (send[1] if send else len(items) // 2))
        return collective(received, items, receive, send, group=group, **options)

    monkeypatch.setattr(dist, "all_to_all_single", counting)
    kind = functools.partial(AllToAll, fp8=fp8)
    simulate(lambda group: expert_parallel(**arguments(problem, group, 256, kind), backend="torch"), 2)
    remote = problem["ids"][:256] >= 16
    assert sent[1:3] == [8 * remote.sum(), row_bytes * remote.any(1).sum()]


def test_a_hand_made_group_is_not_nccl_on_a_gpu():
    class HandMade(dist.ProcessGroup):
        def getBackendName(self):
            return "hand-made"

    assert not uses_nccl(HandMade(0, 2), torch.device("cuda"))


@pytest.mark.parametrize("tokens", [1, 12])
def test_a_lone_rank_runs_no_collective_and_counts_its_work(tokens, monkeypatch):
    problem = Problem(tokens, 16, 8, 4, 2)
    problem["ids"][0, 0] = -1
    monkeypatch.setattr(dist, "all_to_all_single", None)

    def on_rank(group):
        transport = MoE(MoEConfig(16, 8, 4, 2), group).transport
        assert_close(problem.solve(expert_parallel, transport=transport), problem.exact(), problem.dtype)
        with torch.no_grad():
            expert_parallel(**problem.arguments(problem.tensors), transport=transport)
        return transport.traffic

    (traffic,) = simulate(on_rank, 1)
    assert traffic.assignments == traffic.computed == 2 * (2 * tokens - 1)
    assert (traffic.rows, traffic.bytes) == (2 * tokens, 0)
