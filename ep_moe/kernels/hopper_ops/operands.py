"""The producer's loads that several kernels need, and the bias."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ep_moe.kernels.hopper_ops.boxes import BOX, describe_weights, load_box, span
from ep_moe.kernels.hopper_ops.ring import BLOCK_M, Ring, gather

SIXTEEN_BYTES_A_THREAD = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def token_pointers(
    tokens: gl.tensor,
    assignments: gl.tensor,
    start: gl.tensor,
    end: gl.tensor,
    TOP_K: gl.constexpr,
    STRIDE: gl.constexpr,
) -> gl.tuple:
    """The first box's width of a tile's tokens, and which of them exist."""
    row = start + gl.arange(0, BLOCK_M, gl.SliceLayout(1, SIXTEEN_BYTES_A_THREAD))
    token = gl.load(assignments + row, row < end, 0) // TOP_K
    column = gl.arange(0, BOX, gl.SliceLayout(0, SIXTEEN_BYTES_A_THREAD))
    return tokens + token.to(gl.int64)[:, None] * STRIDE + column[None, :], (row < end)[:, None]


@gluon.jit
def gather_tokens(
    ring: Ring, stage: gl.tensor, pointers: gl.tensor, present: gl.tensor, k: gl.tensor, H: gl.constexpr
) -> None:
    if H % BOX != 0:
        present = present & (k + gl.arange(0, BOX, gl.SliceLayout(0, SIXTEEN_BYTES_A_THREAD)) < H)[None, :]
    gather(span(ring.left, 2 * stage, BLOCK_M, BOX), pointers + k, present, ring.full.index(stage))


@gluon.jit
def load_weights(
    ring: Ring,
    stage: gl.tensor,
    w: gl.tensor,
    TRANSPOSED: gl.constexpr,
    expert: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
    FIRST_BOX: gl.constexpr,
    BOXES: gl.constexpr,
) -> None:
    for i in gl.static_range(BOXES):
        at = (expert, k, n + i * BOX) if TRANSPOSED else (expert, n + i * BOX, k)
        load_box(w, at, ring.right.index(4 * stage + FIRST_BOX + i), ring.full.index(stage))


@gluon.jit
def add_bias(block: gl.tensor, bias: gl.tensor, offset: gl.tensor, first: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """Add the columns from `first` on of the row `WIDTH` long at `bias + offset`, if there is a bias."""
    if bias is not None:
        column = first + gl.arange(0, block.shape[1], gl.SliceLayout(0, block.type.layout))
        block += gl.load(bias + offset + column, column < WIDTH, 0.0).to(gl.float32)[None, :]
    return block


def describe_parts(parts: Sequence[Any]) -> tuple[Any, Any, bool] | None:
    """Descriptors of one or two weights, and whether they are transposed; None if packed, or unfit for TMA."""
    _, height, width = parts[0].shape
    if not isinstance(parts[0], Tensor) or height % 8 or width % 8:
        return None
    first = describe_weights(parts[0])
    second = describe_weights(parts[1]) if len(parts) > 1 else (None, first and first[1])
    if first is None or second is None or first[1] != second[1]:
        return None
    return first[0], second[0], first[1]
