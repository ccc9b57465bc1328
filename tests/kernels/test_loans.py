"""The plan of a call's loans: what it promises, and that every backend finds the same one."""

import random

import pytest
import torch
from cases import DEVICE

from ep_moe import Placement, kernels
from ep_moe.kernels.types import LoanLimits
from ep_moe.kernels.types.routing import EVEN
from ep_moe.layout.slots import Slots
from ep_moe.transport.borrowing.borrower import Borrower
from ep_moe.transport.borrowing.rule import Terms


def plan(backend, batches, experts, ranks_per_node, limits=LoanLimits(), digests=None):
    """Each rank's slots for its batch, the table of loans, and the numbering that has the scratch slots."""
    ops = kernels.select(backend, torch.device(DEVICE), torch.float32)
    ranks = len(batches)
    groupings = [ops.group_by_key(ids, experts, strict=False) for ids in batches]
    wishes = torch.tensor([[1, digest] for digest in digests or [7] * ranks], dtype=torch.int32, device=DEVICE)
    counts = torch.cat([torch.stack([grouping.offsets for grouping in groupings]), wishes], dim=1)
    terms = Terms(0, limits, 7, weight_bytes=(), gradient_bytes=())
    chosen = []
    tables = []
    for rank, (ids, grouping) in enumerate(zip(batches, groupings, strict=True)):
        borrower = Borrower(True, Slots(Placement.contiguous(experts, ranks), rank), ranks_per_node)
        slots, loans = borrower.choose(ops, ids, grouping.positions, counts, terms)
        chosen.append(slots)
        tables.append(loans.tolist())
    assert tables == [tables[0]] * ranks
    return chosen, tables[0], borrower.slots_with_scratch


def loads_of(chosen, slots):
    taken = torch.cat(chosen).flatten().cpu()
    taken = taken[(taken >= 0) & (taken < slots.count)]
    return slots.homes[torch.device("cpu")][0][taken].bincount(minlength=slots.world_size)


def random_case(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    ranks, ranks_per_node = choose([(2, 2), (3, 3), (4, 2), (6, 3), (5, 5)])
    experts = choose([3, 8, 19, 40])
    skew = choose([1, 2, 6])
    order = torch.tensor([-1, *torch.randperm(experts), experts], device=DEVICE)
    shares = [torch.rand(choose([0, 1, 40, 90]), 3, device=DEVICE) ** skew for _ in range(ranks)]
    batches = [order[((share * len(order)).long() + 1) % len(order)] for share in shares]
    return batches, experts, ranks_per_node, LoanLimits(choose([0, 0, 25]), choose([1, 1, 9]), choose([0, 0, 3]))


@pytest.mark.parametrize("seed", range(40))
def test_every_assignment_reaches_a_copy_of_its_expert_within_the_node(seed):
    batches, experts, ranks_per_node, limits = random_case(seed)
    chosen, loans, slots = plan("torch", batches, experts, ranks_per_node, limits)
    owned = Placement.contiguous(experts, len(batches)).experts
    expert_of = torch.tensor([e for own, lent in zip(owned, loans, strict=True) for e in (*own, *lent)], device=DEVICE)
    for ids, taken in zip(batches, chosen, strict=True):
        is_real = (ids >= 0) & (ids < experts)
        assert torch.equal(expert_of[taken[is_real]], ids[is_real])
        assert ((taken < 0) == (ids < 0)).all()
        assert ((taken >= slots.count) == (ids >= experts)).all()

    before = loads_of(batches, Slots(Placement(owned), 0)).view(-1, ranks_per_node)
    after = loads_of(chosen, slots).view(-1, ranks_per_node)
    assert torch.equal(after.sum(1), before.sum(1))
    assert (after.amax(1) <= before.amax(1)).all()
    everything = torch.cat(chosen)
    for rank, lent in enumerate(loans):
        for slot, expert in zip(slots.on(rank)[len(owned[rank]) :], lent, strict=True):
            rows = int((everything == slot).sum())
            assert rows >= limits.least_rows if expert >= 0 else rows == 0


@pytest.mark.triton
@pytest.mark.parametrize("seed", range(12))
def test_the_kernel_finds_the_same_plan(seed):
    want_slots, want_loans, _ = plan("torch", *random_case(seed))
    slots, loans, _ = plan("triton", *random_case(seed))
    assert loans == want_loans
    assert all(map(torch.equal, slots, want_slots))


@pytest.mark.parametrize(("experts", "ranks"), [(8, 4), (32, 8), (64, 2), (128, 8)])
def test_the_scratch_slots_suffice_if_all_tokens_take_one_ranks_experts(experts, ranks):
    batches = [torch.randint(experts // ranks, (512, 2), device=DEVICE) for _ in range(ranks)]
    chosen, _, slots = plan("torch", batches, experts, ranks)
    assert loads_of(chosen, slots).max() <= 1.2 * 1024


@pytest.mark.parametrize("ranks", [8, 16])
def test_a_load_as_uneven_as_a_real_models_ends_within_three_percent(ranks):
    imbalances = []
    for _ in range(8):
        popularity = torch.randn(32, device=DEVICE).mul(0.8).exp()
        batches = torch.multinomial(popularity.expand(2048, -1), 8).chunk(ranks)
        chosen, _, slots = plan("torch", batches, 32, ranks)
        imbalances.append(loads_of(chosen, slots).max() * ranks / (2048 * 8))
    assert sum(imbalances) / len(imbalances) <= 1.03


def test_ranks_whose_terms_differ_lend_nothing(backend):
    batches = [torch.zeros(20, 1, dtype=torch.int64, device=DEVICE)] * 2
    assert plan(backend, batches, 4, 2)[1] == [[-1, -1], [0, -1]]
    assert plan(backend, batches, 4, 2, digests=[7, 8])[1] == [[EVEN, EVEN], [EVEN, EVEN]]
