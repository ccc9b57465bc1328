"""`AllToAll`'s planning kernels, against plain Python."""

import random

import pytest
import torch
from cases import DEVICE

from ep_moe import kernels

HEADER = [0, 11, 12]


def on_device(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def write(ops, ids, weights, sizes):
    homes = on_device([(rank, index) for rank, size in enumerate(sizes) for index in range(size)]).T.contiguous()
    messages = torch.zeros(len(sizes), len(HEADER) + 2 + max(sizes), dtype=torch.int32, device=DEVICE)
    return *ops.write_records(ids, weights, homes, on_device(HEADER), messages), messages


@pytest.mark.parametrize("seed", range(8))
def test_writing_records(seed, backend):
    draw, ops = random.Random(seed), kernels.select(backend, torch.device(DEVICE), torch.float32)
    tokens, top_k = [(0, 2), (1, 8), (37, 3), (90, 1), (280, 8), (70, 20), (3, 130), (50, 6)][seed]
    sizes = [draw.randint(rank == 0, 5) for rank in range(draw.choice([1, 3, 16, 64]))]
    home = [rank for rank, size in enumerate(sizes) for _ in range(size)]
    ids = torch.randint(-1, len(home), (tokens, top_k), device=DEVICE)
    weights = torch.randn(ids.shape, device=DEVICE)
    positions, records, messages = write(ops, ids, weights, sizes)

    assignments = sorted((e, t, k) for t, row in enumerate(ids.tolist()) for k, e in enumerate(row) if e >= 0)
    rows = sorted({(home[e], t) for e, t, _ in assignments})
    tokens_of = [[t for r, t in rows if r == rank] for rank in range(len(sizes))]
    bits, want = weights.view(torch.int32).tolist(), [[-1] * top_k for _ in range(tokens)]
    for position, (rank, t) in enumerate(rows):
        want[t][next(k for k, e in enumerate(ids[t].tolist()) if e >= 0 and home[e] == rank)] = position
    assert positions.tolist() == want
    assert records[: len(assignments)].tolist() == [
        [bits[t][k], tokens_of[home[e]].index(t) * top_k + k] for e, t, k in assignments
    ]
    for rank, message in enumerate(messages.tolist()):
        counts = [int((ids == e).sum()) for e, its_rank in enumerate(home) if its_rank == rank]
        assert message[: 5 + sizes[rank]] == [*HEADER, len(tokens_of[rank]), sum(counts), *counts]


@pytest.mark.triton
@pytest.mark.parametrize(("tokens", "experts"), [(600, 40), (280, 1100)], ids=["in each program", "in a launch"])
def test_both_ways_to_add_up_the_spans_give_the_same_records(tokens, experts):
    ids = torch.randint(2 * experts, (tokens, 8), device=DEVICE)
    weights = torch.randn(ids.shape, device=DEVICE)
    backends = (kernels.select(name, torch.device(DEVICE), torch.float32) for name in ("triton", "torch"))
    got, want = (write(ops, ids, weights, [experts] * 2) for ops in backends)
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize(("ranks", "experts", "tokens"), [(1, 1, 700), (3, 5, 20), (9, 2, 6), (2, 0, 4)])
def test_reading_records(ranks, experts, tokens, backend):
    """Every rank routes among rank 1's experts and two of rank 0's."""
    device = torch.device(DEVICE)
    ids = torch.randint(-1, 2 + experts, (ranks, tokens, 8), device=device)
    weights, records, messages = torch.randn(ids.shape, device=device), [], []
    for its_ids, its_weights in zip(ids, weights, strict=True):
        _, written, sent = write(kernels.torch_ops, its_ids, its_weights, [2, experts])
        records.append(written[sent[0, 4] :][: sent[1, 4]])
        messages.append(sent[1])
    arriving = (ids >= 2).any(2)
    local, weights = (ids[arriving] - 2).clamp(min=-1), weights[arriving]

    ops = kernels.select(backend, device, torch.float32)
    grouping, got = ops.read_records(torch.cat(records), torch.stack(messages), 3, experts, len(local), 8)
    want = [slot for e in range(experts) for slot, its in enumerate(local.flatten().tolist()) if its == e]
    assert grouping.assignments.tolist() == want
    assert grouping.offsets.tolist() == [int(((local >= 0) & (local < e)).sum()) for e in range(experts + 1)]
    assert grouping.positions.flatten()[want].tolist() == list(range(len(want)))
    assert torch.equal(grouping.positions < 0, local < 0)
    assert torch.equal(got[local >= 0], weights[local >= 0])


@pytest.mark.parametrize("bad", [-2, 6, 2**32])
@pytest.mark.parametrize("tokens", [5, 300])
def test_an_invalid_id_is_flagged_to_every_rank(bad, tokens, backend):
    ids = torch.zeros(tokens, 8, dtype=torch.int64, device=DEVICE)
    ids[-1, -1] = bad
    *_, messages = write(kernels.select(backend, ids.device, torch.float32), ids, ids.float(), [2, 2, 2])
    assert messages[:, 0].tolist() == [1, 1, 1]
