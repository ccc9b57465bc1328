"""Shared-memory tiles, and moving them by TMA.

Every TMA copy here moves one box: 64 by 64 16-bit values, with the 128-byte swizzle that `wgmma` reads. Every operand,
whichever way it is oriented, is a run of adjacent boxes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ep_moe.kernels.hopper_ops.compat import barrier, reinterpret, tma_load, tma_store
from ep_moe.kernels.triton_ops.blocks import deinterleave, halves

BOX = gl.constexpr(64)
BOX_BYTES = gl.constexpr(64 * 64 * 2)
BOX_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16))


@gluon.jit
def span(
    boxes: gl.shared_memory_descriptor,
    first: gl.tensor,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    IN_FP8: gl.constexpr = False,
) -> gl.shared_memory_descriptor:
    """Adjacent boxes as one matrix: stacked, or side by side. `first` is a multiple of their number.

    A view may not be larger than its source, so all the boxes are viewed as such matrices, and one is picked.
    """
    DTYPE: gl.constexpr = gl.float8e4nv if IN_FP8 else boxes.dtype
    COUNT: gl.constexpr = ROWS * COLUMNS * DTYPE.primitive_bitwidth // 8 // BOX_BYTES
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, DTYPE.primitive_bitwidth)
    return reinterpret(boxes, DTYPE, [boxes.shape[0] // COUNT, ROWS, COLUMNS], LAYOUT).index(first // COUNT)


@gluon.jit
def load_box(
    source: tma.tensor_descriptor, at: gl.tuple, box: gl.shared_memory_descriptor, arrival: gl.shared_memory_descriptor
) -> None:
    tma_load(source, at, arrival, reinterpret(box, box.dtype, source.block_shape, source.layout))


@gluon.jit
def store_box(target: tma.tensor_descriptor, at: gl.tuple, box: gl.shared_memory_descriptor) -> None:
    tma_store(target, at, reinterpret(box, target.dtype, target.block_shape, target.layout))


@gluon.jit
def store_values(
    target: tma.tensor_descriptor, at: gl.tuple, box: gl.shared_memory_descriptor, values: gl.tensor
) -> None:
    """Send registers out through `box`. Callers alternate between two boxes, so one store may stay in flight."""
    tma.store_wait(1)
    barrier()
    box.store(values)
    fence_async_shared()
    barrier()
    store_box(target, at, box)


@gluon.jit
def cut_into_boxes(block: gl.tensor) -> gl.tuple:
    """The two or four boxes' worth of `block [64, 128 or 256]`, at no cost: each stays in its registers."""
    pieces = halves(block)
    if block.shape[1] > 2 * BOX:
        pieces = halves(pieces[0]) + halves(pieces[1])
    return pieces


@gluon.jit
def pack(block: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Round to 16 bits, two values a register.

    After a plain cast ptxas would postpone the rounding, keep the accumulator alive, and serialise the MMAs.
    """
    even, odd = deinterleave(block)
    CONVERT: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if gl.bfloat16 == DTYPE else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(CONVERT, "=r,f,f", [even, odd], gl.int32, True, 1)


@gluon.jit
def unpack(pairs: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    twice = gl.join(pairs, pairs).reshape(BOX, BOX)
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [twice], gl.int16, True, 2).to(DTYPE, bitcast=True)
