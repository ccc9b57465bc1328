"""Every kernel on ragged, empty and odd shapes, for compute-sanitizer to watch. usage: ragged_kernels.py PART"""

import functools
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))
from cases import DEVICE, FORMS, HALF, Problem
from transports import KINDS, with_room

import ep_moe
from ep_moe.kernels import triton_ops
from ep_moe.kernels.types import Inbox
from ep_moe.transport.header import COMPLAINTS, refusal


def both_passes(problem, **arguments):
    problem["ids"][::5] = -1
    problem["ids"][problem["ids"] == 1] = 0
    frozen = ("w13", "w2") if arguments else ()
    results = problem.solve(lambda **rest: ep_moe.fused_experts(**rest | arguments, backend="triton"), frozen=frozen)
    with torch.no_grad():
        out = ep_moe.fused_experts(**problem.arguments(problem.tensors) | arguments, backend="triton")
    assert all(tensor.isfinite().all() for tensor in (out, *results.values()))


def short_groups():
    for tokens in (0, 1, 7):
        both_passes(Problem(tokens, 65, 33, 3, 2, HALF, **FORMS["gpt-oss"]))
    both_passes(Problem(37, 72, 24, 3, 2, HALF, paired=True))


def long_groups():
    both_passes(Problem(331, 328, 264, 3, 2, HALF, biased=True))
    both_passes(Problem(131, 65, 33, 3, 2, HALF))


def packed(kind, sizes):
    for tokens in (5, 331):
        problem = Problem(tokens, *sizes, 3, 2, HALF, biased=True)
        both_passes(problem, w13=kind.quantize(problem["w13"]), w2=kind.quantize(problem["w2"]))


def fp8():
    packed(ep_moe.Fp8Weight, (304, 384))


def mxfp4():
    packed(ep_moe.Mxfp4Weight, (160, 96))


def transports():
    problem, placement = Problem(8, 137, 9, 5, 3, HALF), ep_moe.Placement.contiguous(5, 3, spare_slots=2)
    for kind in KINDS.values():
        results = problem.solve_on_ranks([7, 0, 1], "triton", with_room(kind, 7, placement=placement, fp8=True))
        assert all(tensor.isfinite().all() for tensor in results.values())
    barriers()


def barriers():
    """Simulated ranks use torch's barrier, so here one rank of three finds that the others have arrived."""

    def inbox(rows):
        return Inbox(rows, tuple(rows), torch.tensor([row.data_ptr() for row in rows], device=DEVICE), 1, 0)

    integers = functools.partial(torch.zeros, device=DEVICE, dtype=torch.int64)
    header = refusal(None, torch.device(DEVICE))
    flags, headers, arrivals = integers(3, 1) + 1, header.repeat(3, 1), integers(1)
    triton_ops.barrier(arrivals, inbox(flags), inbox(headers), header, COMPLAINTS, 5, 1)
    triton_ops.assert_agreement(header, headers, COMPLAINTS)
    assert arrivals == 1


def operators():
    router = ep_moe.RouterConfig("sigmoid", num_groups=3, top_groups=2, selection_bias=True, capacity_factor=1.0)
    layer = ep_moe.MoE(ep_moe.MoEConfig(9, 5, 75, 7, router), backend="triton", device=DEVICE)
    for tokens in (0, 613):
        layer(torch.randn(tokens, 9, device=DEVICE)).sum().backward()
        a = torch.randn(tokens, 74, device=DEVICE, requires_grad=True)
        ep_moe.swiglu(a, 1.7, 7.0, row_count=torch.tensor([999], device=DEVICE), backend="triton").sum().backward()
        ep_moe.swiglu(a.detach(), 1.7, checksum=torch.zeros(1, dtype=torch.int32, device=DEVICE), backend="triton")
    counts = torch.tensor([2, 0, 1, 3, 0, 0], device=DEVICE)
    ep_moe.generate_permute_indices(counts, 3, 2, 25, 8, backend="triton")
    offsets, x = torch.arange(76, device=DEVICE) // 15, torch.randn(4, 9, device=DEVICE)
    ep_moe.moe_experts_forward(x, layer.experts.w13, layer.experts.w2, counts, x[0, :6], offsets, 3, backend="triton")


globals()[sys.argv[1]]()
if DEVICE == "cuda":
    torch.cuda.synchronize()
print("finished")
