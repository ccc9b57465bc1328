"""The streaming kernels, for one rank whose peers mirror it, and the GEMMs' waits and counts."""

import pytest
import torch
from cases import DEVICE, GPU, HALF

from ep_moe import SwiGLU, kernels
from ep_moe.kernels import torch_ops
from ep_moe.kernels.types import Copies, Copy, Departures, Peers, Signals, Target, Transfer, UnreducedRows
from ep_moe.kernels.types.streams import (
    ARRIVED,
    COPIED,
    FLAGS,
    NO_OFFER,
    PROGRESS,
    READY,
    RETURNED,
    SECTIONS,
    TAIL_WORDS,
)
from ep_moe.transport.header import FIXED_WORDS, WORDS
from ep_moe.transport.streaming.memory import Memory, Room, address_table


def mirrored(ranks, room):
    """What this rank writes to a peer arrives here as that peer's."""
    memory = Memory.divide(torch.zeros(room.total_bytes(ranks), dtype=torch.uint8, device=DEVICE), room, ranks)
    memory.fill_absent_flags()
    targets = tuple(map(memory.written_by, range(ranks)))
    return memory, Peers(memory.signals, memory.messages, targets, address_table(targets).to(DEVICE))


@pytest.mark.parametrize(
    ("ranks", "experts", "tokens", "top_k", "width", "dtype"),
    [(1, 1, 3, 1, 4, torch.float32), (3, 35, 6, 5, 8, HALF), (2, 3, 2, 7, 264, HALF), (4, 2, 0, 2, 8, HALF)]
    + [(8, 16, 3000, 8, 2880, HALF), (32, 40, 500, 32, 1032, torch.float32), (2, 64, 9000, 6, 72, torch.half)] * GPU,
)
def test_a_round_trip_has_the_bits_of_plain_copies_and_sums(ranks, experts, tokens, top_k, width, dtype, backend):
    ops = kernels.select(backend, torch.device(DEVICE), dtype)
    x = torch.randn(tokens, width, device=DEVICE).to(dtype)
    ids = torch.randint(-1, ranks * experts, (tokens, top_k), device=DEVICE)
    weights = torch.randn(tokens, top_k, device=DEVICE)
    homes = torch.cartesian_prod(torch.arange(ranks), torch.arange(experts)).T.contiguous().int().to(DEVICE)
    row_bytes = 256 * (ids.numel() * width * dtype.itemsize // 256 + 1)
    memory, peers = mirrored(ranks, Room(ids.numel() + 1, row_bytes, row_bytes, 256 * (ids.numel() + 1)))
    transfer = Transfer(number=5, section_size=-(-experts // SECTIONS), sms=2, timeout=5)

    sent = torch.zeros(ranks, WORDS, dtype=torch.int32, device=DEVICE)
    on_host = torch.empty(ranks, WORDS, dtype=torch.int32, pin_memory=GPU)
    positions, records = ops.write_records(ids, weights, homes, sent[0, :FIXED_WORDS].clone(), sent, True)
    starts = ops.swap_messages(sent, records, FIXED_WORDS, experts, transfer.section_size, 2**30, peers, 3, 5, on_host)
    rows, assignments = sent[:, FIXED_WORDS : FIXED_WORDS + 2].sum(0).tolist()
    assert on_host[:, FIXED_WORDS].sum() == rows
    places = ids.new_empty(assignments)
    grouping, arrived_weights = ops.read_records(
        memory.records[:, 1], memory.messages[:, 1], FIXED_WORDS, experts, rows, top_k, places
    )

    def as_rows(buffer, like):
        return buffer.view(like.dtype)[: rows * like.shape[1]].view(rows, like.shape[1])

    ops.send_rows(x, Departures(records[:assignments], starts, top_k, is_tentative=True), peers, transfer)
    ops.await_peers(peers, transfer, ARRIVED, SECTIONS)
    assert torch.equal(as_rows(memory.rows, x), torch_ops.spread_rows(x, positions, rows))

    results = torch.randn(assignments, width, device=DEVICE).to(dtype)
    grad_weights = torch.randn(rows, top_k, device=DEVICE)
    for number, (its_weights, riding) in enumerate([(arrived_weights, None), (None, grad_weights)], 5):
        outputs = UnreducedRows(results, grouping.positions, its_weights)
        ops.return_rows(outputs, riding, grouping, places, peers, transfer._replace(number=number), False)
        ops.await_peers(peers, transfer._replace(number=number), RETURNED, 0)
        assert torch.equal(as_rows(memory.returned, x), ops.sum_rows(*outputs))
    assert torch.equal(as_rows(memory.returned_weights, grad_weights), grad_weights)


@pytest.mark.parametrize(("offer", "is_cleared"), [(NO_OFFER, False), (8, False), (9, True)])
def test_a_tentative_dispatch_does_nothing_unless_the_offers_hold_its_rows(offer, is_cleared, backend):
    """Each of three ranks sends three rows to the first."""
    ops = kernels.select(backend, torch.device(DEVICE), HALF)
    x = torch.ones(3, 8, device=DEVICE).to(HALF)
    ids = torch.zeros(3, 1, dtype=torch.int64, device=DEVICE)
    homes = torch.tensor([[0, 1, 2], [0, 0, 0]], dtype=torch.int32, device=DEVICE)
    memory, peers = mirrored(3, Room(256, 256, 256, 256))
    sent = torch.zeros(3, WORDS, dtype=torch.int32, device=DEVICE)
    on_host = torch.empty(3, WORDS, dtype=torch.int32, pin_memory=GPU)
    _, records = ops.write_records(ids, ids.float(), homes, sent[0, :FIXED_WORDS].clone(), sent, True)
    starts = ops.swap_messages(sent, records, FIXED_WORDS, 1, 1, offer, peers, 1, 5, on_host)
    ops.send_rows(x, Departures(records, starts, 1, is_tentative=True), peers, Transfer(1, 1, 2, 5))
    assert memory.rows.view(HALF).sum() == (x.numel() if is_cleared else 0)
    assert bool(peers.signals[READY]) == is_cleared
    assert on_host[:, -TAIL_WORDS].tolist() == [is_cleared] * 3


@pytest.mark.parametrize("count", [1, 131, WORDS])
def test_every_rank_gets_the_gathered_words(count, backend):
    ops = kernels.select(backend, torch.device(DEVICE), torch.int32)
    _, peers = mirrored(3, Room(1, 256, 256, 256))
    for number in (1, 2, 3):
        words = torch.randint(1000, (count,), dtype=torch.int32, device=DEVICE)
        assert torch.equal(ops.gather_words(words, peers, number, 5), words.expand(3, -1))


@pytest.mark.parametrize("width", [0, 1, 7, 8, 600] + [2**20 + 8, 2**16 + 1] * GPU)
def test_a_copy_of_any_size_writes_its_own_bytes_and_no_others(width, backend):
    ops = kernels.select(backend, torch.device(DEVICE), HALF)
    source = torch.randn(5, width, device=DEVICE).to(HALF)
    size = width * source.itemsize
    memory, peers = mirrored(3, Room(1, 256, 256, 256, 256 * (6 * size // 256 + 1)))
    transfer = Transfer(number=5, section_size=1, sms=2, timeout=5)
    copies = Copies.of([Copy(source, (4, 1), 0, size)], [Target(1, 0), Target(2, 2, length=3)], peers)
    ops.send_copies(copies, peers, transfer, 1)
    ops.await_peers(peers, transfer, COPIED, 1, among=0b110)
    want = torch.zeros_like(memory.loans).view(HALF)
    want[:width] = source[4]
    want[2 * width : 5 * width] = source[1:4].flatten()
    assert torch.equal(memory.loans.view(HALF), want)


def signalled_plan(ops, ids, experts, section_size):
    """A plan whose rows are still arriving from two peers, and a function that raises the second one's flag."""
    _, peers = mirrored(2, Room(1, 256, 256, 256))
    transfer = Transfer(7, section_size, 1, 20)
    peers.signals[ARRIVED] = (7 << 32) + SECTIONS

    def deliver(sections):
        peers.signals[FLAGS + ARRIVED] = (7 << 32) + sections

    deliver(0)
    ops.await_peers(peers, transfer, ARRIVED, 0)
    signals = Signals(peers.signals, lambda: ops.await_peers(peers, transfer, ARRIVED, SECTIONS))
    signals.rows_are_arriving = True
    signals.wants_progress = True
    return ops.plan_tiles(ops.group_by_key(ids, experts), HALF)._replace(signals=signals), deliver


@pytest.mark.skipif(GPU, reason="the eight concurrent ranks test that on a GPU")
@pytest.mark.triton
@pytest.mark.parametrize("is_backward", [False, True])
def test_no_tile_reads_a_row_before_its_section_has_arrived(is_backward, monkeypatch):
    from ep_moe.kernels import triton_ops as ops
    from ep_moe.kernels.triton_ops.communication import lanes

    ids = torch.arange(12)[:, None] % 6
    x = torch.randn(12, 16).to(HALF)
    w13 = torch.randn(6, 32, 16).to(HALF)
    pre = torch.randn(12, 32).to(HALF)
    plan, deliver = signalled_plan(ops, ids, 6, section_size=2)

    def multiply(plan, rows):
        if is_backward:
            return ops.swiglu_backward_matmul(plan, rows, w13[:, :16], pre, torch.ones(12, 1), SwiGLU(), False)[0]
        return ops.swiglu_matmul(plan, rows, (w13,), None, SwiGLU(), False, False)[0]

    want = multiply(plan._replace(signals=None), x)
    arriving = torch.full_like(x, torch.nan)

    load_acquire = lanes.load_acquire
    polls = []

    def deliver_after_three_polls(*args):
        polls.append(None)
        sections = len(polls) // 3
        is_due = ids[:, 0] // 2 < sections
        arriving[is_due] = x[is_due]
        deliver(sections)
        return load_acquire(*args)

    monkeypatch.setattr(lanes, "load_acquire", deliver_after_three_polls)
    assert torch.equal(multiply(plan, arriving), want)
    assert len(polls) >= 9


@pytest.mark.triton
@pytest.mark.parametrize(("tokens", "width", "depth"), [(45, 40, 16)] + [(5000, 712, 512), (5000, 712, 64)] * GPU)
def test_a_gemm_counts_every_value_of_each_section(tokens, width, depth):
    ops = kernels.select("triton", torch.device(DEVICE), HALF)
    ids = torch.randint(-1, 7, (tokens, 1), device=DEVICE)
    ids[(ids == 2) | (ids == 3)] = 0  # The second section has no rows.
    plan, _ = signalled_plan(ops, ids, 7, section_size=2)
    rows = torch.randn(tokens, depth, device=DEVICE).to(HALF)
    w = torch.randn(7, width, depth, device=DEVICE).to(HALF)
    used = int((ids >= 0).sum())
    assert torch.equal(ops.matmul(plan, rows, (w,))[:used], ops.matmul(plan._replace(signals=None), rows, (w,))[:used])
    assert plan.signals.has_progress
    counts = plan.signals.words[PROGRESS : PROGRESS + SECTIONS]
    assert torch.equal(counts, width * (ids[ids >= 0] // 2).bincount(minlength=SECTIONS))
