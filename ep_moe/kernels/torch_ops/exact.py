"""A matrix product in which a row's bits do not depend on the other rows, whichever BLAS or thread count makes it.

Each row of both operands is cut into slices of small integers, times a power of two. A product of two slices is exact
in fp64, so the order of its sum cannot matter (Ozaki's scheme). The slices' products are then added in a fixed order.
"""

import math

import torch
from torch import Tensor

from ep_moe.kernels.types import accumulator_dtype

_SPARE_BITS = 8  # The slices keep this many more bits of a row's largest value than its dtype has.


def invariant_linear(x: Tensor, w: Tensor) -> Tensor:
    """`x [T, depth]` times `w [N, depth]` transposed, in the accumulator's dtype."""
    bits = (53 - (x.shape[1] - 1).bit_length()) // 2
    count = math.ceil((_SPARE_BITS - math.log2(torch.finfo(x.dtype).eps)) / bits)
    of_x, x_unit = _slices(x, bits, count)
    of_w, w_unit = _slices(w, bits, count)
    total = x_unit.new_zeros(())
    for level in reversed(range(count)):
        total = total * 2.0**-bits + sum(of_x[i] @ of_w[level - i].T for i in range(level + 1))
    return (total * x_unit * w_unit.T).to(accumulator_dtype(x.dtype))


def _slices(matrix: Tensor, bits: int, count: int) -> tuple[list[Tensor], Tensor]:
    """Integers up to `2**bits`, and for each row what one of the first slice is worth."""
    peak = matrix.abs().amax(1, keepdim=True).double().clamp(min=2.0**-900)
    unit = peak / peak.frexp().mantissa * 2.0**-bits
    rest = matrix / unit
    slices = [rest.round()]
    for _ in range(count - 1):
        rest = (rest - slices[-1]) * 2.0**bits
        slices.append(rest.round())
    return slices, unit
