"""From (rank, expert) order to padded expert order, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.triton_ops.blocks import padded_range, within
from ep_moe.kernels.triton_ops.runtime import WITH_ASSERTS, follow_previous_kernel, launch


def permute_indices(counts: Tensor, max_len: int, alignment: int, min_size: int) -> tuple[Tensor, Tensor, Tensor]:
    ranks, experts = counts.shape
    indices = torch.full((max_len,), -1, dtype=torch.int32, device=counts.device)
    sizes = indices.new_empty(experts)
    ends = indices.new_empty(experts)
    launch(
        _permute_indices,
        counts.device,
        (experts, ranks),
        counts.contiguous(),
        indices,
        sizes,
        ends,
        max_len,
        alignment,
        min_size,
        ranks,
        experts,
        **WITH_ASSERTS,
    )
    return indices, sizes, ends


@triton.jit(do_not_specialize=["max_len"])
def _permute_indices(
    counts: tl.tensor,
    indices: tl.tensor,
    sizes: tl.tensor,
    ends: tl.tensor,
    max_len: tl.tensor,
    ALIGNMENT: tl.constexpr,
    MIN_SIZE: tl.constexpr,
    RANKS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    """Each program writes the run of rows that one rank sent to one expert."""
    BLOCK: tl.constexpr = 512
    follow_previous_kernel()
    my_expert, my_rank = tl.program_id(0), tl.program_id(1)
    expert, rank = padded_range(EXPERTS), padded_range(RANKS)[:, None]
    run, my_run = rank * EXPERTS + expert[None, :], my_rank * EXPERTS + my_expert
    count = tl.load(counts + run, (rank < RANKS) & (expert[None, :] < EXPERTS), 0).to(tl.int64)
    size = tl.where(expert < EXPERTS, tl.maximum(tl.cdiv(tl.sum(count, 0), ALIGNMENT) * ALIGNMENT, MIN_SIZE), 0)
    tl.device_assert(count >= 0, "ep_moe: token counts must not be negative")
    tl.device_assert(tl.sum(size) <= max_len, "ep_moe: max_len is too small for the padded groups")
    if my_run == 0:
        tl.store(sizes + expert, size, expert < EXPERTS)
        tl.store(ends + expert, tl.cumsum(size, 0), expert < EXPERTS)

    source = tl.sum(tl.where(run < my_run, count, 0))
    target = tl.sum(tl.where(expert < my_expert, size, 0))
    target += tl.sum(tl.where((expert[None, :] == my_expert) & (rank < my_rank), count, 0))
    length = tl.minimum(tl.load(counts + my_run), max_len - target).to(tl.int32)
    for first in range(0, length, BLOCK):
        row = first + tl.arange(0, BLOCK)
        tl.store(indices + target + row, source + row, within(row, length, target))
