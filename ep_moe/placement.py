"""Which rank holds which experts."""


def expert_block(num_experts: int, rank: int, world_size: int) -> range:
    """The contiguous block of experts on `rank`. If the split is uneven, the first ranks hold one more."""
    share, extra = divmod(num_experts, world_size)
    start = rank * share + min(rank, extra)
    return range(start, start + share + (rank < extra))
