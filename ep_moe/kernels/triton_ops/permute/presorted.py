"""The `Grouping` of tokens that arrive sorted by expert."""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.integers import cdiv, power_of_two
from ep_moe.kernels.triton_ops.blocks import padded_range
from ep_moe.kernels.triton_ops.runtime import WITH_ASSERTS, follow_previous_kernel, launch
from ep_moe.kernels.types import Grouping

_BLOCK = tl.constexpr(256)


def group_presorted(tokens: Tensor, offsets: Tensor, num_tokens: int, top_k: int) -> Grouping:
    length = tokens.shape[0]
    experts = offsets.shape[0] - 1
    device = tokens.device
    assignments = offsets.new_empty(length)
    positions = offsets.new_empty(num_tokens, top_k)
    taken = offsets.new_zeros(num_tokens)
    launch(
        _claim_assignments,
        device,
        (max(cdiv(length, _BLOCK.value), 1),),
        tokens.contiguous(),
        offsets,
        taken,
        positions,
        length,
        num_tokens,
        experts,
        top_k,
        **WITH_ASSERTS,
    )
    block_t = cdiv(_BLOCK.value, power_of_two(top_k))
    grid = (cdiv(num_tokens, block_t),)
    launch(_order_assignments, device, grid, taken, positions, assignments, num_tokens, top_k, block_t)
    return Grouping(assignments, positions, offsets)


@triton.jit(do_not_specialize=["length", "num_tokens"])
def _claim_assignments(
    tokens: tl.tensor,
    offsets: tl.tensor,
    taken: tl.tensor,
    positions: tl.tensor,
    length: tl.tensor,
    num_tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    follow_previous_kernel()
    expert = padded_range(EXPERTS)
    start, end = tl.load(offsets + expert, expert < EXPERTS, 0), tl.load(offsets + expert + 1, expert < EXPERTS, 0)
    tl.device_assert(
        (start >= 0) & (start <= end) & (end <= length),
        "ep_moe: expert_offsets must not decrease, and must lie within sorted_tok_ids",
    )
    position = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    used = (position >= tl.load(offsets)) & (position < tl.minimum(tl.load(offsets + EXPERTS), length))
    token = tl.load(tokens + position, used, 0)
    known = used & (token >= 0) & (token < num_tokens)
    tl.device_assert(known == used, "ep_moe: a token id is outside hidden_states")
    k = tl.atomic_add(taken + token, 1, known, sem="relaxed")
    tl.device_assert((k < TOP_K) | ~known, "ep_moe: a token has more than topk assignments")
    tl.store(positions + token * TOP_K + k, position, known & (k < TOP_K))


@triton.jit(do_not_specialize=["num_tokens"])
def _order_assignments(
    taken: tl.tensor,
    positions: tl.tensor,
    assignments: tl.tensor,
    num_tokens: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    """Assignments were claimed in whatever order the programs ran. Sorting them makes the sums repeatable."""
    follow_previous_kernel()
    token, k = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None], padded_range(TOP_K)[None, :]
    assignment, inside = token * TOP_K + k, (token < num_tokens) & (k < TOP_K)
    claimed = inside & (k < tl.load(taken + token, token < num_tokens, 0))
    position = tl.load(positions + assignment, claimed, 2**31 - 1)
    rank = tl.sum((position[:, None, :] < position[:, :, None]).to(tl.int32), 2)
    tl.debug_barrier()  # the stores below overwrite what other threads have just read
    assignment = tl.where(claimed, token * TOP_K + rank, assignment)
    tl.store(positions + assignment, tl.where(claimed, position, -1), inside)
    tl.store(assignments + position, assignment, claimed)
