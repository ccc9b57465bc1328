"""Choosing a slot for each assignment, when an expert may have several."""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.triton_ops.blocks import padded_range
from ep_moe.kernels.triton_ops.runtime import follow_previous_kernel, launch, prefetch
from ep_moe.kernels.types import SplitTables

_BLOCK = tl.constexpr(512)


def cut_groups(tables: SplitTables, offsets: Tensor, rank: int) -> Tensor:
    ranks, width = offsets.shape
    slots = tables.entries.shape[1]
    rounds, _, lanes = tables.rounds.shape
    cuts = offsets.new_empty(slots)
    launch(_cut_groups, cuts.device, (1,), *tables, offsets, cuts, rank, ranks, width - 1, slots, lanes, rounds)
    return cuts


def choose_slots(
    entries: Tensor, spare_slots: int, ids: Tensor, positions: Tensor | None, cuts: Tensor | None
) -> Tensor:
    out = ids.new_empty(*ids.shape)
    slots = entries.shape[0]
    length = ids.numel()
    launch(
        _choose_slots,
        ids.device,
        (cdiv(length, _BLOCK.value),),
        entries,
        ids.contiguous(),
        positions,
        cuts,
        out,
        length,
        slots,
        slots.bit_length(),
        spare_slots,
    )
    return out


@triton.jit(do_not_specialize=["me"])
def _cut_groups(
    entries: tl.tensor,
    replicas: tl.tensor,
    rounds: tl.tensor,
    offsets: tl.tensor,
    cuts: tl.tensor,
    me: tl.tensor,
    RANKS: tl.constexpr,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
    LANES: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    line = 32 * tl.arange(0, 128)
    prefetch(entries + tl.minimum(line, 6 * SLOTS - 1))
    prefetch(rounds + tl.minimum(line, 2 * ROUNDS * LANES - 1))
    follow_previous_kernel()
    entry, lane = padded_range(SLOTS), padded_range(LANES)
    real, entries = entry < SLOTS, entries + entry
    expert, home = tl.load(entries + SLOTS, real, 0), tl.load(entries + 2 * SLOTS, real, -1)
    copy, copies = tl.load(entries + 3 * SLOTS, real, 0), tl.load(entries + 4 * SLOTS, real, 1)
    its_lane, replica = tl.load(entries + 5 * SLOTS, real, -1), tl.load(replicas + lane, lane < LANES, 0)
    total, ahead = tl.zeros_like(entry), tl.zeros_like(entry)
    for rank in tl.range(RANKS, loop_unroll_factor=8):
        group = offsets + rank * (EXPERTS + 1) + expert
        start, end = tl.load(group), tl.load(group + 1)
        total += end - start
        ahead += tl.where(rank < me, end, start)
    shares = tl.where(real, (total + copies - 1 - copy) // copies, 0)

    share, its_home, load = tl.gather(shares, replica, 0), tl.gather(home, replica, 0), tl.zeros_like(lane)
    for first in range(0, RANKS, 8):
        homes = first + tl.arange(0, 8)[:, None]
        loads = tl.sum(tl.where(home[None, :] == homes, shares[None, :], 0), 1, keep_dims=True)
        load += tl.sum(tl.where(its_home[None, :] == homes, loads, 0), 0)
    for number in tl.range(ROUNDS, loop_unroll_factor=16):
        mate = tl.load(rounds + 2 * number * LANES + lane, lane < LANES, lane)
        trader = tl.load(rounds + (2 * number + 1) * LANES + lane, lane < LANES, lane)
        given = tl.minimum(tl.maximum((load - tl.gather(load, mate, 0)) // 2, -tl.gather(share, mate, 0)), share)
        share -= given
        load -= tl.gather(given, trader, 0)
    shares = tl.where(its_lane >= 0, tl.gather(share, tl.maximum(its_lane, 0), 0), shares)

    mine = offsets + me * (EXPERTS + 1) + expert
    cut = tl.load(mine) + tl.maximum(tl.cumsum(shares, 0) - ahead, 0)
    tl.store(cuts + entry, tl.minimum(cut, tl.load(mine + 1)), real)


@triton.jit(do_not_specialize=["length"])
def _choose_slots(
    slots: tl.tensor,
    ids: tl.tensor,
    positions: tl.tensor,
    cuts: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    SLOTS: tl.constexpr,
    BITS: tl.constexpr,
    SPARE: tl.constexpr,
) -> None:
    follow_previous_kernel()
    index = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    expert = tl.load(ids + index, index < length, -1)
    assigned = (expert >= 0) & (expert < SLOTS - SPARE)
    if cuts is None:
        entry = expert
    else:  # a binary search for the number of cuts that it has passed
        position, entry = tl.load(positions + index, assigned, -1), tl.zeros_like(index)
        for bit in tl.static_range(BITS - 1, -1, -1):
            further = entry + (1 << bit)
            entry = tl.where(tl.load(cuts + tl.minimum(further, SLOTS) - 1) <= position, further, entry)
    slot = tl.load(slots + entry, assigned, 0)
    tl.store(out + index, tl.where(assigned, slot, tl.where(expert < 0, expert, expert + SPARE)), index < length)
