"""The records of the transports with fixed shapes."""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.integers import cdiv, power_of_two
from ep_moe.kernels.triton_ops.blocks import padded_range
from ep_moe.kernels.triton_ops.runtime import follow_previous_kernel, launch, prefetch
from ep_moe.kernels.types import Inbox, as_integers


def address_tokens(
    ids: Tensor, weights: Tensor, homes: Tensor, ranks: int, share: int, tally: Tensor
) -> tuple[Tensor, Tensor]:
    records = as_integers(weights).new_empty(ranks, 2, share, ids.shape[1])
    positions = _address(ids, weights, homes, ranks, share, tally, records, None)
    return positions, records


def address_to_peers(ids: Tensor, weights: Tensor, homes: Tensor, inbox: Inbox, tally: Tensor) -> Tensor:
    return _address(ids, weights, homes, len(inbox.peers), inbox.share, tally, inbox.addresses, inbox.rank)


def _address(
    ids: Tensor, weights: Tensor, homes: Tensor, ranks: int, share: int, tally: Tensor, records: Tensor, me: int | None
) -> Tensor:
    """If this rank's number `me` is given, `records` has the addresses of an `Inbox`."""
    tokens, top_k = ids.shape
    positions = homes.new_empty(tokens, top_k)
    block_t = max(128 // power_of_two(top_k), 1)
    launch(
        _address_tokens,
        ids.device,
        (cdiv(share, block_t),),
        ids.contiguous(),
        as_integers(weights.contiguous()),
        homes,
        positions,
        records,
        me,
        tally,
        tokens,
        homes.shape[1],
        ranks,
        share,
        top_k,
        block_t,
    )
    return positions


@triton.jit(do_not_specialize=["tokens"])
def _address_tokens(
    ids: tl.tensor,
    weight_bits: tl.tensor,
    homes: tl.tensor,
    positions: tl.tensor,
    records: tl.tensor,
    RANK: tl.constexpr,
    tally: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
    SHARE: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    REMOTE: tl.constexpr = RANK is not None
    prefetch(homes + tl.minimum(16 * tl.arange(0, 128), 2 * EXPERTS - 1))  # or the dependent loads would each miss L2
    if REMOTE:
        prefetch(records)
    follow_previous_kernel()
    token, k = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None], padded_range(TOP_K)[None, :]
    assignment, real = token * TOP_K + k, (token < tokens) & (k < TOP_K)
    expert, bits = tl.load(ids + assignment, real, -1), tl.load(weight_bits + assignment, real, 0)
    assigned = (expert >= 0) & (expert < EXPERTS)
    rank, local = tl.load(homes + expert, assigned, -1), tl.load(homes + EXPERTS + expert, assigned, -1)
    repeats = (rank[:, :, None] == rank[:, None, :]) & (k[:, None, :] < k[:, :, None])
    first = assigned & (tl.sum(repeats.to(tl.int32), 2) == 0)
    tl.store(positions + assignment, tl.where(first, rank * SHARE + token, -1), real)
    elsewhere, in_share = tl.where(assigned | (expert == -1), -1, -2), (token < SHARE) & (k < TOP_K)
    for turn in tl.range(RANKS, loop_unroll_factor=8):
        peer = (RANK + 1 + turn) % RANKS if REMOTE else turn  # the ranks must not all write to the same peer at once
        record = tl.load(records + peer).to(weight_bits.dtype) if REMOTE else records + 2 * peer * SHARE * TOP_K
        tl.store(record + assignment, bits, in_share)
        record += (RANKS if REMOTE else 1) * SHARE * TOP_K
        tl.store(record + assignment, tl.where(rank == peer, local, elsewhere), in_share)
    if REMOTE and tl.program_id(0) == 0:
        tl.atomic_add(tally + 2, (RANKS - 1) * 2 * SHARE * TOP_K * bits.dtype.primitive_bitwidth // 8, sem="relaxed")
    tl.atomic_add(tally, tl.sum(assigned.to(tl.int64)), sem="relaxed")
    tl.atomic_add(tally + 1, tl.sum(first.to(tl.int64)), sem="relaxed")
