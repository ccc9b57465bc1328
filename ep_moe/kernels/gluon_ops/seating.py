"""Numbering the programs so that neighbours in the tile order run in the same GPC.

A GPC is a block of up to 18 multiprocessors that reach L2 together. When they ask for the same operands, a long
product draws less power, and an H100 at its power limit runs it about 6% faster. CUDA does not say which
multiprocessors share a GPC, but it keeps each thread block cluster inside one, so a probe can find out.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ep_moe.kernels.memory import lasting_copy
from ep_moe.kernels.triton_ops import runtime

_CLUSTER, _PROBES, _THREADS = 8, 4096, 1024
_seats: dict[torch.device, Tensor] = {}


def preferred_seats(device: torch.device) -> Tensor:
    """The program number that suits each multiprocessor. Probed once, with no host sync."""
    if (seats := _seats.get(device)) is not None:
        return seats
    processors = runtime.hardware(device).processors
    members = torch.zeros(_PROBES, _CLUSTER, dtype=torch.int64, device=device)
    options = dict(num_ctas=_CLUSTER, num_warps=_THREADS // 32)
    runtime.launch(_probe, device, (_PROBES,), members, processors, _CLUSTER, _THREADS, **options)
    gpc = torch.arange(processors, device=device)  # named after its lowest multiprocessor
    for _ in range(4):
        lowest = gpc[members].amin(1, keepdim=True).expand_as(members)
        gpc = gpc.scatter_reduce(0, members.flatten(), lowest.flatten(), "amin")
    seats = gpc.argsort(stable=True).argsort().int()
    if not (seats.is_cuda and torch.cuda.is_current_stream_capturing()):  # a graph's memory is not ours to keep
        _seats[device] = lasting_copy(seats, device)
    return seats


@triton.jit
def _probe(members: tl.tensor, PROCESSORS: tl.constexpr, CLUSTER: tl.constexpr, THREADS: tl.constexpr) -> None:
    runtime.follow_previous_kernel()
    thread = tl.arange(0, CLUSTER * THREADS)
    processor = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r,r", [thread], tl.int32, False, 1)
    tl.store(members + tl.program_id(0) * CLUSTER + thread // THREADS, processor % PROCESSORS, thread % THREADS == 0)


@gluon.jit
def take_seat(seats: gl.tensor, counters: gl.tensor) -> gl.tensor:
    """A number that no other program of this launch gets: the preferred one, unless it is taken.

    `counters` are one more than the programs, and start at zero. Launches that share them run one after another.
    """
    programs = gl.num_programs(0)
    processor = gl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], gl.int32, False, 1)
    # Any value will do, should another stream still be probing.
    seat = (gl.load(seats + processor % programs) & 0xFFFF) % programs
    launches = gl.atomic_add(counters + programs, 1, sem="relaxed") // programs
    while gl.atomic_cas(counters + seat, launches, launches + 1, sem="relaxed") != launches:
        seat = (seat + 1) % programs
    return seat
