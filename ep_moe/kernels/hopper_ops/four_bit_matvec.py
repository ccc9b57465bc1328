"""GEMMs of 4-bit weights with fewer rows than experts, where `four_bit_gemm`'s large tiles would leave SMs idle.

Tile      Two strips of 16 weight rows, by 8 tokens, with `mma.sync`.
Warps     Two to eight, all alike. They split the depth, and synchronise only to add up their sums.
Pipeline  None: operands go straight from global memory into registers.

The order within a sum is free. So a thread decodes a block of 32 values of a row in the order that is cheapest,
and loads the tokens' columns in that same order.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ep_moe.activation import FusedActivation
from ep_moe.formats import PackedWeight
from ep_moe.kernels.choice import Tiling
from ep_moe.kernels.hopper_ops.four_bit_codes import coding_of, decode, locate_terms, prepare, restore, terms_of
from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.triton_ops import runtime
from ep_moe.kernels.triton_ops.activation import activate, constants
from ep_moe.kernels.triton_ops.gemm.tiles import locate_tile
from ep_moe.kernels.triton_ops.mxfp4 import BLOCK, in_turn
from ep_moe.kernels.triton_ops.runtime import follow_previous_kernel
from ep_moe.kernels.types import TilePlan

# With these caps an SM holds 20 to 24 warps, whose loads keep the memory busy. Lower caps make the loop spill.
_MOST_REGISTERS = {"mxfp4": 80, "int4": 88, "nvfp4": 96}
_BLOCK_M = gl.constexpr(16)
_TOKENS = gl.constexpr(8)
_STRIP = gl.constexpr(16)


def matvec(
    tiling: Tiling,
    plan: TilePlan,
    rows: Tensor,
    first: PackedWeight,
    second: PackedWeight,
    bias: Tensor | None,
    activation: FusedActivation | None,
    interleaved: bool,
    out: Tensor,
) -> None:
    """Fill `out` as `four_bit_gemm.gemm` does. The two weights are the same one, unless they are gate and up."""
    _, height, depth = first.shape
    width = out.shape[1]
    columns = _STRIP.value if activation and activation.parts == 2 else 2 * _STRIP.value
    assignments = plan.grouping.assignments if activation else None
    runtime.launch(
        _four_bit_matvec,
        out.device,
        (plan.row_programs * cdiv(width, columns),),
        plan.table,
        plan.experts,
        assignments,
        plan.grouping.top_k,
        rows,
        first.tensors[0],
        *terms_of(first),
        second.tensors[0],
        *terms_of(second),
        bias,
        out,
        constants(activation) if activation else None,
        interleaved,
        height,
        width,
        depth,
        columns,
        coding_of(first),
        num_warps=tiling.warps,
        maxnreg=_MOST_REGISTERS[first.format.name],
    )


@gluon.jit
def _four_bit_matvec(
    table: gl.tensor,
    EXPERTS: gl.constexpr,
    assignments: gl.tensor,
    TOP_K: gl.constexpr,
    rows: gl.tensor,
    first_codes: gl.tensor,
    first_scales: gl.tensor,
    first_extra: gl.tensor,
    second_codes: gl.tensor,
    second_scales: gl.tensor,
    second_extra: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    ACTIVATION: gl.constexpr,
    INTERLEAVED: gl.constexpr,
    HEIGHT: gl.constexpr,
    WIDTH: gl.constexpr,
    DEPTH: gl.constexpr,
    COLUMNS: gl.constexpr,
    CODING: gl.constexpr,
) -> None:
    """With a gated `ACTIVATION`, the strips are gate and up rows. Otherwise one follows the other.

    Past every edge the last index repeats, which is cheaper than a mask.
    """
    COLUMN_TILES: gl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    STEP: gl.constexpr = 2 if INTERLEAVED else 1
    GATED: gl.constexpr = COLUMNS == _STRIP
    GAP: gl.constexpr = _STRIP if not GATED else 1 if INTERLEAVED else HEIGHT - WIDTH
    SECOND_END: gl.constexpr = WIDTH if GATED else WIDTH - _STRIP
    follow_previous_kernel()
    for tile in range(gl.program_id(0), gl.load(table) * COLUMN_TILES, gl.num_programs(0)):
        expert, tile_start, end, column_tile = locate_tile(table, tile, EXPERTS, COLUMN_TILES, _BLOCK_M)
        line = STEP * (column_tile * COLUMNS + _along(1, _STRIP))
        first_strip = _strip(first_codes, first_scales, first_extra, expert, line, HEIGHT, DEPTH, CODING)
        second_strip = _strip(second_codes, second_scales, second_extra, expert, line + GAP, HEIGHT, DEPTH, CODING)
        for start in range(tile_start, gl.minimum(tile_start + _BLOCK_M, end), _TOKENS):
            token = gl.minimum(start + _along(1, _TOKENS), end - 1)
            if assignments is not None:
                token = gl.load(assignments + token) // TOP_K
            tokens = _words(rows + token.to(gl.int64) * DEPTH)
            first, second = _multiply(first_strip, second_strip, tokens, DEPTH, CODING)

            n = column_tile * COLUMNS + gl.arange(0, _STRIP, gl.SliceLayout(1, first.type.layout))[:, None]
            row = start + gl.arange(0, _TOKENS, gl.SliceLayout(0, first.type.layout))[None, :]
            first_line = gl.minimum(STEP * n, HEIGHT - 1)
            second_line = gl.minimum(STEP * n + GAP, HEIGHT - 1)
            first = restore(first, first_extra, expert, first_line, HEIGHT, CODING)
            second = restore(second, second_extra, expert, second_line, HEIGHT, CODING)
            if bias is not None:
                biases = bias + expert * (2 * WIDTH if GATED else WIDTH) + STEP * n
                first += gl.load(biases, n < WIDTH, 0.0).to(gl.float32)
                second += gl.load(biases + (WIDTH if GAP == 0 else GAP), n < SECOND_END, 0.0).to(gl.float32)
            target = out + row.to(gl.int64) * WIDTH + n
            if GATED:
                first = activate(first, second, ACTIVATION)
            else:
                if ACTIVATION is not None:
                    first = activate(first, first, ACTIVATION)
                    second = activate(second, second, ACTIVATION)
                gl.store(target + _STRIP, second, (row < end) & (n < SECOND_END))
            gl.store(target, first, (row < end) & (n < WIDTH))


@gluon.jit
def _strip(
    codes: gl.tensor,
    scales: gl.tensor,
    extra: gl.tensor,
    expert: gl.tensor,
    line: gl.tensor,
    HEIGHT: gl.constexpr,
    DEPTH: gl.constexpr,
    CODING: gl.constexpr,
) -> gl.tuple:
    """Pointers to its words, and to its terms."""
    BLOCKS: gl.constexpr = DEPTH // BLOCK
    line = gl.minimum(line, HEIGHT - 1)
    first_block = expert.to(gl.int64) * HEIGHT * BLOCKS + line * BLOCKS
    first_group = expert.to(gl.int64) * HEIGHT * CODING.groups + line * CODING.groups
    return _words(codes + 16 * first_block), locate_terms(scales, extra, first_group, CODING)


@gluon.jit
def _multiply(
    first_strip: gl.tuple, second_strip: gl.tuple, tokens: gl.tensor, DEPTH: gl.constexpr, CODING: gl.constexpr
) -> gl.tuple:
    """Each strip's `[_STRIP, _TOKENS]` sums."""
    WARPS: gl.constexpr = gl.num_warps()
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    first = gl.zeros([WARPS, _STRIP, _TOKENS], gl.float32, SUMS)
    second, mine = first, 4 * _along(0, WARPS) + _along(2, 4)
    for done in range(0, DEPTH // BLOCK, 4 * WARPS):
        block, within = gl.minimum(done + mine, DEPTH // BLOCK - 1), done + mine < DEPTH // BLOCK
        one = _load_block(*first_strip, block, CODING)
        other = _load_block(*second_strip, block, CODING)
        columns = _load_columns(tokens + 16 * block, SUMS)
        first = mma_v2(_decode(*one, within, CODING, SUMS), columns, first)
        second = mma_v2(_decode(*other, within, CODING, SUMS), columns, second)
    WARPS_IN_REGISTERS: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1, 2], [1, 16, 2, 1], [1, 1, WARPS, 1], [3, 1, 2, 0])
    return gl.split(gl.sum(gl.convert_layout(gl.join(first, second), WARPS_IN_REGISTERS), 0))


@gluon.jit
def _load_block(words: gl.tensor, terms: gl.tuple, block: gl.tensor, CODING: gl.constexpr) -> gl.tuple:
    if CODING.words_per_group % 4 == 0:  # The whole block is in one group.
        group = block // (CODING.words_per_group // 4)
    else:
        group = (4 * block + _along(3, 4)) // CODING.words_per_group
    return gl.load(words + 4 * block, eviction_policy="evict_first"), [gl.load(term + group) for term in terms]


@gluon.jit
def _decode(
    words: gl.tensor, terms: gl.tuple, within: gl.tensor, CODING: gl.constexpr, SUMS: gl.constexpr
) -> gl.tensor:
    prepared = [gl.where(within, term, 0) for term in prepare(terms, CODING)]
    values = in_turn(decode(words, prepared, CODING))
    values = values.reshape(words.shape[0], _STRIP, 4, 16, 2).permute(0, 1, 3, 2, 4)
    return gl.convert_layout(values.reshape(words.shape[0], _STRIP, 128), gl.DotOperandLayout(0, SUMS, 2), True)


@gluon.jit
def _load_columns(words: gl.tensor, SUMS: gl.constexpr) -> gl.tensor:
    values = in_turn([gl.load(words + 4 * i) for i in (0, 1, 2, 3)])
    # The last four axes are a column's bits: 4, 2, 16 and 8 together, and 1.
    values = values.reshape(words.shape[0], _TOKENS, 4, 2, 2, 4, 2).permute(0, 5, 4, 6, 2, 3, 1)
    return gl.convert_layout(values.reshape(words.shape[0], 128, _TOKENS), gl.DotOperandLayout(1, SUMS, 2), True)


@gluon.jit
def _words(pointers: gl.tensor) -> gl.tensor:
    return pointers.to(gl.pointer_type(gl.int32)) + _along(3, 4)


@gluon.jit
def _along(AXIS: gl.constexpr, SIZE: gl.constexpr) -> gl.tensor:
    """An index along one of the four axes of all loads: warp, row, block, and word."""
    index = gl.arange(0, SIZE, _axis_layout(AXIS, gl.num_warps()))
    for other in gl.static_range(4):
        if other != AXIS:
            index = gl.expand_dims(index, other)
    return index


@gluon.constexpr_function
def _axis_layout(axis: int, warps: int) -> gl.SliceLayout:
    layout = gl.BlockedLayout([1, 1, 1, 4], [1, 8, 4, 1], [warps, 1, 1, 1], [3, 2, 1, 0])
    for other in (3, 2, 1, 0):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout
