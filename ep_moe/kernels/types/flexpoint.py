"""The scaling of the standalone SwiGLU."""

from typing import NamedTuple

from torch import Tensor

# The stride is even, so that every element's multiplier `index * stride + 1` is odd.
CHECKSUM_STRIDE = 0x3C6EF372


class Flexpoint(NamedTuple):
    """The options of the standalone SwiGLU. Each tensor has one element; `ep_moe.swiglu` explains them."""

    row_count: Tensor | None = None
    input_scale: Tensor | None = None
    expected_scale: Tensor | None = None
    actual_scale: Tensor | None = None
    checksum: Tensor | None = None
    saturate: bool = False
