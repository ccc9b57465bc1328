"""A dispatch and a combine through peer memory, each in one launch that runs beside the GEMMs.

Grid    One program on each of the transfer's SMs. Its warps work by themselves, in the style of `lanes`.
Order   Both go section by section, so that the first tiles soon have their rows, and the first results soon leave.
        Within a section each warp takes one stretch of the sorted records, so all peers' links are busy at once.
"""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.triton_ops.communication import lanes, pieces
from ep_moe.kernels.triton_ops.communication.lanes import LANES
from ep_moe.kernels.triton_ops.communication.pieces import PIECE_BYTES, WARPS, as_bytes, send_piece
from ep_moe.kernels.triton_ops.communication.signals import (
    ARRIVED,
    CLEARED,
    EVERY_PEER,
    FIRST_ROW,
    FLAGS,
    MOST_PEERS,
    PROGRESS,
    READY,
    RECORD_WORDS,
    RETURNED,
    RETURNED_ROWS,
    RETURNED_WEIGHTS,
    ROWS,
    SECTIONS,
    START_WORDS,
    TICKETS,
    TOKEN,
    await_flags,
    flag_value,
    flags_at,
    require_arrival,
)
from ep_moe.kernels.triton_ops.runtime import WITH_ASSERTS, await_previous_kernel, launch
from ep_moe.kernels.types import Departures, Grouping, Peers, Transfer, UnreducedRows

# A step ends in a fence that takes microseconds, so it should move at least this many bytes.
_LEAST_STEP_BYTES = 2**22
_OPTIONS = {"num_warps": WARPS.value}
_INLINE_OPTIONS = _OPTIONS | WITH_ASSERTS


def send_rows(rows: Tensor, departures: Departures, peers: Peers, transfer: Transfer) -> None:
    records, starts, top_k, is_tentative = departures
    ranks = len(peers.targets)
    row_bytes = rows.shape[1] * rows.itemsize
    steps = 1 if transfer.is_inline else min(max(records.shape[0] * row_bytes // _LEAST_STEP_BYTES, 1), SECTIONS.value)
    launch(
        _send_rows,
        rows.device,
        (max(transfer.sms, cdiv(ranks, WARPS.value)),),
        rows,
        records,
        starts,
        peers.signals,
        peers.addresses,
        transfer.number,
        int(transfer.timeout * 1e9),
        ranks,
        cdiv(SECTIONS.value, steps),
        int(is_tentative),
        int(transfer.must_arrive),
        ranks if transfer.is_inline else 0,
        top_k,
        row_bytes,
        stream=transfer.stream,
        **_INLINE_OPTIONS if transfer.is_inline else _OPTIONS,
    )


def return_rows(
    outputs: UnreducedRows,
    grad_weights: Tensor | None,
    grouping: Grouping,
    places: Tensor,
    peers: Peers,
    transfer: Transfer,
    follows_progress: bool,
) -> None:
    rows, positions, weights = outputs
    experts = grouping.offsets.shape[0] - 1
    launch(
        _return_rows,
        rows.device,
        (transfer.sms,),
        rows,
        positions,
        weights,
        grad_weights,
        grouping.assignments,
        grouping.offsets,
        places,
        peers.signals,
        peers.addresses,
        transfer.number,
        int(transfer.timeout * 1e9),
        len(peers.targets),
        experts,
        transfer.section_size if follows_progress else max(experts, 1),
        int(follows_progress),
        int(transfer.must_arrive),
        len(peers.targets) if transfer.is_inline else 0,
        positions.shape[1],
        rows.shape[1],
        stream=transfer.stream,
        **_INLINE_OPTIONS if transfer.is_inline else _OPTIONS,
    )


@triton.jit
def _stretch(start: tl.tensor, end: tl.tensor, member: tl.tensor, team: tl.tensor) -> tl.tuple:
    """One of `team` nearly equal parts of a range."""
    length = (end - start).to(tl.int64)
    return start + (length * member // team).to(tl.int32), start + (length * (member + 1) // team).to(tl.int32)


@triton.jit(do_not_specialize=["number", "timeout", "ranks", "step", "is_tentative", "must_arrive"])
def _send_rows(
    rows: tl.tensor,
    records: tl.tensor,
    starts: tl.tensor,
    signals: tl.tensor,
    addresses: tl.tensor,
    number: tl.tensor,
    timeout: tl.tensor,
    ranks: tl.tensor,
    step: tl.tensor,
    is_tentative: tl.tensor,
    must_arrive: tl.tensor,
    AWAITED_RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROW_BYTES: tl.constexpr,
) -> None:
    """Each peer has a team of warps. The last of a team to finish a `step` of sections raises that peer's flag."""
    await_previous_kernel()  # The next transfer is not admitted early, since it would find no SM of its own.
    if (is_tentative != 0) & (tl.load(starts + CLEARED) == 0):
        return
    stage = pieces.claim_stage()
    warp = tl.program_id(0) * WARPS + lanes.my_warp()
    if warp == 0:
        _announce_readiness(starts, signals, addresses, number, ranks)
    peer = warp % ranks
    member = warp // ranks
    team = tl.num_programs(0) * WARPS // ranks
    first_row = _await_readiness(signals + peer * FLAGS + READY, number, timeout)
    if (member < team) & (first_row >= 0):
        target = as_bytes(tl.load(addresses + ROWS * MOST_PEERS + peer)) + first_row * ROW_BYTES
        starts += peer * START_WORDS
        for section in range(0, SECTIONS, step):
            done = tl.minimum(section + step, SECTIONS)
            start, end = _stretch(tl.load(starts + section), tl.load(starts + done), member, team)
            for first in range(start, end, LANES):
                _send_batch(rows, records, first, end, target, stage, TOP_K, ROW_BYTES)
            pieces.finish_sends()
            if lanes.is_last_to_finish(signals + TICKETS + 16 + peer * SECTIONS + section, team):
                lanes.store_release(flags_at(addresses, peer) + ARRIVED, flag_value(number, done), lanes.my_lane() == 0)
    # The last warp waits, because the interpreter runs the programs one after another.
    if AWAITED_RANKS > 0 and warp == tl.num_programs(0) * WARPS - 1:
        time_left = tl.where(first_row < 0, 0, timeout)  # This warp may have waited in vain already.
        absent = await_flags(signals, ARRIVED, flag_value(number, SECTIONS), time_left, EVERY_PEER)
        require_arrival(absent, must_arrive, AWAITED_RANKS)


@triton.jit
def _announce_readiness(
    starts: tl.tensor, signals: tl.tensor, addresses: tl.tensor, number: tl.tensor, ranks: tl.tensor
) -> None:
    """All readers of this rank's buffers came before this launch, so the peers may overwrite them."""
    lane = lanes.my_lane()
    lanes.store_word(signals + PROGRESS + lane, tl.zeros(lane.shape, tl.int64), lane < SECTIONS)
    lanes.converge()
    first_row = tl.load(starts + lane * START_WORDS + FIRST_ROW, lane < ranks, 0)
    lanes.store_release(flags_at(addresses, lane) + READY, flag_value(number, first_row), lane < ranks)


@triton.jit
def _await_readiness(flag: tl.tensor, number: tl.tensor, timeout: tl.tensor) -> tl.tensor:
    """The peer's row at which to start, or a negative number after the timeout. `await_peers` reports that."""
    polls = 0
    start = lanes.nanoseconds(polls)
    first_row = lanes.load_acquire(flag) - flag_value(number, 0)
    while (first_row < 0) & ~lanes.is_overdue(start, polls, timeout):
        lanes.pause()
        polls += 1
        first_row = lanes.load_acquire(flag) - flag_value(number, 0)
    return first_row


@triton.jit
def _send_batch(
    rows: tl.tensor,
    records: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    target: tl.tensor,
    stage: tl.tensor,
    TOP_K: tl.constexpr,
    ROW_BYTES: tl.constexpr,
) -> None:
    """Each lane reads one record. The warp then sends the rows of those that name a token."""
    index = first + lanes.my_lane()
    record = records + index.to(tl.int64) * RECORD_WORDS
    tokens = tl.load(record + TOKEN, index < end, -1)
    their_rows = tl.load(record + 1, index < end, 0) // TOP_K
    waiting = lanes.lanes_with(tokens >= 0)
    while waiting != 0:
        lane = lanes.first_of(waiting)
        waiting = lanes.without_first(waiting)
        source = as_bytes(rows) + lanes.value_of(tokens, lane).to(tl.int64) * ROW_BYTES
        destination = target + lanes.value_of(their_rows, lane).to(tl.int64) * ROW_BYTES
        for offset in range(0, ROW_BYTES, PIECE_BYTES):
            size = _piece_size(offset, ROW_BYTES)
            send_piece(destination + offset, pieces.load_piece(source + offset, size), size, stage)


@triton.jit
def _piece_size(offset: tl.tensor, ROW_BYTES: tl.constexpr) -> tl.tensor:
    size = PIECE_BYTES
    if tl.constexpr(ROW_BYTES) % PIECE_BYTES != 0:
        size = tl.minimum(ROW_BYTES - offset, PIECE_BYTES)
    return size


@triton.jit(
    do_not_specialize=["number", "timeout", "ranks", "experts", "section_size", "follows_progress", "must_arrive"]
)
def _return_rows(
    rows: tl.tensor,
    positions: tl.tensor,
    weights: tl.tensor,
    grad_weights: tl.tensor,
    assignments: tl.tensor,
    offsets: tl.tensor,
    places: tl.tensor,
    signals: tl.tensor,
    addresses: tl.tensor,
    number: tl.tensor,
    timeout: tl.tensor,
    ranks: tl.tensor,
    experts: tl.tensor,
    section_size: tl.tensor,
    follows_progress: tl.tensor,
    must_arrive: tl.tensor,
    AWAITED_RANKS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A row leaves with its last expert. The last warp to finish raises every peer's flag."""
    await_previous_kernel()
    stage = pieces.claim_stage()
    lane = lanes.my_lane()
    warp = tl.program_id(0) * WARPS + lanes.my_warp()
    warps = tl.num_programs(0) * WARPS
    for section in range(tl.cdiv(experts, section_size)):
        start = tl.load(offsets + section * section_size)
        end = tl.load(offsets + tl.minimum((section + 1) * section_size, experts))
        if follows_progress != 0:
            _await_progress(signals + PROGRESS + section, (end - start).to(tl.int64) * WIDTH, timeout)
        start, end = _stretch(start, end, warp, warps)
        for first in range(start, end, LANES):
            index = first + lane
            place = tl.load(places + index, index < end, -1)
            row = tl.load(assignments + index, index < end, 0) // TOP_K
            _return_batch(rows, positions, weights, grad_weights, row, place, addresses, stage, TOP_K, WIDTH)
    pieces.finish_sends()
    if lanes.is_last_to_finish(signals + TICKETS, warps):
        lanes.store_release(flags_at(addresses, lane) + RETURNED, flag_value(number, 0), lane < ranks)
        if AWAITED_RANKS > 0:
            absent = await_flags(signals, RETURNED, flag_value(number, 0), timeout, EVERY_PEER)
            require_arrival(absent, must_arrive, AWAITED_RANKS)


@triton.jit
def _await_progress(counter: tl.tensor, values: tl.tensor, timeout: tl.tensor) -> None:
    """The GEMMs may themselves wait for a peer. Their error names it, so this timeout is the longer one."""
    polls = 0
    start = lanes.nanoseconds(polls)
    while lanes.load_acquire(counter, FROM_PEER=False) < values:
        if lanes.is_overdue(start, polls, 2 * timeout.to(tl.int64)):
            lanes.abort()
        lanes.pause()
        polls += 1


@triton.jit
def _return_batch(
    rows: tl.tensor,
    positions: tl.tensor,
    weights: tl.tensor,
    grad_weights: tl.tensor,
    batch_rows: tl.tensor,
    batch_places: tl.tensor,
    addresses: tl.tensor,
    stage: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each lane has one sorted position. The warp sums and sends the rows of those that have a place."""
    DTYPE: tl.constexpr = rows.dtype.element_ty
    ROW_BYTES: tl.constexpr = WIDTH * DTYPE.primitive_bitwidth // 8
    k = lanes.my_lane()
    terms = _read_terms(positions, weights, batch_rows, batch_places >= 0, TOP_K)
    waiting = lanes.lanes_with(batch_places >= 0)
    while waiting != 0:
        lane = lanes.first_of(waiting)
        waiting = lanes.without_first(waiting)
        first_assignment = lanes.value_of(batch_rows, lane) * TOP_K
        peer = lanes.value_of((batch_places % MOST_PEERS).to(tl.int32), lane)
        place = lanes.value_of((batch_places // MOST_PEERS).to(tl.int32), lane).to(tl.int64)
        target = as_bytes(tl.load(addresses + RETURNED_ROWS * MOST_PEERS + peer)) + place * ROW_BYTES
        if grad_weights is not None:
            gradients = tl.load(grad_weights + first_assignment + k, k < TOP_K)
        its_terms = [lanes.value_of(field, lane) for field in terms]
        for offset in range(0, ROW_BYTES, PIECE_BYTES):
            size = _piece_size(offset, ROW_BYTES)
            source = as_bytes(rows) + offset
            total = _sum_terms(source, size, its_terms, positions, weights, first_assignment, DTYPE, ROW_BYTES)
            send_piece(target + offset, pieces.round_sum(total, DTYPE), size, stage)
        if grad_weights is not None:
            theirs = tl.load(addresses + RETURNED_WEIGHTS * MOST_PEERS + peer).to(grad_weights.dtype)
            lanes.store_word(theirs + place * TOP_K + k, gradients, k < TOP_K)


@triton.jit
def _read_terms(
    positions: tl.tensor, weights: tl.tensor, row: tl.tensor, is_wanted: tl.tensor, TOP_K: tl.constexpr
) -> tl.tuple:
    """Each lane's row as the position and the weight of its first two terms, and the set of `k` of its other terms.

    A load takes a microsecond behind the SM's own stores. So a batch's rows share this one, and few have a third term.
    """
    first = tl.full(row.shape, -1, tl.int32)
    second = first
    first_weight = tl.zeros(row.shape, tl.float32)
    second_weight = first_weight
    others = tl.zeros(row.shape, tl.int32)
    for k in tl.static_range(TOP_K):
        position = tl.load(positions + row * TOP_K + k, is_wanted, -1)
        weight = 1.0 if weights is None else tl.load(weights + row * TOP_K + k, is_wanted, 0.0)
        others |= ((position >= 0) & (second >= 0)).to(tl.int32) << k
        takes_second = (first >= 0) & (second < 0)
        second_weight = tl.where(takes_second, weight, second_weight)
        second = tl.where(takes_second, position, second)
        first_weight = tl.where(first < 0, weight, first_weight)
        first = tl.where(first < 0, position, first)
    return first, first_weight, second, second_weight, others


@triton.jit
def _sum_terms(
    source: tl.tensor,
    size: tl.tensor,
    terms: tl.tuple,
    positions: tl.tensor,
    weights: tl.tensor,
    first_assignment: tl.tensor,
    DTYPE: tl.constexpr,
    ROW_BYTES: tl.constexpr,
) -> tl.tuple:
    """A piece of one row's sum, in the order of `k`."""
    first, first_weight, second, second_weight, others = terms
    first_words = pieces.load_piece(source + first.to(tl.int64) * ROW_BYTES, size)
    # This load comes before the branch, so that the two are in flight together.
    second_words = pieces.load_piece(source + second.to(tl.int64) * ROW_BYTES, tl.where(second >= 0, size, 0))
    total = pieces.add_piece(pieces.zero_sum(DTYPE), first_words, first_weight, DTYPE)
    if second >= 0:
        total = pieces.add_piece(total, second_words, second_weight, DTYPE)
        while others != 0:
            assignment = first_assignment + lanes.first_of(others)
            others = lanes.without_first(others)
            weight = 1.0 if weights is None else tl.load(weights + assignment)
            words = pieces.load_piece(source + tl.load(positions + assignment).to(tl.int64) * ROW_BYTES, size)
            total = pieces.add_piece(total, words, weight, DTYPE)
    return total
