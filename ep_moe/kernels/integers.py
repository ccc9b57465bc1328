"""Arithmetic on sizes. Triton has both helpers, but its own cost microseconds per call on the host."""

import functools


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


@functools.lru_cache(maxsize=1024)
def power_of_two(size: int) -> int:
    """The smallest power of two that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()
