"""Borrowing experts: it evens the load, and nothing else shows that it happened."""

import copy
import functools
import itertools
import random
import re
from unittest import mock

import pytest
import torch
from cases import DEVICE, FORMS, HALF, Problem, assert_close
from memory import PeakMemory
from pipeline.test_pipeline import in_phases
from project.test_examples import PAGES
from stand_ins import InlineThreads, LinkOfThreads, PeerThreadsOnTorch, StreamedThreads
from torch.utils.checkpoint import checkpoint
from transports import conform

from ep_moe import (
    AllToAll,
    Fp8Weight,
    Int4Weight,
    LoraWeight,
    Mxfp4Weight,
    Nvfp4Weight,
    Placement,
    StaticAllToAll,
    TransportConfig,
    TwoLevelAllToAll,
    expert_parallel,
    fused_experts,
    reference,
    simulate,
)
from ep_moe.transport.borrowing import rule

KINDS = {
    "all_to_all": AllToAll,
    "streamed": StreamedThreads,
    "inline": InlineThreads,
    "two_level": functools.partial(TwoLevelAllToAll, ranks_per_node=2),
    "static": functools.partial(StaticAllToAll, max_tokens=40),
    "peer_memory": functools.partial(PeerThreadsOnTorch, max_tokens=40),
}
every_kind = pytest.mark.parametrize("name", KINDS)


def borrowing(name="all_to_all", **options):
    return functools.partial(KINDS[name], borrow=True, **options)


@pytest.fixture(params=["apart", "joined"])
def either_way(request, monkeypatch):
    """A borrower runs its borrowed experts in GEMMs of their own, or in those of its own experts."""
    monkeypatch.setattr("ep_moe.pipeline.chunk.is_cheap_to_join", lambda *_: request.param == "joined")


def own_activation(pre):
    return pre[:, ::2].sin()


def uneven(*sizes, **options):
    """A problem in which the first experts are the busiest."""
    problem = Problem(*sizes, **options)
    popularity = 0.55 ** torch.arange(problem.num_experts, dtype=torch.float32)
    tokens, top_k = problem["ids"].shape
    if tokens:
        problem["ids"] = torch.multinomial(popularity.expand(tokens, -1), top_k)
    return problem


def solve(problem, tokens, kind, call=expert_parallel, backend="torch", **options):
    """The ranks' results put together, and the assignments that each has computed."""

    def on_rank(group):
        tensors, transport = problem.share(group, tokens, kind)
        results = problem.solve(call, tensors, transport=transport, backend=backend, **options)
        return results, transport.traffic.computed

    results, computed = zip(*simulate(on_rank, len(tokens)), strict=True)
    return {name: torch.cat([result[name] for result in results]) for name in results[0]}, computed


def owned_loads(problem, ranks):
    counts = problem["ids"].flatten().bincount(minlength=problem.num_experts)
    return tuple(Placement.contiguous(problem.num_experts, ranks).rank_loads(counts).tolist())


@pytest.mark.usefixtures("poisoned_memory", "either_way")
@pytest.mark.parametrize("seed", range(40))
def test_random_calls_equal_the_oracle(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    name = list(KINDS)[seed % len(KINDS)]
    tokens = [choose([0, 1, 9, 30, 30]) for _ in range(choose([2, 4] if name == "two_level" else [2, 3, 5]))]
    experts = choose([3, 8, 19, 70])
    problem = uneven(sum(tokens), 16, 8, experts, choose([1, 3]), **FORMS[choose(list(FORMS))])
    problem["ids"] = problem["ids"].masked_fill(torch.rand(problem["ids"].shape, device=DEVICE) < 0.1, -1)
    spare = choose([None, None, len(tokens) - 1])
    placement = None if spare is None or experts < len(tokens) else Placement.contiguous(experts, len(tokens), spare)
    kind = borrowing(name, chunks=choose([1, 1, 3]), waves=choose(["auto", 1, 3]), placement=placement)
    frozen = choose([(), (), ("x",), ("weights",), ("w2", "b13"), ("w13", "gate", "up", "w2", "b13", "b2")])
    got = problem.solve_on_ranks(tokens, "torch", kind, frozen=frozen)
    assert_close(got, problem.exact(frozen=frozen), problem.dtype)


@every_kind
def test_the_load_is_evened_and_runs_repeat_to_the_bit(name):
    problem = uneven(4 * 40, 16, 8, 8, 2, **FORMS["gpt-oss"])
    got, computed = solve(problem, [40] * 4, borrowing(name))
    assert_close(got, problem.exact(), problem.dtype)
    torch.testing.assert_close(solve(problem, [40] * 4, borrowing(name))[0], got, rtol=0, atol=0)

    owned = owned_loads(problem, 4)
    assert solve(problem, [40] * 4, functools.partial(KINDS[name], borrow=False))[1] == owned
    node = 2 if name == "two_level" else 4
    assert sum(computed[:node]) == sum(owned[:node])
    assert max(computed) <= sum(owned[:node]) / node + 1 < owned[0] / 1.3


@pytest.mark.parametrize("waves", [1, 3])
@pytest.mark.parametrize("name", ["streamed", "static"])
@pytest.mark.triton
def test_the_triton_kernels(name, waves):
    problem = uneven(24, 32, 16, 6, 2, HALF, biased=True)
    got, computed = solve(problem, [10, 14], borrowing(name, waves=waves), backend="triton")
    assert computed == (24, 24)
    assert_close(got, problem.exact(), HALF)


@pytest.mark.usefixtures("poisoned_memory", "either_way")
@pytest.mark.parametrize("packing", [None, Mxfp4Weight, Fp8Weight, Nvfp4Weight, Int4Weight])
@pytest.mark.parametrize(("name", "waves"), [("all_to_all", 1), ("streamed", 3), ("static", 2)])
def test_lora_on_plain_and_packed_weights(name, waves, packing):
    problem = uneven(60, 128, 128, 9, 2)
    for factor, shape in dict(a13=(4, 128), b13_=(256, 4), a2=(4, 128), b2_=(128, 4)).items():
        problem[factor] = torch.randn(9, *shape) / 8

    def pack(weight):
        return weight if packing is None else packing.quantize(weight)

    def with_lora(function, w13, w2, a13, b13_, a2, b2_, **arguments):
        return function(w13=LoraWeight(pack(w13), a13, b13_), w2=LoraWeight(pack(w2), a2, b2_), **arguments)

    def merged(w13, w2, a13, b13_, a2, b2_, **arguments):
        w13, w2 = (weight if packing is None else pack(weight).decode() for weight in (w13, w2))
        return reference.experts(w13=w13 + b13_ @ a13, w2=w2 + b2_ @ a2, **arguments).float()

    frozen = ("w13", "w2")
    call = functools.partial(with_lora, expert_parallel)
    got, computed = solve(problem, [20] * 3, borrowing(name, waves=waves), call, frozen=frozen)
    assert computed == (40, 40, 40)
    # An fp8 base quantizes its inputs, which the oracle does not.
    oracle = functools.partial(with_lora, fused_experts, backend="torch") if packing is Fp8Weight else merged
    assert_close(got, problem.solve(oracle, frozen=frozen), problem.dtype)


@pytest.mark.usefixtures("poisoned_memory", "either_way")
@pytest.mark.parametrize("waves", [1, 3])
@pytest.mark.parametrize("name", ["all_to_all", "streamed", "peer_memory"])
def test_training_in_fp8(name, waves):
    problem = uneven(60, 128, 128, 9, 2, biased=True)
    got, computed = solve(problem, [20] * 3, borrowing(name, waves=waves), precision="fp8")
    assert computed == (40, 40, 40)
    alone = problem.solve(fused_experts, backend="torch", precision="fp8")
    for key, want in problem.exact().items():
        # The weights' gradients quantize each expert's rows in runs, and a loan changes those runs.
        assert reference.relative_error(got[key], want) <= 1.2 * reference.relative_error(alone[key], want), key
    per_token = ("out", "x", "weights")
    assert_close(*({key: results[key] for key in per_token} for results in (got, alone)), problem.dtype)


@every_kind
def test_dispatch_in_fp8(name):
    problem = uneven(60, 16, 8, 8, 2)
    want, _ = solve(problem, [30] * 2, functools.partial(AllToAll, fp8=True, borrow=False))
    assert_close(solve(problem, [30] * 2, borrowing(name, fp8=True, waves=2))[0], want, problem.dtype)


@pytest.mark.usefixtures("either_way")
@every_kind
def test_an_invariant_call_has_one_devices_bits(name):
    problem = uneven(18, 32, 16, 8, 2, torch.bfloat16, biased=True)
    got, computed = solve(problem, [7, 11], borrowing(name), invariant=True)
    assert computed == (18, 18)
    assert torch.equal(got["out"], problem.solve(fused_experts, backend="torch", invariant=True)["out"])
    assert_close(got, problem.exact(), problem.dtype)


@pytest.mark.usefixtures("poisoned_memory", "either_way")
@pytest.mark.parametrize("form", ["biased", "gpt-oss"])
@pytest.mark.parametrize(("ranks", "experts"), [(4, 8), (2, 22)])
def test_the_choice_of_link_changes_no_bit(ranks, experts, form):
    problem = uneven(ranks * 40, 16, 8, experts, 5, torch.bfloat16, **FORMS[form])
    streamed, by_all_to_alls = (solve(problem, [40] * ranks, borrowing(name)) for name in ("streamed", "all_to_all"))
    torch.testing.assert_close(streamed, by_all_to_alls, rtol=0, atol=0)


def test_experts_go_by_all_to_alls_if_the_buffers_cannot_grow_for_them(monkeypatch):
    problem = uneven(80, 16, 8, 8, 2)
    grow = LinkOfThreads.grow
    monkeypatch.setattr(LinkOfThreads, "grow", lambda link, needed: not needed.loan_bytes and grow(link, needed))
    monkeypatch.setattr(LinkOfThreads, "send_copies", None)
    got, computed = solve(problem, [40] * 2, borrowing("streamed"))
    assert computed == (80, 80)
    assert_close(got, problem.exact(), problem.dtype)


@every_kind
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_layers_and_micro_batches_in_flight_with_recomputation(name, reentrant):
    layers = [uneven(36, 16, 8, 8, 2) for _ in range(2)]
    layers[1]["ids"] = 7 - layers[1]["ids"]

    def model(run, x, matrices, tokens):
        for layer, (w13, w2) in zip(layers, matrices, strict=True):
            x = x + run(x, w13, w2, layer["ids"][tokens], layer["weights"][tokens]).float()
        return x

    def gradients(run, experts, micro_batches):
        matrices = [[layer[key][experts].requires_grad_() for key in ("w13", "w2")] for layer in layers]
        outputs = [model(run, layers[0]["x"][tokens].requires_grad_(), matrices, tokens) for tokens in micro_batches]
        for out in outputs:
            out.square().sum().backward()
        return torch.cat([matrix.grad.flatten(1) for pair in matrices for matrix in pair], dim=1)

    def on_rank(group):
        transport = borrowing(name)(8, group)
        run = functools.partial(expert_parallel, transport=transport, backend="torch")
        if reentrant is not None:
            run = functools.partial(checkpoint, run, use_reentrant=reentrant)
        return gradients(run, transport.local_experts, torch.arange(36).view(2, 3, 6)[group.rank()])

    want = gradients(reference.experts, list(range(8)), [torch.arange(36)])
    assert reference.relative_error(torch.cat(simulate(on_rank, 2)), want) < 1e-5


RECORDED = pytest.mark.parametrize(
    ("call", "options", "chunks"),
    [
        (expert_parallel, dict(activation=own_activation), 1),
        (expert_parallel, dict(activation=own_activation), 2),
        (in_phases, {}, 1),
    ],
    ids=["an activation", "an activation in chunks", "Phases"],
)


@pytest.mark.usefixtures("poisoned_memory")
@every_kind
@RECORDED
@pytest.mark.parametrize("frozen", [(), ("gate", "up", "x"), ("gate", "up", "w2", "b13", "b2")], ids=len)
def test_calls_that_autograd_records(name, call, options, chunks, frozen):
    problem = uneven(40, 16, 8, 5, 2, paired=True, biased=True, **options)
    got, computed = solve(problem, [16, 24], borrowing(name, chunks=chunks), call, frozen=frozen)
    assert computed == (40, 40)
    assert_close(got, problem.exact(frozen=frozen), problem.dtype)


@pytest.mark.parametrize("packing", [Mxfp4Weight, Fp8Weight, Nvfp4Weight, Int4Weight])
def test_packed_weights_under_the_callers_activation(packing):
    problem = uneven(20, 128, 128, 4, 2, activation=own_activation)

    def call(w13, w2, **arguments):
        return expert_parallel(w13=packing.quantize(w13), w2=packing.quantize(w2), **arguments)

    got, want = (solve(problem, [10] * 2, kind, call, frozen=("w13", "w2"))[0] for kind in (borrowing(), AllToAll))
    assert_close(got, want, problem.dtype)


@every_kind
def test_the_conformance_suite(name):
    conform(borrowing(name), 4 if name == "two_level" else 3, backend="torch")


def test_the_manuals_own_transport():
    source = re.search(r"## A transport of your own.*?```python\n(.*?)build =", PAGES["transports.md"], re.DOTALL)[1]
    exec(source, names := {"__name__": "own_transport"})
    conform(functools.partial(names["AllGather"], max_tokens=12, borrow=True), 2, backend="torch")


def test_frozen_weights_send_no_gradient_back():
    problem = Problem(8, 64, 64, 2, 1)
    problem["ids"] = torch.zeros(8, 1, dtype=torch.int64)
    one_matrix = 64 * 64 * 4

    def matrices_sent(group, frozen):
        tensors, transport = problem.share(group, 4, borrowing())
        problem.solve(expert_parallel, tensors, frozen, transport=transport, backend="torch")
        return transport.traffic.bytes // one_matrix

    for frozen, returned in (((), 3), (("w13",), 1), (("w13", "w2"), 0)):
        assert simulate(functools.partial(matrices_sent, frozen=frozen), 2) == [2 * 3, returned]


def test_the_fullest_rank_needs_little_more_memory_if_all_tokens_take_one_ranks_experts():
    problem = Problem(8 * 256, 128, 48, 128, 8)

    def peak_bytes(group, borrow):
        tensors, transport = problem.share(group, 256, functools.partial(AllToAll, borrow=borrow))
        with PeakMemory() as memory:
            problem.solve(expert_parallel, tensors, transport=transport, backend="torch")
        return memory.peak_bytes

    even = max(simulate(functools.partial(peak_bytes, borrow=False), 8))
    problem["ids"] = torch.rand(8 * 256, 16).topk(8).indices
    without, with_loans = (max(simulate(functools.partial(peak_bytes, borrow=way), 8)) for way in (False, True))
    assert with_loans < 1.5 * even < without / 2


# The rule of "auto"


@pytest.fixture
def slow_ranks(monkeypatch):
    """On these, loans pay at the sizes of a test: from 257 tokens on."""
    machine = rule.Machine(flops=1e6, bytes_per_second=1e6, planning_seconds=0)
    monkeypatch.setitem(rule.MACHINES, rule.kind_of(torch.empty(0, device=DEVICE).device), machine)


@pytest.mark.skipif(DEVICE != "cpu", reason="the sizes are those of CPU ranks")
def test_by_default_a_large_uneven_call_borrows():
    problem = uneven(2 * 1024, 1024, 384, 4, 2)
    got, computed = solve(problem, [1024] * 2, AllToAll, frozen=("weights",))
    assert computed == (2048, 2048)
    assert_close(got, problem.solve(fused_experts, frozen=("weights",)), problem.dtype)


@pytest.mark.usefixtures("slow_ranks")
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(("tokens", "make"), [(256, uneven), (600, Problem)], ids=["decoding", "even routing"])
def test_by_default_some_calls_never_borrow(name, tokens, make):
    problem = make(4 * tokens, 16, 8, 8, 2)
    kind = functools.partial(KINDS[name], **dict(max_tokens=tokens) if name in ("static", "peer_memory") else {})
    got, computed = solve(problem, [tokens] * 4, kind)
    assert computed == owned_loads(problem, 4)
    torch.testing.assert_close(
        got, solve(problem, [tokens] * 4, functools.partial(kind, borrow=False))[0], rtol=0, atol=0
    )


@pytest.mark.usefixtures("slow_ranks")
@RECORDED
def test_by_default_a_call_that_autograd_records_does_not_borrow(call, options, chunks):
    problem = uneven(1200, 16, 8, 8, 2, **options)
    assert solve(problem, [600] * 2, functools.partial(AllToAll, chunks=chunks), call)[1] == owned_loads(problem, 2)


def test_a_loan_must_save_more_than_its_copies_take():
    w13 = torch.empty(2, 1024, 1024, device="meta")
    cpu = torch.device("cpu")
    trained = rule.paying_terms(rule.ExpertSize(6 * 2**20, 2, [w13], [w13]), 8, cpu)
    frozen = rule.paying_terms(rule.ExpertSize(6 * 2**20, 2, [w13], []), 8, cpu)
    packed = rule.paying_terms(rule.ExpertSize(6 * 2**20, 2, [w13.to(torch.uint8)], []), 8, cpu)
    assert trained.limits.least_rows > frozen.limits.least_rows > packed.limits.least_rows
    machine = rule.MACHINES["cpu"]
    assert trained.limits.least_rows * 6 * 2**20 / machine.flops >= 3 * 4 * 2**20 / machine.bytes_per_second


@pytest.mark.usefixtures("slow_ranks")
@pytest.mark.parametrize("name", ["all_to_all", "streamed", "two_level"])
@pytest.mark.parametrize("chunks", [1, 2])
def test_a_calls_bits_do_not_depend_on_the_calls_before_it(name, chunks):
    """All the calls are in flight at once, and are recomputed in the reverse order."""
    counts = [(600, 3), (600, 600), (5, 5), (0, 600), (7, 0), (7, 7), (600, 600)]
    problem = uneven(1200, 16, 8, 8, 2)

    def on_rank(group):
        kind = functools.partial(KINDS[name], chunks=chunks)
        tensors, shared = problem.share(group, 600, kind)
        w13 = tensors["w13"].requires_grad_()

        def call(count, transport):
            x, ids, weights = (tensors[key][: count[group.rank()]] for key in ("x", "ids", "weights"))
            arguments = x, w13, tensors["w2"], ids, weights, transport
            return checkpoint(expert_parallel, *arguments, backend="torch", use_reentrant=False)

        outputs = [call(count, shared) for count in counts]
        gradients = [torch.autograd.grad(out.sum(), w13) for out in reversed(outputs)]
        computed = []
        for count, out, gradient in zip(counts, outputs, reversed(gradients), strict=True):
            fresh = kind(8, group)
            alone = call(count, fresh)
            computed.append(fresh.traffic.computed)
            torch.testing.assert_close((alone, torch.autograd.grad(alone.sum(), w13)), (out, gradient), rtol=0, atol=0)
        return computed

    for count, first, second in zip(counts, *simulate(on_rank, 2), strict=True):
        assert (first < 1.5 * second) == (600 in count)


@pytest.mark.usefixtures("slow_ranks")
@pytest.mark.parametrize(("tokens", "extra"), [(20, 0), (300, 1)])
def test_a_call_that_may_borrow_and_does_not_costs_one_more_collective(tokens, extra):
    problem = Problem(2 * tokens, 16, 8, 8, 2)

    def on_rank(group):
        tensors, transport = problem.share(group, tokens)
        problem.solve(expert_parallel, tensors, transport=transport, backend="torch")
        handshake = transport.handshake
        spies = {name: mock.Mock(wraps=getattr(handshake, name)) for name in ("gather", "agree", "refuse")}
        vars(handshake).update(spies)
        problem.solve(expert_parallel, tensors, transport=transport, backend="torch")
        return [spy.call_count for spy in spies.values()]

    assert simulate(on_rank, 2) == [[extra, 0, 0]] * 2


@pytest.mark.usefixtures("slow_ranks")
def test_streamed_calls_share_counts_only_while_the_load_is_uneven():
    problem = uneven(600, 16, 8, 8, 2)
    even_ids = torch.arange(600, device=DEVICE).view(300, 2) % 8

    def on_rank(group):
        tensors, transport = problem.share(group, 300, StreamedThreads)
        gather = transport.handshake.gather = mock.Mock(wraps=transport.handshake.gather)

        def call(ids):
            """Whether it has shared counts, and whether this rank had about the mean load."""
            gather.reset_mock()
            before = transport.traffic.computed
            expert_parallel(**problem.arguments(tensors | dict(ids=ids)), transport=transport, backend="torch")
            return gather.called, abs(transport.traffic.computed - before - 600) < 60

        for _ in range(2):
            assert [call(tensors["ids"]) for _ in range(2)] == [(True, True)] * 2
            assert [call(even_ids) for _ in range(3)] == [(True, True)] + [(False, True)] * 2

    simulate(on_rank, 2)


@pytest.mark.usefixtures("slow_ranks")
@pytest.mark.parametrize("order", ["even even uneven", "uneven even even uneven uneven even"])
def test_a_streamed_call_is_recomputed_alike_whatever_the_load_before_it(order):
    problem = uneven(600, 16, 8, 8, 2)
    even_ids = torch.arange(600, device=DEVICE).view(300, 2) % 8

    def gradients(group, kind):
        tensors, transport = problem.share(group, 300, kind)
        x, w13, w2, weights = (tensors[key] for key in ("x", "w13", "w2", "weights"))
        w13.requires_grad_()
        outputs = []
        for load in order.split():
            arguments = x, w13, w2, even_ids if load == "even" else tensors["ids"], weights, transport
            outputs.append(checkpoint(expert_parallel, *arguments, backend="torch", use_reentrant=False))
        return [torch.autograd.grad(out.sum(), w13) for out in reversed(outputs)], transport.traffic.computed

    got, want = (simulate(functools.partial(gradients, kind=kind), 2) for kind in (StreamedThreads, AllToAll))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("matrix", "kind"),
    [([[1, 18, 18]] * 3, "nvlink"), ([[1, 12, 0]] * 3, "pcie"), ([[1]], "pcie"), (None, "pcie")],
    ids=["a switch", "a bridge to one other GPU", "one visible GPU", "no answer"],
)
def test_the_kind_of_link_comes_from_the_hardware(matrix, kind, monkeypatch):
    detect = mock.Mock(side_effect=None if matrix else RuntimeError)
    detect.return_value.matrix = copy.deepcopy(matrix)
    monkeypatch.setattr(torch._C._distributed_c10d, "_detect_dma_connectivity", detect)
    assert rule.kind_of.__wrapped__(torch.device("cuda", 0)) == kind


# Errors


@pytest.mark.usefixtures("slow_ranks")
@pytest.mark.parametrize(
    ("name", "borrow"), [*itertools.product(["all_to_all", "streamed", "two_level"], [True, "auto"]), ("static", True)]
)
@pytest.mark.parametrize("fault", ["a bad id", "a bad shape", "another top_k"])
def test_bad_input_raises_on_every_rank_whatever_came_before(name, borrow, fault):
    large = 40 if borrow is True else 300
    problem = uneven(2 * large, 16, 8, 8, 2)
    want = problem.exact()["out"]

    def on_rank(group):
        tensors, transport = problem.share(group, large, functools.partial(KINDS[name], borrow=borrow))

        def call(tokens, is_bad):
            x, ids, weights = (tensors[key][:tokens] for key in ("x", "ids", "weights"))
            if is_bad and group.rank() == 1:
                x, ids, weights = {
                    "a bad id": (x, ids + 8, weights),
                    "a bad shape": (x, ids[1:], weights),
                    "another top_k": (x, ids[:, :1], weights[:, :1]),
                }[fault]
            return expert_parallel(x, tensors["w13"], tensors["w2"], ids, weights, transport, backend="torch")

        for failing, following in itertools.product((large, 5), repeat=2):
            for _ in range(2):
                with pytest.raises(ValueError, match=r"rank 1"):
                    call(failing, is_bad=True)
                mine = want.chunk(2)[group.rank()][:following]
                assert reference.relative_error(call(following, is_bad=False), mine) < 1e-5

    simulate(on_rank, 2)


@pytest.mark.usefixtures("slow_ranks")
@pytest.mark.parametrize("settings", [(True, False), ("auto", False), (True, "auto")], ids=str)
def test_ranks_with_different_settings_are_refused(settings):
    problem = uneven(600, 16, 8, 8, 2)

    def on_rank(group):
        tensors, transport = problem.share(group, 300, functools.partial(AllToAll, borrow=settings[group.rank()]))
        with pytest.raises(ValueError, match=r"disagree on (may_borrow|lent_weights)"):
            problem.solve(expert_parallel, tensors, transport=transport, backend="torch")

    simulate(on_rank, 2)


@pytest.mark.usefixtures("slow_ranks")
def test_ranks_that_disagree_on_the_nodes_are_refused():
    problem = uneven(600, 16, 8, 8, 2)

    def on_rank(group):
        tensors, transport = problem.share(
            group, 300, functools.partial(TwoLevelAllToAll, ranks_per_node=1 + group.rank())
        )
        with pytest.raises(ValueError, match="the ranks disagree on"):
            problem.solve(expert_parallel, tensors, transport=transport, backend="torch")

    simulate(on_rank, 2)


@pytest.mark.usefixtures("slow_ranks")
def test_ranks_that_train_different_weights_lend_nothing():
    problem = uneven(600, 16, 8, 8, 2)

    def on_rank(group):
        frozen = ("w2",) if group.rank() else ()
        tensors, transport = problem.share(group, 300, borrowing())
        with pytest.raises(ValueError, match="disagree on lent_weights"):
            problem.solve(expert_parallel, tensors, frozen, transport=transport, backend="torch")
        tensors, transport = problem.share(group, 300, AllToAll)
        return problem.solve(expert_parallel, tensors, frozen, transport=transport, backend="torch")["w13"]

    assert reference.relative_error(torch.cat(simulate(on_rank, 2)), problem.exact()["w13"]) < 1e-5


@pytest.mark.usefixtures("slow_ranks")
def test_a_post_expert_refuses_true_and_runs_under_auto():
    problem = uneven(600, 16, 8, 8, 2, post_expert=lambda outputs, experts: outputs.tanh())
    with pytest.raises(ValueError, match="a transport with borrow=True cannot be combined with a post_expert"):
        solve(problem, [300] * 2, borrowing())
    assert_close(solve(problem, [300] * 2, AllToAll)[0], problem.exact(), problem.dtype)


@pytest.mark.parametrize("borrow", ["yes", 1, None])
def test_a_bad_setting_is_refused(borrow):
    with pytest.raises(ValueError, match="borrow must be 'auto', True or False"):
        TransportConfig(borrow=borrow)
    with pytest.raises(ValueError, match="borrow must be 'auto', True or False"):
        simulate(lambda group: AllToAll(4, group, borrow=borrow), 1)


def test_too_many_experts_on_a_node_are_refused_only_if_borrowing_is_asked_for():
    assert simulate(lambda group: AllToAll(5000, group).borrower, 2) == [None, None]
    with pytest.raises(ValueError, match="at most 4096 experts on a node"):
        simulate(lambda group: AllToAll(5000, group, borrow=True), 2)
