"""The default transport within a machine: its bits, its buffers, and the trial that chooses it."""

import functools
import gc
import logging
import random
import re
import time
import types
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cases import DEVICE, FORMS, Problem, assert_close
from processes import ON_CPUS, PROGRAMS, succeeded, torchrun
from stand_ins import InlineThreads, LinkOfThreads, StreamedThreads

from ep_moe import AllToAll, LoraWeight, MoE, MoEConfig, Placement, expert_parallel, simulate
from ep_moe.cli.measuring import layers
from ep_moe.kernels import torch_ops
from ep_moe.kernels.types.streams import ARRIVED, FLAGS
from ep_moe.testing import on_ranks
from ep_moe.transport import wave_count
from ep_moe.transport.peer_access import NoPeerAccess
from ep_moe.transport.streaming.link import Link
from ep_moe.transport.streaming.trial import choice_of, fewest_sms


def over(link_kind):
    return type("Streamed", (StreamedThreads,), dict(link_kind=link_kind))


def solve(problem, group, tokens, kind, call=expert_parallel, frozen=(), **options):
    tensors, transport = problem.share(group, tokens, kind)
    return problem.solve(call, tensors, frozen, transport=transport, backend="torch", **options)


def assert_nccls_bits(problem, group, tokens, kind=StreamedThreads, transport_options=None, **options):
    ours, theirs = (
        solve(problem, group, tokens, functools.partial(its_kind, **transport_options or {}), **options)
        for its_kind in (kind, AllToAll)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def with_lora(w13, w2, a, b, **arguments):
    return expert_parallel(w13=w13, w2=LoraWeight(w2, a, b), **arguments)


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("kind", [StreamedThreads, InlineThreads])
@pytest.mark.parametrize("seed", range(16))
def test_the_choice_of_link_changes_no_bit(seed, kind):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    tokens = [choose([0, 1, 9, 30]) for _ in range(choose([1, 2, 3, 5]))]
    experts = choose([3, 8, 19, 70])
    dtype = choose([torch.float32, torch.bfloat16])
    problem = Problem(sum(tokens), 16, 8, experts, choose([1, 3]), dtype, **FORMS[choose(["stacked", "gpt-oss"])])
    problem["ids"] = (torch.rand(problem["ids"].shape) ** choose([1, 4]) * (experts + 1)).long() - 1
    spare = choose([None, len(tokens) - 1])
    placement = None if spare is None or experts < len(tokens) else Placement.contiguous(experts, len(tokens), spare)
    options = [{}, dict(invariant=True), dict(precision="fp8"), dict(call=with_lora)][seed % 4]
    transport_options = dict(chunks=choose([1, 2]), fp8=not options and choose([False, True]), placement=placement)
    transport_options["waves"] = choose(["auto", 1, 3])
    if "call" in options:
        problem["a"] = torch.randn(experts, 4, 8).to(dtype)
        problem["b"] = torch.randn(experts, 16, 4).to(dtype)
    frozen = choose([(), ("x",), ("weights",), ("x", "weights"), ("w13", "w2")])

    def on_rank(group):
        assert_nccls_bits(problem, group, tokens, kind, transport_options, frozen=frozen, **options)
        before = choice_of(group).link.transfers
        solve(problem, group, tokens, kind, **options)
        assert choice_of(group).link.transfers == before + 2

    simulate(on_rank, len(tokens))


@pytest.mark.parametrize("tokens", [(2, 30), (30, 2), (30, 40)])
def test_ranks_whose_tokens_call_for_different_waves_take_the_fewest(tokens, monkeypatch):
    monkeypatch.setattr(wave_count, "streamed_count", lambda sizes, sections: 3 if sizes.tokens > 10 else 1)
    problem = Problem(sum(tokens), 16, 8, 8, 2)

    def on_rank(group):
        for _ in range(2):  # The first call makes the link, and only the second counts its waves by it.
            tensors, transport = problem.share(group, list(tokens), functools.partial(StreamedThreads, fp8=True))
            got = problem.solve(expert_parallel, tensors, transport=transport, backend="torch")
        want = solve(problem, group, list(tokens), functools.partial(AllToAll, fp8=True))
        torch.testing.assert_close(got, want, rtol=0, atol=0)

    simulate(on_rank, 2)


@pytest.mark.parametrize(("tokens", "has_head_start"), [((20, 30), True), ((1, 30), False), ((1, 1), False)])
def test_rows_leave_before_the_sync_if_all_ranks_have_many(tokens, has_head_start):
    class Watched(LinkOfThreads):
        def await_messages(self):
            own_flag = self.peers.signals[self.rank * FLAGS + ARRIVED]  # A peer's thread may still be sending.
            self.has_arrived = bool(own_flag >> 32 > self.transfers_before)
            return super().await_messages()

        def start_swap(self, *args):
            self.transfers_before = self.transfers
            return super().start_swap(*args)

    problem = Problem(sum(tokens), 16, 8, 8, 2)

    def on_rank(group):
        assert_nccls_bits(problem, group, list(tokens), over(Watched))
        assert_nccls_bits(problem, group, list(tokens), over(Watched))
        link = choice_of(group).link
        return link.has_arrived, link.transfers

    # A simulated rank cannot be inline alone, so a small one only keeps its rows back.
    with mock.patch("ep_moe.transport.streaming.transport._usual_bytes", lambda rows, *_: len(rows) - 5):
        first, second = simulate(on_rank, 2)
    assert first == second
    assert first[0] == has_head_start


def test_after_a_head_start_the_links_stream_waits_for_the_rest_of_the_plan(monkeypatch):
    """The combine reads the sorted records there, and waits for nothing else but the GEMM's progress."""
    events = []
    monkeypatch.setattr(LinkOfThreads, "fork", lambda link: events.append("fork"))

    def watch(name):
        operation = getattr(torch_ops, name)
        monkeypatch.setattr(torch_ops, name, lambda *args, **more: events.append(name) or operation(*args, **more))

    for name in ("send_rows", "read_records", "swiglu_matmul"):
        watch(name)
    problem = Problem(20, 16, 8, 8, 2)

    def on_rank(group):
        for _ in range(2):  # The first call has the trial.
            events.clear()
            solve(problem, group, [20], functools.partial(StreamedThreads, waves=2))

    simulate(on_rank, 1)
    assert events[: events.index("swiglu_matmul")] == ["fork", "send_rows", "read_records", "fork"]


@pytest.mark.slow
@pytest.mark.triton
def test_the_kernels_between_processes():
    output = succeeded(torchrun(3, PROGRAMS / "streamed_processes.py", **ON_CPUS, TRITON_INTERPRET="1"))
    assert output.count("the bits are right after random delays") == 3
    assert "a backward named the absent rank" in output


@pytest.mark.parametrize(
    ("hidden", "top_k", "dtype"), [(9, 2, torch.float32), (16, 33, torch.float32), (16, 2, torch.float64)]
)
def test_a_form_that_the_kernels_do_not_take_goes_by_all_to_alls(hidden, top_k, dtype):
    usual = Problem(8, 16, 8, 40, 2)
    other = Problem(8, hidden, 8, 40, top_k, dtype)

    def on_rank(group):
        for problem in (other, usual, other, usual):
            assert_nccls_bits(problem, group, [3, 5])
        with pytest.raises(ValueError, match="the ranks disagree on"):
            solve(other if group.rank() else usual, group, [3, 5], StreamedThreads)
        assert_nccls_bits(usual, group, [3, 5])

    simulate(on_rank, 2)


def test_growing_batches_take_few_buffers_and_earlier_backwards_stay_right():
    sizes = []

    class Counting(LinkOfThreads):
        def allocate(self, size):
            if self.rank == 0:
                sizes.append(size)
            return super().allocate(size)

    counts = range(10, 1500, 30)
    problem = Problem(2 * counts[-1], 64, 8, 4, 2)

    def on_rank(group):
        gradients = []
        for kind in (over(Counting), AllToAll):
            tensors, transport = problem.share(group, counts[-1], kind)
            x, ids, weights, w13, w2 = (tensors[name] for name in ("x", "ids", "weights", "w13", "w2"))
            x = x.detach().requires_grad_()
            outputs = [expert_parallel(x[:n], w13, w2, ids[:n], weights[:n], transport) for n in counts]
            gradients.append(torch.autograd.grad(torch.cat(outputs).square().sum(), x))
        torch.testing.assert_close(*gradients, rtol=0, atol=0)

    simulate(on_rank, 2)
    assert len(sizes) <= 14
    largest_rows = 2 * counts[-1] * 64 * 4
    assert sizes[-1] < 2 * 2 * largest_rows


def test_a_call_too_large_for_the_memory_goes_by_all_to_alls_and_says_so_once(caplog):
    class Small(LinkOfThreads):
        def allocate(self, size):
            if size > 50_000:
                raise NoPeerAccess("out of memory")
            return super().allocate(size)

    small = Problem(8, 16, 8, 4, 2)
    large = Problem(800, 16, 8, 4, 2)

    def on_rank(group):
        for problem in (small, large, large):
            assert_nccls_bits(problem, group, len(problem["x"]) // 2, over(Small))
        before = choice_of(group).link.transfers
        assert_nccls_bits(small, group, 4, over(Small))
        assert choice_of(group).link.transfers > before

    with caplog.at_level(logging.WARNING, "ep_moe"):
        simulate(on_rank, 2)
    assert caplog.messages == ["Calls of this size move their rows by NCCL: out of memory"]


def test_one_ranks_lack_of_symmetric_memory_reaches_all_ranks_as_no_peer_access(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    results = [torch.zeros(256, dtype=torch.uint8), torch.OutOfMemoryError("no memory left")]
    monkeypatch.setattr("torch.distributed._symmetric_memory.empty", mock.Mock(side_effect=results))

    def on_rank(group):
        link = LinkOfThreads(group, torch.device("cpu"))
        with pytest.raises(NoPeerAccess, match="no memory left"):
            Link.allocate(link, 256)

    simulate(on_rank, 2)


def losing(*parts):
    """A board on which rank 1's writes to those parts of rank 0's memory go nowhere."""

    class Lossy(LinkOfThreads):
        def open_streams(self):
            super().open_streams()
            self.timeout = 0.3

        def targets(self, memories):
            first, *others = super().targets(memories)
            if self.rank == 1:
                first = first._replace(**{part: torch.zeros_like(getattr(first, part)) for part in parts})
            return first, *others

    return Lossy


class Slow(LinkOfThreads):
    slowest_over_nccl = 1.5

    def fork(self):
        time.sleep(0.05 * self.rank)


class UnsupportedOnOne(LinkOfThreads):
    @staticmethod
    def unsupported_reason(group, device):
        return "this rank is set up otherwise" if group.rank() == 1 else None


@pytest.mark.parametrize(
    ("board", "reason"),
    [
        (losing("flags", "message", "records", "rows"), "what rank 1 wrote into rank 0's memory did not arrive"),
        (losing("rows"), "the rows that rank 0 got through peer memory differ from NCCL's"),
        (losing("returned"), "the rows that rank 0 got through peer memory differ from NCCL's"),
        (losing("returned_weights"), "the rows that rank 0 got through peer memory differ from NCCL's"),
        (Slow, "ms through peer memory and"),
        (UnsupportedOnOne, "this rank is set up otherwise"),
    ],
    ids=["all writes", "rows", "results", "weights", "slow", "unlike ranks"],
)
def test_all_ranks_fall_back_and_log_why_once(board, reason, caplog):
    problem = Problem(8, 16, 8, 4, 2)

    def on_rank(group):
        for _ in range(2):
            assert_nccls_bits(problem, group, [3, 5], over(board))
        assert choice_of(group).link is None
        return str(choice_of(group))

    with caplog.at_level(logging.WARNING, "ep_moe"):
        first, second = simulate(on_rank, 2)
    assert first == second
    assert [reason in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("seconds_by_sms", "chosen"), [({4: 4.0, 8: 2.0, 16: 1.1, 24: 1.0}, 16), ({4: 9.0, 8: 9.1, 16: 8.9}, 4)]
)
def test_a_transfer_takes_the_fewest_sms_that_fill_the_link(seconds_by_sms, chosen):
    assert fewest_sms(seconds_by_sms) == chosen


@on_ranks(2)
def test_the_trial_runs_once_for_all_layers_and_draws_none_of_the_users_random_numbers(group):
    layers = [MoE(MoEConfig(16, 8, 4, 2), group, transport=StreamedThreads, device=DEVICE) for _ in range(3)]
    x = torch.randn(5, 16, device=DEVICE)
    state = torch.get_rng_state()
    layers[0](x)
    assert torch.equal(torch.get_rng_state(), state)
    link = choice_of(group).link
    before = link.transfers
    for layer in layers:
        layer(x)
    assert link.transfers == before + len(layers)
    assert layers[1].transport.traffic.assignments == 10


def test_an_absent_rank_is_named_after_the_timeout():
    problem = Problem(8, 16, 8, 4, 2)

    def on_rank(group):
        solve(problem, group, 4, StreamedThreads)
        if group.rank() == 1:
            dist.barrier(group)  # This stands for the turn that the other rank passes.
            return
        choice_of(group).link.timeout = 0.05
        with pytest.raises(RuntimeError, match=r"rank 1 did not arrive within 0\.05 seconds"):
            solve(problem, group, 4, StreamedThreads)

    simulate(on_rank, 2)


@on_ranks(2)
def test_a_finished_call_leaves_none_of_its_tensors_with_the_link(group):
    tensors, transport = Problem(8, 16, 8, 4, 2).share(group, 4, StreamedThreads)
    arguments = [tensors[name] for name in ("w13", "w2", "ids", "weights")]
    gc.disable()
    try:
        x = tensors["x"].clone()
        out = expert_parallel(x, *arguments, transport)
        references = [weakref.ref(x), weakref.ref(out)]
        del x, out
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_the_backward_keeps_about_what_all_to_all_keeps():
    problem = Problem(4 * 64, 2048, 768, 16, 8, torch.bfloat16)

    def kept_bytes(group, kind):
        tensors, transport = problem.share(group, 64, kind)
        weights = {tensors[name].untyped_storage().data_ptr() for name in ("w13", "w2")}
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        leaves = {name: t.detach().requires_grad_(t.is_floating_point()) for name, t in tensors.items()}
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            out = expert_parallel(**problem.arguments(leaves), transport=transport, backend="torch")
        assert out.requires_grad
        return sum(size for address, size in storages.items() if address not in weights)

    for ours, theirs in simulate(lambda group: [kept_bytes(group, kind) for kind in (StreamedThreads, AllToAll)], 4):
        assert ours <= 1.01 * theirs


def test_a_first_call_in_inference_mode_leaves_buffers_that_training_can_use():
    problem = Problem(8, 16, 8, 4, 2)

    def on_rank(group):
        tensors, transport = problem.share(group, 4, StreamedThreads)
        with torch.inference_mode():
            expert_parallel(**problem.arguments(tensors), transport=transport, backend="torch")
        want = {name: whole.chunk(2)[group.rank()] for name, whole in problem.exact().items()}
        assert_close(solve(problem, group, 4, StreamedThreads), want, problem.dtype)

    simulate(on_rank, 2)


def test_ranks_that_all_fail_between_dispatch_and_combine_can_go_on():
    problem = Problem(8, 16, 8, 4, 2)
    failing = types.ModuleType("failing")
    vars(failing).update(vars(torch_ops), matmul=mock.Mock(side_effect=torch.OutOfMemoryError))

    def on_rank(group):
        tensors, transport = problem.share(group, 4, StreamedThreads)
        with pytest.raises(torch.OutOfMemoryError):
            problem.solve(expert_parallel, tensors, transport=transport, backend=failing)
        assert_nccls_bits(problem, group, 4)

    simulate(on_rank, 2)


def test_the_commands_say_what_was_chosen_and_why():
    def on_rank(group, board):
        layer = MoE(MoEConfig(16, 8, 4, 2), group, transport=over(board), device=DEVICE)
        layer(torch.randn(5, 16, device=DEVICE))
        return layers.describe_link(layer)

    sound, _ = simulate(functools.partial(on_rank, board=LinkOfThreads), 2)
    assert re.search(r"rows stream through peer memory on \d+ SMs, because the results had NCCL's bits", sound)
    assert "by the count of SMs" in sound
    refused, _ = simulate(functools.partial(on_rank, board=UnsupportedOnOne), 2)
    assert refused == "Between the ranks, rows move by all-to-alls, because this rank is set up otherwise"
