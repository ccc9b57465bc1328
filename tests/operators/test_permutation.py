import random

import pytest
import torch
from cases import DEVICE

from ep_moe import TokenReorderer, generate_permute_indices, indices_padding_wrapper, kernels


def by_hand(counts, experts, max_len, alignment):
    groups, row = [[] for _ in range(experts)], 0
    for run, count in enumerate(counts):
        groups[run % experts] += range(row, row + count)
        row += count
    for group in groups:
        while not group or len(group) % alignment:
            group.append(-1)
    flat, sizes = [row for group in groups for row in group], [len(group) for group in groups]
    return [flat + [-1] * (max_len - len(flat)), sizes, [sum(sizes[: e + 1]) for e in range(experts)]]


@pytest.mark.parametrize("use_cpu", [False, True])
def test_example(backend, use_cpu):
    got = generate_permute_indices(torch.tensor([2, 0, 1, 3], device=DEVICE), 2, 2, 10, 4, use_cpu, backend=backend)
    assert [t.tolist() for t in got] == [[0, 1, 2, -1, 3, 4, 5, -1, -1, -1], [4, 4], [4, 8]]
    assert {(t.dtype, t.device.type) for t in got} == {(torch.int32, DEVICE)}


@pytest.mark.parametrize("seed", range(6))
def test_random_strided_counts(backend, seed):
    draw = random.Random(seed)
    experts, ranks, alignment = draw.randint(1, 7), draw.randint(1, 5), draw.choice([1, 8, 16, 32])
    counts = [draw.choice([0, 0, 1, 8, 33, 700]) for _ in range(experts * ranks)]
    max_len = sum(counts) + experts * alignment
    strided = torch.tensor(counts, device=DEVICE).repeat_interleave(2)[::2]
    got = generate_permute_indices(strided, experts, ranks, max_len, alignment, backend=backend)
    assert [t.tolist() for t in got] == by_hand(counts, experts, max_len, alignment)


@pytest.mark.parametrize(
    ("counts", "max_len", "message"),
    [([2, 0, 1, 3], 7, "max_len"), ([2, -1, 1, 3], 10, "negative"), ([1, 2, 3], 10, "counts")],
)
def test_bad_counts_are_named(counts, max_len, message):
    with pytest.raises(ValueError, match=message):
        generate_permute_indices(torch.tensor(counts), 2, 2, max_len, 4)


@pytest.mark.triton
@pytest.mark.parametrize(("tokens", "top_k", "groups"), [(0, 2, 3), (1, 1, 1), (333, 3, 32), (4200, 8, 257)])
def test_the_sort_kernel_equals_its_twin(tokens, top_k, groups):
    keys = torch.randint(-1, groups, (tokens, top_k), device=DEVICE)
    got, want = (
        kernels.select(name, keys.device, keys.dtype).group_by_key(keys, groups) for name in ("triton", "torch")
    )
    assert torch.equal(got.offsets, want.offsets)
    assert torch.equal(got.positions, want.positions)
    assert torch.equal(got.assignments[: want.offsets[-1]], want.assignments[: want.offsets[-1]])


def test_token_reorderer():
    scores = torch.tensor([[0.1, 0.2], [0.3, 0.4], [0.5, 0.6]], device=DEVICE, requires_grad=True)
    ordered, slots, counts = TokenReorderer(4, 2)(scores, torch.tensor([[3, 0], [0, 1], [3, 0]], device=DEVICE))
    assert (slots.tolist(), slots.dtype, counts.tolist()) == ([1, 2, 5, 3, 0, 4], torch.int64, [3, 1, 0, 2])
    assert ordered.tolist() == pytest.approx([0.2, 0.3, 0.6, 0.4, 0.1, 0.5])
    ordered.backward(torch.arange(6.0, device=DEVICE))
    assert scores.grad.tolist() == [[4, 0], [1, 3], [5, 2]]


def test_token_reorderer_refuses_a_wrong_expert():
    with pytest.raises(ValueError, match=r"outside \[0, 4\)"):
        TokenReorderer(4, 1)(torch.ones(1, 1), torch.tensor([[4]]))


@indices_padding_wrapper
def project(w1, w2, w3, x, sizes):
    assert not (sizes % 8).any()
    groups = x[: sizes.sum()].split(sizes.tolist())
    assert all(not group[-1].any() for group in groups)  # every group in the test ends in padding
    return torch.cat([group @ w + 1 for group, w in zip(groups, w1, strict=True)])


@pytest.mark.usefixtures("poisoned_memory")
def test_padding_wrapper_with_a_new_width_and_uncovered_rows():
    counts = torch.tensor([2, 0, 9, 3, 0, 1], device=DEVICE)
    x, w = (
        torch.randn(17, 4, device=DEVICE, requires_grad=True),
        torch.randn(3, 4, 6, device=DEVICE, requires_grad=True),
    )
    experts = torch.arange(6, device=DEVICE).repeat_interleave(counts) % 3
    want = torch.cat([torch.einsum("ri,rio->ro", x[:15], w[experts]) + 1, x.new_zeros(2, 6)])
    got, grad = project(w, None, None, x, counts), torch.randn_like(want)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(torch.autograd.grad(got, (x, w), grad), torch.autograd.grad(want, (x, w), grad))


def test_padding_wrapper_refuses_counts_beyond_the_rows():
    with pytest.raises(ValueError, match="more rows than x has"):
        project(torch.ones(2, 4, 4), None, None, torch.ones(3, 4), torch.tensor([2, 2]))
