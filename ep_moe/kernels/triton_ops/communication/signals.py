"""Keeping the GEMMs in step with a streamed transfer. `types.streams` has the meaning of each word.

A GEMM that waits for rows holds its SMs, so it must never wait for a sender that has yet to find one. `await_peers`
therefore goes first: it is one warp, and ends only when every peer's sender has delivered its first section.
"""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.triton_ops.communication import lanes
from ep_moe.kernels.triton_ops.runtime import WITH_ASSERTS, await_previous_kernel, launch
from ep_moe.kernels.types import Buffers, Peers, TilePlan, Transfer, streams

SECTIONS = tl.constexpr(streams.SECTIONS)
MOST_PEERS = tl.constexpr(streams.MOST_PEERS)
PLANNED = tl.constexpr(streams.PLANNED)
READY = tl.constexpr(streams.READY)
ARRIVED = tl.constexpr(streams.ARRIVED)
RETURNED = tl.constexpr(streams.RETURNED)
COPIED = tl.constexpr(streams.COPIED)
EVERY_PEER = tl.constexpr(streams.EVERY_PEER)
FLAGS = tl.constexpr(streams.FLAGS)
TRANSFER = tl.constexpr(streams.TRANSFER)
TIMEOUT = tl.constexpr(streams.TIMEOUT)
SECTION_SIZE = tl.constexpr(streams.SECTION_SIZE)
PROGRESS = tl.constexpr(streams.PROGRESS)
TICKETS = tl.constexpr(streams.TICKETS)
TOKEN = tl.constexpr(streams.TOKEN)
PLACE = tl.constexpr(streams.PLACE)
RECORD_WORDS = tl.constexpr(streams.RECORD_WORDS)
FIRST_ROW = tl.constexpr(streams.FIRST_ROW)
CLEARED = tl.constexpr(streams.CLEARED)
START_WORDS = tl.constexpr(streams.START_WORDS)
TAIL_WORDS = tl.constexpr(streams.TAIL_WORDS)
ABSENT = tl.constexpr(streams.ABSENT)

# These are the rows of `Peers.addresses`.
MESSAGE = tl.constexpr(Buffers._fields.index("message"))
RECORDS = tl.constexpr(Buffers._fields.index("records"))
ROWS = tl.constexpr(Buffers._fields.index("rows"))
RETURNED_ROWS = tl.constexpr(Buffers._fields.index("returned"))
RETURNED_WEIGHTS = tl.constexpr(Buffers._fields.index("returned_weights"))


def await_peers(peers: Peers, transfer: Transfer, flag: int, count: int, among: int = streams.EVERY_PEER) -> None:
    signals = peers.signals
    launch(
        _await_peers,
        signals.device,
        (1,),
        signals,
        transfer.number,
        int(transfer.timeout * 1e9),
        transfer.section_size,
        flag,
        count,
        int(transfer.must_arrive),
        among,
        len(peers.targets),
        num_warps=1,
        **WITH_ASSERTS,
    )


def arrival_signals(plan: TilePlan) -> Tensor | None:
    """The `signals` of a kernel that calls `await_rows`."""
    signals = plan.signals
    return signals.words if signals is not None and signals.rows_are_arriving else None


def progress_signals(plan: TilePlan) -> Tensor | None:
    """The `signals` of a kernel that calls `report_progress`. The caller must launch that kernel."""
    signals = plan.signals
    if signals is None or not signals.wants_progress:
        return None
    signals.has_progress = True
    return signals.words


@triton.jit
def flag_value(number: tl.tensor, low: tl.tensor) -> tl.tensor:
    return (number.to(tl.int64) << 32) + low


@triton.jit
def flags_at(addresses: tl.tensor, peer: tl.tensor) -> tl.tensor:
    """This rank's flags in that peer's signals."""
    return tl.load(addresses + peer).to(tl.pointer_type(tl.int64))


@triton.jit
def await_flags(
    signals: tl.tensor, flag: tl.tensor, value: tl.tensor, timeout: tl.tensor, among: tl.tensor
) -> tl.tensor:
    """Wait until the `flag` of the peers `among` a set has reached `value`, or for the timeout. Returns the absent.

    The flags of the peers that a group lacks are at their largest value.
    """
    pointers = signals + lanes.my_lane() * FLAGS + flag
    polls = 0
    start = lanes.nanoseconds(polls)
    absent = lanes.lanes_with(lanes.load_acquire(pointers) < value) & among
    while (absent != 0) & ~lanes.is_overdue(start, polls, timeout):
        polls += 1
        absent = lanes.lanes_with(lanes.load_acquire(pointers) < value) & among
    lanes.converge()
    return absent


@triton.jit(do_not_specialize=["number", "timeout", "section_size", "flag", "count", "must_arrive", "among"])
def _await_peers(
    signals: tl.tensor,
    number: tl.tensor,
    timeout: tl.tensor,
    section_size: tl.tensor,
    flag: tl.tensor,
    count: tl.tensor,
    must_arrive: tl.tensor,
    among: tl.tensor,
    RANKS: tl.constexpr,
) -> None:
    await_previous_kernel()  # The next kernel is not admitted early, since it would hold the SMs while this one waits.
    tl.store(signals + TRANSFER, number)
    tl.store(signals + TIMEOUT, timeout)
    tl.store(signals + SECTION_SIZE, section_size)
    absent = await_flags(signals, flag, flag_value(number, count), timeout, among.to(tl.int32))
    require_arrival(absent, must_arrive, RANKS)


@triton.jit
def require_arrival(absent: tl.tensor, must_arrive: tl.tensor, RANKS: tl.constexpr) -> None:
    """For one warp, in a kernel with asserts. A message is a constant, so there is one for each rank."""
    if (absent != 0) & (must_arrive != 0):
        for rank in tl.static_range(RANKS):
            is_silent = (lanes.first_of(absent) != rank) | (lanes.my_lane() != 0)
            tl.device_assert(is_silent, f"ep_moe: rank {rank} did not arrive within the timeout")


@triton.jit
def await_rows(signals: tl.tensor, expert: tl.tensor, arrived: tl.tensor) -> tl.tensor:
    """Wait until all peers have delivered the rows of `expert`. Each warp that reads them must call this.

    `arrived` counts the experts whose rows the warp knows to be there. It starts at 0, and the result is its new value.
    """
    if expert >= arrived:
        pointers = signals + lanes.my_lane() * FLAGS + ARRIVED
        none_yet = flag_value(tl.load(signals + TRANSFER), 0)
        section_size = tl.load(signals + SECTION_SIZE).to(tl.int32)
        timeout = tl.load(signals + TIMEOUT)
        polls = 0
        start = lanes.nanoseconds(polls)
        while expert >= arrived:
            sections = tl.minimum(lanes.load_acquire(pointers) - none_yet, SECTIONS).to(tl.int32)
            arrived = lanes.least(sections) * section_size
            polls += 1
            if (expert >= arrived) & lanes.is_overdue(start, polls, timeout):
                lanes.abort()
    return arrived


@triton.jit
def section_of(signals: tl.tensor, expert: tl.tensor) -> tl.tensor:
    return expert // tl.load(signals + SECTION_SIZE).to(tl.int32)


@triton.jit
def report_progress(signals: tl.tensor, section: tl.tensor, values: tl.tensor) -> None:
    """Count `values` results of a section as stored. The warps that stored them must first meet in a barrier."""
    tl.atomic_add(signals + PROGRESS + section, values.to(tl.int64), sem="release")
