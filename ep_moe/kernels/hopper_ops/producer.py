"""The producer's steps in the mainloop of `ring`: waiting for a free stage, and filling it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ep_moe.kernels.hopper_ops.boxes import BOX, BOX_BYTES, load_box, span
from ep_moe.kernels.hopper_ops.compat import async_load
from ep_moe.kernels.hopper_ops.ring import BLOCK_M, STAGES, Ring, phase

SIXTEEN_BYTES_A_THREAD = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def acquire(ring: Ring, step: gl.tensor, BOXES_BY_TMA: gl.constexpr) -> gl.tuple:
    """Wait for the stage of `step`. Returns it, and the barrier that its loads must signal."""
    stage = step & (STAGES - 1)
    mbarrier.wait(ring.empty.index(stage), phase(step) ^ 1)
    mbarrier.expect(ring.full.index(stage), BOXES_BY_TMA * BOX_BYTES)
    return stage, ring.full.index(stage)


@gluon.jit
def fill_left(ring: Ring, stage: gl.tensor, pointers: gl.tensor, present: gl.tensor) -> None:
    """Fill the stage's left operand with what is `present`, and zeros for the rest."""
    target, full = span(ring.left, 2 * stage, pointers.shape[0], pointers.shape[1]), ring.full.index(stage)
    async_load(target, pointers, present)
    async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def token_pointers(
    x: gl.tensor, assignments: gl.tensor, start: gl.tensor, end: gl.tensor, TOP_K: gl.constexpr, STRIDE: gl.constexpr
) -> gl.tuple:
    """The first box's width of a tile's tokens, and which of them exist. With no `assignments`, `x` is sorted."""
    row = start + gl.arange(0, BLOCK_M, gl.SliceLayout(1, SIXTEEN_BYTES_A_THREAD))
    token = gl.where(row < end, row, 0) if assignments is None else gl.load(assignments + row, row < end, 0) // TOP_K
    column = gl.arange(0, BOX, gl.SliceLayout(0, SIXTEEN_BYTES_A_THREAD))
    return x + token.to(gl.int64)[:, None] * STRIDE + column[None, :], (row < end)[:, None]


@gluon.jit
def gather_tokens(
    ring: Ring, stage: gl.tensor, pointers: gl.tensor, present: gl.tensor, k: gl.tensor, H: gl.constexpr
) -> None:
    if H % BOX != 0:
        present = present & (k + gl.arange(0, BOX, gl.SliceLayout(0, SIXTEEN_BYTES_A_THREAD)) < H)[None, :]
    fill_left(ring, stage, pointers + k, present)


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
    """Fill `BOXES` of the stage's right operand with an expert's weights from row `n` and column `k` on."""
    for i in gl.static_range(BOXES):
        at = (expert, k, n + i * BOX) if TRANSPOSED else (expert, n + i * BOX, k)
        load_box(w, at, ring.right.index(4 * stage + FIRST_BOX + i), ring.full.index(stage))
