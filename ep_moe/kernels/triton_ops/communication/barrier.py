"""A barrier through peer memory, and a check that the ranks' headers agree. Both fail by a device-side assert."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from ep_moe.kernels.integers import power_of_two
from ep_moe.kernels.triton_ops.communication.lanes import load_acquire, nanoseconds, store_release
from ep_moe.kernels.triton_ops.runtime import COMPILED, WITH_ASSERTS, follow_previous_kernel, launch, prefetch
from ep_moe.kernels.types import Inbox

_THREADS = tl.constexpr(32 if COMPILED else 1)


def barrier(
    arrivals: Tensor,
    flags: Inbox,
    headers: Inbox,
    header: Tensor | None,
    complaints: tuple[str, ...] | None,
    timeout: float,
    steps: int,
) -> None:
    ranks = len(flags.peers)
    words = 0 if header is None else header.shape[0]
    launch(
        _barrier,
        arrivals.device,
        (1,),
        arrivals,
        steps,
        flags.rows,
        flags.addresses,
        headers.rows,
        headers.addresses,
        header,
        complaints,
        words,
        power_of_two(words),
        headers.rows.stride(0),
        ranks,
        power_of_two(ranks),
        int(timeout * 1e9),
        num_warps=1,
        **WITH_ASSERTS,
    )


def assert_agreement(mine: Tensor, theirs: Tensor, complaints: tuple[str, ...]) -> None:
    ranks = theirs.shape[0]
    sizes = power_of_two(len(complaints)), theirs.stride(0), ranks, power_of_two(ranks)
    launch(_assert_agreement, mine.device, (1,), mine, theirs, complaints, *sizes, num_warps=1, **WITH_ASSERTS)


@triton.jit(do_not_specialize=["steps"])
def _barrier(
    arrivals: tl.tensor,
    steps: tl.tensor,
    flags: tl.tensor,
    their_flags: tl.tensor,
    headers: tl.tensor,
    their_headers: tl.tensor,
    header: tl.tensor,
    COMPLAINTS: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    STRIDE: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK_RANKS: tl.constexpr,
    TIMEOUT: tl.constexpr,
) -> None:
    OVERLAPS: tl.constexpr = COMPILED and cuda_capability_geq(9)
    peer, word = tl.arange(0, BLOCK_RANKS), tl.arange(0, BLOCK_WORDS)[None, :]
    mine_there = tl.load(their_flags + peer, peer < RANKS, 0).to(tl.pointer_type(tl.int64))
    mailbox = tl.load(their_headers + peer, peer < RANKS, 0).to(tl.pointer_type(tl.int32))[:, None]
    prefetch(arrivals)
    prefetch(flags)
    if header is not None:
        prefetch(header)
    if OVERLAPS:
        gdc_wait()
    arrival = tl.load(arrivals) + steps  # counted on the device, so that a CUDA graph advances it
    if header is not None:
        tl.store(mailbox + word, tl.load(header + word, word < WORDS), (peer < RANKS)[:, None] & (word < WORDS))
    if OVERLAPS:
        # Only the last rank to arrive launches the next kernel early. On a rank that must wait, that kernel would hold
        # the SMs meanwhile, and could keep out a collective that the last rank needs before it can arrive.
        late = tl.load(flags + peer, peer < RANKS, 2**62, volatile=True) < arrival
        if tl.sum(late.to(tl.int32)) <= 1:
            gdc_launch_dependents()
    tl.debug_barrier()
    tl.store(arrivals, arrival)
    store_release(mine_there, arrival, peer < RANKS)

    polls, absent = tl.zeros((), tl.int64), 0
    start = nanoseconds(polls)
    while (absent < RANKS) & ((polls == 0) | (nanoseconds(polls) - start <= TIMEOUT)):
        seen = load_acquire(flags + tl.minimum(peer, RANKS - 1))
        absent = tl.min(tl.where((peer < RANKS) & (seen < arrival), peer, RANKS))
        polls += 1
    if absent < RANKS:
        for rank in tl.static_range(RANKS):
            complain_if(absent == rank, rank, "did not arrive within the timeout")
    if COMPLAINTS is not None:
        tl.debug_barrier()
        _assert_agreement(header, headers, COMPLAINTS, BLOCK_WORDS, STRIDE, RANKS, BLOCK_RANKS)


@triton.jit
def _assert_agreement(
    mine: tl.tensor,
    theirs: tl.tensor,
    COMPLAINTS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    STRIDE: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK_RANKS: tl.constexpr,
) -> None:
    follow_previous_kernel()
    peer, word = tl.arange(0, BLOCK_RANKS)[:, None], tl.arange(0, BLOCK_WORDS)[None, :]
    present = (peer < RANKS) & (word < len(COMPLAINTS))
    their_word = tl.load(theirs + peer * STRIDE + word, present, volatile=True)
    my_word = tl.load(mine + word, word < len(COMPLAINTS))
    differs = (their_word != my_word) & (their_word != -1) & (my_word != -1)
    first = tl.min(tl.where(present & differs, peer * BLOCK_WORDS + word, RANKS * BLOCK_WORDS))
    if first < RANKS * BLOCK_WORDS:
        for rank in tl.static_range(RANKS):
            for i in tl.static_range(len(COMPLAINTS)):
                complain_if(first == rank * BLOCK_WORDS + i, rank, tl.constexpr(COMPLAINTS[i]))


@triton.jit
def complain_if(guilty: tl.tensor, RANK: tl.constexpr, COMPLAINT: tl.constexpr) -> None:
    """An assert's message is a constant, so callers unroll one for each rank. Only one thread prints it."""
    tl.device_assert(tl.arange(0, _THREADS) >= guilty.to(tl.int32), f"ep_moe: rank {RANK} {COMPLAINT}")
