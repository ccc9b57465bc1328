"""Setting up peer memory, its buffers, and the order in which a rank writes to its peers."""

import itertools
import logging
import random
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cases import DEVICE, GPU, Problem, assert_close
from stand_ins import PeerThreadsOnTorch

from ep_moe import MoE, MoEConfig, PeerMemory, expert_parallel, simulate
from ep_moe.kernels import torch_ops
from ep_moe.kernels.types import BYTE_COUNTERS, Inbox, Listed
from ep_moe.layer.capture import without_host_sync
from ep_moe.transport import peer_access, workspace
from ep_moe.transport.peer_access import NoPeerAccess

OnTorch = PeerThreadsOnTorch.workspace_kind
on_a_cpu = pytest.mark.skipif(GPU, reason="it watches what only the host can see")


def losing(writer, reader):
    """A board that maps every peer's memory, and drops what one rank writes to one other."""

    class Lossy(OnTorch):
        def allocate(self, rows, width, dtype):
            peers = list(super().allocate(rows, width, dtype))
            if self.rank == writer:
                peers[reader] = torch.zeros_like(peers[reader])
            return tuple(peers)

    return Lossy


@pytest.mark.parametrize(("writer", "reader"), list(itertools.permutations(range(3), 2)))
def test_a_lost_write_is_named_on_every_rank_at_once(writer, reader, monkeypatch):
    monkeypatch.setattr(PeerMemory, "workspace_kind", losing(writer, reader))
    message = f"rank {writer} wrote into rank {reader}'s memory did not arrive.*NCCL_P2P_DISABLE=1.*StaticAllToAll"

    def on_rank(group):
        layer = MoE(MoEConfig(8, 8, 6, 2), group, transport=PeerMemory(6, group, 4), device=DEVICE)
        for _ in range(1 + group.rank()):  # a retry must not wait for the other ranks
            with pytest.raises(RuntimeError, match=message):
                layer(torch.randn(4, 8, device=DEVICE))
        dist.barrier(group)

    start = time.monotonic()
    simulate(on_rank, 3)
    assert time.monotonic() - start < 30


class UnsupportedOnOne(OnTorch):
    @staticmethod
    def unsupported_reason(group):
        return "this rank is set up otherwise" if group.rank() == 1 else None


@on_a_cpu
@pytest.mark.parametrize(
    ("board", "chosen", "reason"),
    [
        (OnTorch, "PeerMemory", None),
        (losing(1, 0), "StaticAllToAll", "did not arrive"),
        (UnsupportedOnOne, "StaticAllToAll", "set up otherwise"),
    ],
    ids=["sound", "lossy", "unlike ranks"],
)
def test_decoding_falls_back_on_all_ranks_and_says_why(board, chosen, reason, monkeypatch, caplog):
    monkeypatch.setattr(workspace, "Workspace", board)
    monkeypatch.setattr(PeerMemory, "workspace_kind", board)

    def on_rank(group):
        torch.manual_seed(0)
        layer = MoE(MoEConfig(8, 8, 4, 2), group)
        x = torch.randn(2, 5, 8)[group.rank()]
        want = layer(x)
        for _ in range(2):
            with without_host_sync(layer, 5, x.device, timeout=20) as name:
                torch.testing.assert_close(layer(x), want)
        return name

    with caplog.at_level(logging.WARNING, "ep_moe"):
        assert simulate(on_rank, 2) == [chosen] * 2
    assert [reason in message for message in caplog.messages] == ([True] if reason else [])


@pytest.mark.triton
@pytest.mark.parametrize(
    ("name", "value"), [("NCCL_P2P_DISABLE", "1"), ("NCCL_P2P_LEVEL", "LOC"), ("NCCL_P2P_LEVEL", "0")]
)
def test_nccls_switch_for_peer_access_is_honoured(name, value, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        monkeypatch.setenv("NCCL_P2P_DISABLE", "0")
        monkeypatch.setenv("NCCL_P2P_LEVEL", "NVL")
        PeerMemory(4, dist.group.WORLD, 8)
        monkeypatch.setenv(name, value)
        with pytest.raises(RuntimeError, match=f"{name}={value} switches off peer access"):
            PeerMemory(4, dist.group.WORLD, 8)
        assert not workspace.is_available(dist.group.WORLD, torch.device("cpu"))
        assert f"{name}={value}" in caplog.text
    finally:
        dist.destroy_process_group()


def test_calls_of_many_forms_share_few_buffers_and_stay_right(monkeypatch):
    """The smallest buffer is made tiny, so that these calls outgrow several."""
    monkeypatch.setattr(workspace, "_SMALLEST_BUFFER", 16)
    choose = random.Random(0).choice
    problems = [
        Problem(2 * tokens, choose([8, 9, 16]), 4, 4, choose([1, 2, 3]), choose([torch.float32, torch.float64]))
        for tokens in [*range(1, 25), 3, 1]
    ]
    sizes = []

    class Counting(OnTorch):
        def allocate(self, rows, width, dtype):
            if self.rank == 0:
                sizes.append(rows * width * dtype.itemsize)
            return super().allocate(rows, width, dtype)

    monkeypatch.setattr(PeerMemory, "workspace_kind", Counting)

    def on_rank(group):
        for problem in problems:
            room = len(problem["x"]) // 2
            tensors, _ = problem.share(group, room)
            transport = PeerMemory(4, group, room, waves=1 + room % 2)
            got = problem.solve(expert_parallel, tensors, transport=transport, backend="torch")
            want = {name: whole.chunk(2)[group.rank()] for name, whole in problem.exact().items()}
            assert_close(got, want, problem.dtype)

    simulate(on_rank, 2)
    # Two are the barrier's. Each of four purposes grows less than 2**8 times; a buffer for each form would make 100.
    assert len(sizes) <= 2 + 4 * 8
    largest_rows = 2 * 24 * 16 * 8
    assert sum(sizes) < 16 * largest_rows


RANKS, SHARE = 4, 12


def peers_in_order(rank, write, monkeypatch):
    """The peer of each row that `write(inbox)` stores. The interpreter runs a kernel's programs in their order."""
    from triton.runtime.interpreter import interpreter_builder

    memory = torch.zeros(RANKS, 2 * RANKS * SHARE, 4)
    addresses = torch.tensor([rows[rank * SHARE].data_ptr() for rows in memory])
    stores = []
    store = interpreter_builder.create_masked_store

    def recording(pointers, values, mask, *rest):
        offsets = pointers.data[mask.data.astype(bool)].astype("int64") - memory.data_ptr()
        stores.extend(int(offset) // memory[0].nbytes for offset in offsets if 0 <= offset < memory.nbytes)
        return store(pointers, values, mask, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(interpreter_builder, "create_masked_store", recording)
        write(Inbox(memory[rank], tuple(memory), addresses, SHARE, rank))
    return [peer for peer, _ in itertools.groupby(stores)]


@on_a_cpu
@pytest.mark.triton
@pytest.mark.parametrize("rank", range(RANKS))
def test_each_rank_starts_with_the_peer_after_itself(rank, monkeypatch):
    from ep_moe.kernels import triton_ops

    rows = torch.randn(RANKS * SHARE, 4)
    numbers = torch.arange(len(rows), dtype=torch.int32)[:, None]
    few = numbers.masked_fill(numbers % 5 > 0, -1)
    counters = torch.zeros(2 + BYTE_COUNTERS, dtype=torch.int64)
    homes = torch.tensor([[0, 1, 2, 3], [0, 0, 0, 0]], dtype=torch.int32)
    others = Listed(torch_ops.group_by_key(torch.where(numbers // SHARE == rank, -1, 0), 1), 0, 1)
    turn = [(rank + step) % RANKS for step in range(1, RANKS + 1)]

    def order(write):
        return peers_in_order(rank, write, monkeypatch)

    assert order(lambda inbox: triton_ops.sum_to_peers(rows, few, None, inbox, counters)) == turn
    assert order(lambda inbox: triton_ops.spread_to_peers(rows[:RANKS], numbers[::SHARE] + 0, inbox, counters)) == turn
    assert order(lambda inbox: triton_ops.address_to_peers(few[:2], rows[:2, :1], homes, inbox, counters)) == turn
    assert order(lambda inbox: triton_ops.send_listed(rows, others, inbox, counters, 2)) == turn[:-1]


@pytest.mark.parametrize(
    ("failure", "seen"), [(torch.OutOfMemoryError, torch.OutOfMemoryError), (RuntimeError, NoPeerAccess)]
)
def test_a_lack_of_memory_is_not_taken_for_a_lack_of_peer_access(failure, seen):
    with (
        mock.patch("torch.distributed._symmetric_memory.empty", side_effect=failure("the cause")),
        pytest.raises(seen, match="the cause"),
    ):
        peer_access.allocate(256, torch.device("cpu"))
