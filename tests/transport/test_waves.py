"""Waves change when rows travel, and nothing else. And the bound on the imbalance that a rank keeps room for."""

import functools
import random

import pytest
import torch
import torch.distributed as dist
from cases import DEVICE, FORMS, GPU, HALF, Problem, assert_close
from experts.test_formats import Packed
from stand_ins import PeerThreadsOnTorch
from transports import KINDS, conform, with_room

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
    expert_parallel,
    kernels,
    simulate,
)
from ep_moe.kernels import torch_ops
from ep_moe.kernels.types import SECTIONS, Inbox, Listed, UnreducedRows
from ep_moe.transport.wave_count import Sizes, cut, early_count

# The interpreter is slow, so most cases move their rows with the torch kernels.
QUICK_KINDS = KINDS | dict(peer_memory=functools.partial(PeerThreadsOnTorch, max_tokens=12))
quick_kinds = pytest.mark.parametrize("kind", QUICK_KINDS.values(), ids=QUICK_KINDS)


def solve(problem, kind, tokens, call=expert_parallel, frozen=(), backend="torch", **options):
    """Each rank's output and gradients, and its traffic."""

    def on_rank(group):
        tensors, transport = problem.share(group, tokens, with_room(kind, max(tokens), **options))
        return problem.solve(call, tensors, frozen, transport=transport, backend=backend), transport.traffic

    return simulate(on_rank, len(tokens))


def assert_same_bits(got, want):
    for (ours, our_traffic), (theirs, their_traffic) in zip(got, want, strict=True):
        assert our_traffic == their_traffic
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.usefixtures("poisoned_memory")
@quick_kinds
def test_conformance_in_waves(kind):
    conform(functools.partial(kind, waves=3), 2, backend="torch")


@pytest.mark.slow_unless("all_to_all|static|^[12]-")
@pytest.mark.usefixtures("poisoned_memory")
@quick_kinds
@pytest.mark.parametrize("seed", range(12))
def test_any_count_gives_the_bits_and_the_traffic_of_one(kind, seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    tokens, experts = [choose([0, 1, 9, 30]) for _ in range(choose([1, 2, 3, 4]))], choose([3, 8, 19, 70])
    form = FORMS[choose(["stacked", "paired", "gpt-oss"])]
    problem = Problem(sum(tokens), 16, 8, experts, choose([1, 3]), choose([torch.float32, torch.bfloat16]), **form)
    problem["ids"] = (torch.rand(problem["ids"].shape) ** choose([1, 4]) * (experts + 1)).long() - 1
    spare = choose([None, 0, len(tokens) - 1])
    placement = None if spare is None or experts < len(tokens) else Placement.contiguous(experts, len(tokens), spare)
    options = dict(chunks=choose([1, 1, 2]), fp8=choose([False, True]), placement=placement)
    options["frozen"] = choose([(), ("x",), ("w13", "gate", "up", "w2")])
    want = solve(problem, kind, tokens, waves=1, **options)
    for waves in (2, choose([3, 4, 5]), 16):
        assert_same_bits(solve(problem, kind, tokens, waves=waves, **options), want)


@pytest.mark.triton
@pytest.mark.usefixtures("poisoned_memory")
def test_the_triton_kernels_give_the_same_bits_too(kind):
    tokens = [700, 900] if GPU else [5, 9]
    problem = Problem(sum(tokens), *(512, 320) if GPU else (32, 16), 8, 3, HALF)
    assert_same_bits(*(solve(problem, kind, tokens, backend="triton", waves=waves, fp8=True) for waves in (3, 1)))


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("form", [None, Fp8Weight, Mxfp4Weight, Nvfp4Weight, Int4Weight])
def test_packed_weights_and_adapters_in_waves(form, rank):
    tokens = [400, 500] if GPU else [5, 9]
    problem = Problem(sum(tokens), 128, 128, 8, 3, torch.bfloat16)
    for name, shape in dict(a13=(rank, 128), up=(256, rank), a2=(rank, 128), down=(128, rank)).items() if rank else ():
        problem[f"lora_{name}"] = torch.randn(8, *shape).bfloat16() / 8

    def call(w13, w2, lora_a13=None, lora_up=None, lora_a2=None, lora_down=None, **arguments):
        w13, w2 = (w if form is None else form.quantize(w) for w in (w13, w2))
        if rank:
            w13, w2 = LoraWeight(w13, lora_a13, lora_up), LoraWeight(w2, lora_a2, lora_down)
        return expert_parallel(w13=w13, w2=w2, **arguments)

    assert_same_bits(*(solve(problem, AllToAll, tokens, call, ("w13", "w2"), "auto", waves=waves) for waves in (3, 1)))


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("tokens", [[5, 9], pytest.param([400, 500], marks=pytest.mark.gpu)], ids=["short", "long"])
def test_mxfp4_inference_in_waves(tokens):
    problem = Packed(Mxfp4Weight, sum(tokens), 128, 160, 8, 3, torch.bfloat16, biased=True)

    def on_rank(group, waves):
        tensors, transport = problem.share(group, tokens, functools.partial(AllToAll, waves=waves))
        with torch.no_grad():
            layer = problem.packing(expert_parallel, transport.local_experts)
            return layer(**problem.arguments(tensors), transport=transport)

    got, want = (torch.cat(simulate(functools.partial(on_rank, waves=waves), 2)) for waves in (3, 1))
    assert torch.equal(got, want)
    assert_close(dict(out=got), dict(out=problem.exact()["out"]), problem.dtype)


@pytest.mark.parametrize("kind", [AllToAll, KINDS["static"]], ids=["all_to_all", "static"])
def test_rows_travel_while_the_experts_work(monkeypatch, kind):
    problem, order, collective = Problem(12, 8, 4, 6, 2), [], dist.all_to_all_single

    def transfer(received, items, *splits, **options):
        if items.is_floating_point() and items.shape[1] == 8:
            order.append("send" if options["async_op"] else "send and wait")
        return collective(received, items, *splits, **options)

    def noting(name, function):
        return lambda *args: order.append(name) or function(*args)

    for name, operation in dict(up="swiglu_matmul", back="swiglu_backward_matmul", w="weight_gradient").items():
        monkeypatch.setattr(torch_ops, operation, noting(name, getattr(torch_ops, operation)))
    monkeypatch.setattr(dist, "all_to_all_single", transfer)
    solve(problem, kind, [12], waves=3)
    forward = "send send send up send up send up send" if kind is AllToAll else "send send up up send up send"
    # One rank's rows take no time to arrive, so `AllToAll` has one early wave.
    backward = "send send send back back w send" if kind is AllToAll else "send send back back back w"
    assert " ".join(order) == f"{forward} {backward} send send w"


@pytest.mark.parametrize("sections", range(1, SECTIONS + 1))
def test_every_wave_has_a_section_and_the_ends_are_short(sections):
    for waves in range(1, sections + 1):
        cuts = torch.tensor(cut(sections, waves))
        assert (len(cuts), cuts[0], cuts[-1]) == (waves + 1, 0, sections)
        assert 1 <= cuts.diff().min() <= cuts.diff()[[0, -1]].max() <= cuts.diff().min() + 1


@quick_kinds
def test_auto_takes_waves_only_where_they_pay(kind):
    def count(tokens, ranks):
        sizes = Sizes(tokens, top_k=8, hidden=4096, intermediate=1536, itemsize=2, fp8=False)
        return simulate(
            lambda group: with_room(kind, tokens)(128, group).count_waves(sizes, torch.device("cpu")), ranks
        )

    assert count(1, 8) == count(256, 8) == [1] * 8
    assert count(8192, 1) == [1]
    assert min(count(8192, 8)) >= 3


@pytest.mark.parametrize(("proposals", "runs"), [((4, 2), [2] * 4), ((1, 3), [])])
def test_ranks_whose_sizes_call_for_different_counts_take_the_least(monkeypatch, proposals, runs):
    problem, started, start = Problem(12, 16, 8, 8, 3), [], AllToAll.start_waves
    want = solve(problem, AllToAll, [6, 6])
    monkeypatch.setattr(AllToAll, "count_waves", lambda self, *_: proposals[self.group.rank()])
    monkeypatch.setattr(AllToAll, "start_waves", lambda *args: started.append(args[-1]) or start(*args))
    assert_same_bits(solve(problem, AllToAll, [6, 6]), want)
    assert started == runs


def test_a_subclass_with_transfers_of_its_own_is_never_bypassed():
    class Own(AllToAll):
        def dispatch(self, *args):
            return super().dispatch(*args)

    assert simulate(lambda group: Own(64, group).most_waves, 2) == [1, 1]
    with pytest.raises(ValueError, match="cannot be combined with a transport with its own plan"):
        simulate(lambda group: Own(64, group, waves=2), 1)


@pytest.mark.parametrize("waves", [0, 17, 2.0, True, "many"])
def test_a_bad_count_is_refused(waves):
    with pytest.raises(ValueError, match="waves must be 'auto' or a count from 1 to 16"):
        TransportConfig(waves=waves)


@pytest.mark.triton
@pytest.mark.parametrize(("top_k", "width", "experts"), [(3, 40, 7), (8, 1300, 70)])
def test_the_wave_kernels_equal_their_twins(top_k, width, experts):
    ids = torch.randint(-1, 3 * experts, (50, top_k), device=DEVICE)
    homes = torch.stack([torch.arange(3 * experts) // experts, torch.arange(3 * experts) % experts]).int().to(DEVICE)
    grouping = torch_ops.group_by_key(ids.masked_fill(ids >= experts, -1), experts)
    bounds, places = torch.tensor([0, 1, 1, 4, experts]).int().to(DEVICE), torch.randperm(50).int().to(DEVICE)[:, None]
    terms = UnreducedRows(torch.randn(ids.numel(), width).to(DEVICE, HALF), grouping.positions, (ids % 4).float())

    def run(ops):
        counts, rows = homes.new_zeros(3, 2 * SECTIONS), terms.rows.clone()
        sections = ops.find_sections(ids, homes, -(-experts // SECTIONS), counts)
        moved, weights = ops.reorder_rows(grouping, terms.weights, places)
        used, returns = moved.assignments[: grouping.offsets[-1]], ops.plan_returns(grouping, terms.weights, bounds)
        returning, summed = (Listed(torch_ops.group_by_key(returns.keys, 8), *span) for span in ((1, 4), (5, 8)))
        peers = tuple(rows.new_zeros(2, 25, width))
        inbox = Inbox(peers[0], peers, torch.tensor([block.data_ptr() for block in peers], device=DEVICE), 25, 0)
        ops.sum_listed(terms._replace(rows=rows), summed, returns.sources)
        ops.send_listed(rows, returning, inbox, None, 3, None, *returns[1:])
        return counts, sections, ops.find_waves(grouping, bounds), moved.positions, used, weights.flatten()[used], peers

    torch.testing.assert_close(run(kernels.select("triton", ids.device, HALF)), run(torch_ops), rtol=0, atol=0)


FIXED = "static", "peer_memory"
fixed_kinds = pytest.mark.parametrize("kind", [QUICK_KINDS[name] for name in FIXED], ids=FIXED)


@pytest.mark.usefixtures("poisoned_memory")
@fixed_kinds
@pytest.mark.parametrize(("top_k", "waves"), [(1, 1), (1, 3), (4, 2)])
def test_a_bound_on_the_imbalance_changes_no_result(kind, top_k, waves):
    problem = Problem(160, 16, 8, 16, top_k)
    bounded, free = (solve(problem, kind, [40] * 4, waves=waves, max_imbalance=bound) for bound in (1.5, None))
    torch.testing.assert_close([results for results, _ in bounded], [results for results, _ in free], rtol=0, atol=0)


@pytest.mark.skipif(GPU, reason="there the assert would end the process")
@fixed_kinds
def test_past_the_bound_every_rank_raises_and_the_group_survives(kind):
    problem = Problem(16, 16, 8, 4, 1)

    def on_rank(group):
        tensors, transport = problem.share(group, 4, with_room(kind, 4, max_imbalance=1.5))
        to_rank_2 = torch.tensor([[2], [2 if group.rank() < 3 else -1], [-1], [-1]])
        with pytest.raises(ValueError, match=r"rank 2 got more than the 6 assignments that max_imbalance=1.5 leaves"):
            problem.solve(expert_parallel, tensors | dict(ids=to_rank_2), transport=transport)
        to_rank_2[1] = 2 if group.rank() < 2 else -1
        return problem.solve(expert_parallel, tensors | dict(ids=to_rank_2), transport=transport)["out"].any(1).sum()

    assert sum(simulate(on_rank, 4)) == 6


@pytest.mark.parametrize(
    ("hidden", "inter", "experts", "top_k"), [(256, 96, 128, 8), (448, 128, 256, 8), (64, 224, 8, 2)]
)
def test_at_a_bound_of_one_and_a_half_the_memory_kept_is_near_that_of_exact_sizes(hidden, inter, experts, top_k):
    """In the proportions of qwen3-30b, DeepSeek-V3 and Mixtral, on eight ranks."""
    problem = Problem(8 * 128, hidden, inter, experts, top_k)

    def kept(kind, group):
        tensors, transport = problem.share(group, 128, kind)
        x, w13 = tensors["x"].requires_grad_(), tensors["w13"].requires_grad_()
        out = expert_parallel(x, w13, tensors["w2"], tensors["ids"], tensors["weights"], transport, backend="torch")
        weights = {w13.data_ptr(), tensors["w2"].data_ptr()}
        saved = [t for t in out.grad_fn.saved_tensors if t is not None and t.data_ptr() not in weights]
        return sum(t.untyped_storage().nbytes() for t in saved)

    bounded = functools.partial(StaticAllToAll, max_tokens=128, max_imbalance=1.5)
    ours, exact = (sum(simulate(functools.partial(kept, kind), 8)) for kind in (bounded, AllToAll))
    assert 1.4 * exact < ours < 1.6 * exact


@quick_kinds
def test_longer_gemms_hide_a_backwards_dispatch_in_fewer_waves(kind):
    counts = [early_count(Sizes(1, 8, 4096, inter, 2, False), 8, 16, 7) for inter in (64, 768, 1536, 14336)]
    assert counts == [4, 4, 3, 2]
    problem = Problem(12, 8, 512, 16, 4)
    got, want = (solve(problem, kind, [7, 5], waves=count) for count in (7, 1))
    assert_same_bits(got, want)


@pytest.mark.parametrize("name", ["static", "peer_memory"])
@pytest.mark.parametrize("chunks", [2, 3])
def test_replicas_share_each_chunk_so_an_even_load_stays_within_its_bound(name, chunks):
    problem = Problem(4 * 24, 8, 4, 2, 1)
    problem["ids"] = torch.tensor([0, 0, 0, 1]).repeat(24)[:, None]
    placement = Placement([[0], [0], [0], [1]])
    kind = with_room(QUICK_KINDS[name], 24, chunks=chunks, placement=placement, max_imbalance=1.0)
    assert_close(problem.solve_on_ranks([24] * 4, "torch", kind), problem.exact(), torch.float32)
