"""Numbering the persistent programs so that neighbours in the tile order run in the same GPC.

A GPC is a block of up to 18 SMs that reach L2 together. When they ask for the same operands, a long GEMM draws less
power, and an H100 at its power limit runs it about 6% faster. CUDA does not say which SMs share a GPC, but it keeps
each thread block cluster inside one, so a probe can find out.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ep_moe.kernels.memory import lasting_copy
from ep_moe.kernels.triton_ops import runtime

_CLUSTER = 8
_PROBES = 4096
_THREADS = 1024
_MOST_SMS = gl.constexpr(256)
_ids: dict[tuple[torch.device, int], Tensor] = {}


def preferred_ids(device: torch.device, programs: int) -> Tensor:
    """The id that each SM should take; with fewer `programs`, some neighbours share one. Probed with no host sync."""
    preferred = _ids.get((device, programs))
    if preferred is not None:
        return preferred
    sms = runtime.hardware(device).sms
    members = torch.zeros(_PROBES, _CLUSTER, dtype=torch.int64, device=device)
    runtime.launch(
        _probe, device, (_PROBES,), members, sms, _CLUSTER, _THREADS, num_ctas=_CLUSTER, num_warps=_THREADS // 32
    )
    gpc = torch.arange(sms, device=device)  # A GPC is named after its lowest SM.
    for _ in range(4):
        lowest = gpc[members].amin(1, keepdim=True).expand_as(members)
        gpc = gpc.scatter_reduce(0, members.flatten(), lowest.flatten(), "amin")
    place = gpc.argsort(stable=True).argsort()
    preferred = (place * programs // sms)[torch.arange(_MOST_SMS.value, device=device) % sms].int()
    if not (preferred.is_cuda and torch.cuda.is_current_stream_capturing()):  # A graph's memory is not ours to keep.
        _ids[device, programs] = lasting_copy(preferred, device)
    return preferred


@triton.jit
def _probe(members: tl.tensor, SMS: tl.constexpr, CLUSTER: tl.constexpr, THREADS: tl.constexpr) -> None:
    runtime.follow_previous_kernel()
    thread = tl.arange(0, CLUSTER * THREADS)
    sm = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r,r", [thread], tl.int32, False, 1)
    tl.store(members + tl.program_id(0) * CLUSTER + thread // THREADS, sm % SMS, thread % THREADS == 0)


@gluon.jit
def claim_id(preferred: gl.tensor, counters: gl.tensor) -> gl.tensor:
    """An id that no other program of this launch gets: its SM's preferred one, or else the next that is free.

    `counters` has an entry for each id, which counts the launches that have claimed it, and a last one that counts
    programs. They start at zero, and launches that share them have one grid and run one after another.
    """
    programs = gl.num_programs(0)
    sm = gl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], gl.int32, False, 1)
    # Masked into range, since another stream may still be writing the table.
    program = (gl.load(preferred + sm % _MOST_SMS) & 0xFFFF) % programs
    launches = gl.atomic_add(counters + programs, 1, sem="relaxed") // programs
    while gl.atomic_cas(counters + program, launches, launches + 1, sem="relaxed") != launches:
        # One look at all the counters, since trying them in turn would take a round trip to L2 for each.
        step = gl.arange(0, _MOST_SMS, gl.BlockedLayout([2], [32], [4], [0]))
        is_free = gl.load(counters + (program + step) % programs, volatile=True) == launches
        program = (program + gl.min(gl.where(is_free, step, _MOST_SMS), 0)) % programs
    return program
