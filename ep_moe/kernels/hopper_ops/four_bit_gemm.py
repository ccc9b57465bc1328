"""GEMMs of 4-bit weights for inference, which decode them on their way into the tensor cores.

Only the left operand of `wgmma` can come from registers, so the weights go there, and the result is transposed.

Tile      For each consumer, two strips of 64 weight rows, by 16 to 128 sorted rows, 128 deep a stage.
          A tile of 128 is halved once or twice if its group ends early, since narrower MMAs take less time.
Warps     One warp loads, and a consumer is a warp group that decodes and multiplies. Short groups have one consumer,
          and two or three programs on an SM. Long groups have two, which share the sorted rows. Their tokens are
          gathered by `cp.async`, and four warps load them.
Pipeline  Three or four stages, filled by TMA. The scales come straight from global memory, a stage ahead.

The order within a sum is free. So a thread decodes a block of 32 values of a row in the order that is cheapest,
and `four_bit_rows` puts the rows' columns in that same order.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ep_moe.activation import FusedActivation
from ep_moe.formats import PackedWeight
from ep_moe.kernels.choice import Choice, Tiling
from ep_moe.kernels.choice.tilings import TALL
from ep_moe.kernels.hopper_ops.boxes import BOX, BOX_LAYOUT, load_box
from ep_moe.kernels.hopper_ops.compat import async_load, barrier
from ep_moe.kernels.hopper_ops.consumer import accumulator_layout, zeros
from ep_moe.kernels.hopper_ops.descriptors import describe_codes, describe_sorted, sorted_at
from ep_moe.kernels.hopper_ops.four_bit_codes import (
    coding_of,
    decode,
    locate_terms,
    prepare,
    restore,
    terms_of,
)
from ep_moe.kernels.hopper_ops.four_bit_matvec import matvec
from ep_moe.kernels.hopper_ops.four_bit_rows import STEP, Reordered, await_strips, hand_over, reorder
from ep_moe.kernels.hopper_ops.producer import token_pointers
from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.torch_ops.matmul import await_all_rows
from ep_moe.kernels.triton_ops import runtime
from ep_moe.kernels.triton_ops.activation import activate, constants
from ep_moe.kernels.triton_ops.gemm.tiles import admit_after_gemm, locate_tile
from ep_moe.kernels.triton_ops.mxfp4 import in_turn
from ep_moe.kernels.triton_ops.runtime import await_previous_kernel, prefetch
from ep_moe.kernels.types import Rows, TilePlan, Weight

_REGISTERS_BY_ROWS = {16: 80, 32: 80, 64: 128, 128: 168}  # A thread's cap depends on a tile's sorted rows.
_PROGRAMS_PER_SM = {16: 3, 32: 3, 128: 1}  # Tiles of 64 rows are never persistent.
_TALL = gl.constexpr(TALL)
_CODES = gl.constexpr(gl.NVMMASharedLayout(64, 32))
_OUTPUTS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
# Of a strip's [64, 16] words. A thread has the rows that `wgmma` wants from it, and four words of each.
_WORDS = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0]], [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 16]
    )
)


class _Sizes(NamedTuple):
    experts: int
    height: int  # of each weight
    width: int  # of the output
    depth: int
    stride: int  # from a gate row to the next
    gap: int  # from a gate row to its up row
    apart: int  # from the first strip's output columns to the second's; 0 if they are gate and up
    columns: int  # of a tile, for all its consumers
    column_tiles: int
    block_m: int
    top_k: int  # 0 unless the GEMM gathers its rows


class _Ring(NamedTuple):
    strips: gl.shared_memory_descriptor  # two for each consumer and stage
    boxes: gl.shared_memory_descriptor  # of the sorted rows, two for each stage
    full: gl.shared_memory_descriptor  # a barrier a stage
    empty: gl.shared_memory_descriptor


def gemm(
    choice: Choice,
    plan: TilePlan,
    rows: Rows,
    w: Sequence[Weight],
    bias: Tensor | None,
    activation: FusedActivation | None,
    out: Tensor | None = None,
) -> Tensor:
    """`matmul`, or with an `activation` the first result of `swiglu_matmul`, by either of the 4-bit families."""
    assert isinstance(rows, Tensor)
    await_all_rows(plan)
    form = choice.form
    rows = rows.contiguous()
    if out is None:
        out = rows.new_empty(plan.length, form.intermediate if activation else form.width)
    if choice.family == "hopper 4-bit matvec":
        matvec(choice.tiling, plan, rows, *_first_and_last(w), bias, activation, form.interleaved, out)
    else:
        reordered = reorder(choice.tiling, plan, rows, gather=activation is not None)
        launch(choice.tiling, plan, reordered, w, bias, activation, form.interleaved, out)
    return out


def launch(
    tiling: Tiling,
    plan: TilePlan,
    reordered: Reordered,
    w: Sequence[Weight],
    bias: Tensor | None,
    activation: FusedActivation | None,
    interleaved: bool,
    out: Tensor,
    arrivals: Tensor | None = None,
) -> None:
    """With `arrivals`, the GEMM with an `activation` hands `out` over to the next launch, which has none."""
    rows, are_tokens = reordered
    first, second = _first_and_last(w)
    _, height, depth = first.shape
    is_gated = activation is not None and activation.parts == 2
    width = height * len(w) // 2 if is_gated else height
    stride = 2 if interleaved else 1
    gap = 1 if interleaved else height - width
    apart = 0 if is_gated else 64
    consumers = tiling.warps // 4
    columns = consumers * (64 + apart)
    top_k = plan.grouping.top_k if are_tokens else 0
    sizes = _Sizes(
        plan.experts, height, width, depth, stride, gap, apart, columns, cdiv(width, columns), plan.block_m, top_k
    )
    programs = plan.row_programs * sizes.column_tiles
    if tiling.persistent:
        # A down projection's programs start one by one, as the up projection's end. More of them even that out.
        turns = 2 if activation is None and not plan.spare_sms else 1
        programs = min(programs, turns * _PROGRAMS_PER_SM[tiling.block_m] * (plan.gpu.sms - plan.spare_sms))
    runtime.launch(
        _four_bit_gemm,
        out.device,
        (programs,),
        plan.table,
        rows if are_tokens else describe_sorted(rows, box=(tiling.block_m, BOX.value)),
        plan.grouping.assignments if are_tokens else None,
        describe_codes(first.tensors[0], 0, stride, width),
        describe_codes(second.tensors[0], gap, stride, width),
        *terms_of(first),
        *terms_of(second),
        bias,
        out,
        arrivals,
        constants(activation, rough=True) if activation else None,
        sizes,
        coding_of(first),
        tiling.block_m,
        consumers,
        tiling.stages,
        maxnreg=_REGISTERS_BY_ROWS[tiling.block_m],
    )


def _first_and_last(w: Sequence[Weight]) -> tuple[PackedWeight, PackedWeight]:
    """The gate and the up weight of a pair, or else the one weight twice."""
    first = w[0]
    last = w[-1]
    assert isinstance(first, PackedWeight)
    assert isinstance(last, PackedWeight)
    return first, last


@gluon.jit
def _four_bit_gemm(
    table: gl.tensor,
    rows: gl.tensor,  # from `four_bit_rows`, by TMA if they are sorted
    assignments: gl.tensor,  # None if they are
    first_codes: gl.tensor,  # [E, width, depth / 8] words, by TMA
    second_codes: gl.tensor,
    first_scales: gl.tensor,  # [E, height, groups]
    first_extra: gl.tensor,  # the zero points or the global scales
    second_scales: gl.tensor,
    second_extra: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,  # [A, width], or as `four_bit_rows` has it
    arrivals: gl.tensor,
    ACTIVATION: gl.constexpr,
    SIZES: gl.constexpr,
    CODING: gl.constexpr,
    ROWS: gl.constexpr,
    CONSUMERS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    strips = gl.allocate_shared_memory(gl.int32, [2 * CONSUMERS * STAGES, BOX, 16], _CODES)
    boxes = gl.allocate_shared_memory(out.dtype.element_ty, [2 * STAGES, ROWS, BOX], BOX_LAYOUT)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], hopper.mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], hopper.mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        hopper.mbarrier.init(full.index(stage), count=1 + 128 * (SIZES.top_k > 0))  # TMA, and each `cp.async`
        hopper.mbarrier.init(empty.index(stage), count=CONSUMERS)
    hopper.fence_async_shared()
    ring = _Ring(strips, boxes, full, empty)
    codes = first_codes, second_codes
    scales = first_scales, second_scales
    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (
                    _consume,
                    (ring, table, scales, first_extra, second_extra, bias, out, arrivals, ACTIVATION, SIZES, CODING, 0),
                ),
                (_produce, (ring, table, codes, rows, assignments, arrivals, ACTIVATION, SIZES)),
            ],
            [1],
            [24],  # registers a thread
        )
    else:
        gl.warp_specialize(
            [
                (
                    _consume,
                    (ring, table, scales, first_extra, second_extra, bias, out, arrivals, ACTIVATION, SIZES, CODING, 0),
                ),
                (
                    _consume,
                    (ring, table, scales, first_extra, second_extra, bias, out, arrivals, ACTIVATION, SIZES, CODING, 1),
                ),
                (_produce, (ring, table, codes, rows, assignments, arrivals, ACTIVATION, SIZES)),
            ],
            [4, 4 if SIZES.top_k else 1],
            [224 if SIZES.top_k else 240, 56 if SIZES.top_k else 24],
        )


@gluon.jit
def _produce(
    ring: _Ring,
    table: gl.tensor,
    codes: gl.tuple,
    rows: gl.tensor,
    assignments: gl.tensor,
    arrivals: gl.tensor,
    ACTIVATION: gl.constexpr,
    SIZES: gl.constexpr,
) -> None:
    """`reorder` has waited for all earlier kernels, so only the rows need waiting for."""
    HANDED_OVER: gl.constexpr = arrivals is not None and ACTIVATION is None
    STAGES: gl.constexpr = ring.boxes.shape[0] // 2
    ROWS: gl.constexpr = ring.boxes.shape[1]
    STRIPS: gl.constexpr = ring.strips.shape[0] // STAGES
    CONSUMERS: gl.constexpr = STRIPS // 2
    STEPS: gl.constexpr = (SIZES.depth + STEP - 1) // STEP
    step = 0
    for tile in range(gl.program_id(0), gl.load(table) * SIZES.column_tiles, gl.num_programs(0)):
        expert, tile_start, end, n = _locate(table, tile, SIZES)
        for start in range(tile_start, end, ROWS):
            if assignments is not None:
                tokens, present = token_pointers(rows, assignments, start, end, SIZES.top_k, STEPS * STEP)
            for turn in range(STEPS):
                stage, full, k = step % STAGES, ring.full.index(step % STAGES), STEP * _step_at(turn, SIZES.depth)
                hopper.mbarrier.wait(ring.empty.index(stage), step // STAGES % 2 ^ 1)
                hopper.mbarrier.expect(full, STEP * (STRIPS * BOX // 2 + (0 if SIZES.top_k else 2 * ROWS)))
                for i in gl.static_range(STRIPS):
                    at = expert, n + i // 2 * (BOX + SIZES.apart) + i % 2 * SIZES.apart, k // 8
                    load_box(codes[i % 2], at, ring.strips.index(2 * (i // 2 * STAGES + stage) + i % 2), full)
                if step == 0:
                    if not HANDED_OVER:
                        await_previous_kernel()
                    admit_after_gemm(table, ROWS)
                if HANDED_OVER and turn == 0:  # each consumer of the GEMM before counts, even past the edge
                    await_strips(arrivals, start, (SIZES.depth - 1) // (CONSUMERS * BOX) * CONSUMERS + CONSUMERS)
                for half in gl.static_range(2):
                    box = ring.boxes.index(2 * stage + half)
                    if assignments is None:
                        load_box(rows, sorted_at(start, end, 0, k + half * BOX), box, full)
                    else:
                        async_load(box, tokens + k + half * BOX, present)
                if assignments is not None:
                    hopper.async_copy.mbarrier_arrive(full, increment_count=False)
                step += 1
    await_previous_kernel()  # even with no tile, since the next kernel waits for this one alone


@gluon.jit
def _consume(
    ring: _Ring,
    table: gl.tensor,
    scales: gl.tuple,
    first_extra: gl.tensor,
    second_extra: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    arrivals: gl.tensor,
    ACTIVATION: gl.constexpr,
    SIZES: gl.constexpr,
    CODING: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = ring.boxes.shape[1]
    step = 0
    for tile in range(gl.program_id(0), gl.load(table) * SIZES.column_tiles, gl.num_programs(0)):
        expert, tile_start, end, n = _locate(table, tile, SIZES)
        n += CONSUMER * (BOX + SIZES.apart)
        first_terms = _locate_terms(scales[0], first_extra, expert, n, 0, SIZES, CODING)
        second_terms = _locate_terms(scales[1], second_extra, expert, n, 1, SIZES, CODING)
        for start in range(tile_start, end, ROWS):
            at = expert, start, end, n
            halvings = (end - start <= ROWS // 2).to(gl.int32) + (end - start <= ROWS // 4).to(gl.int32)
            for i in gl.static_range(3 if ROWS == _TALL else 1):
                if ROWS < _TALL or halvings == i:
                    sums = _multiply(ring, (first_terms, second_terms), step, ROWS >> i, SIZES, CODING, CONSUMER)
                    _epilogue(sums, at, first_extra, second_extra, bias, out, arrivals, ACTIVATION, SIZES, CODING)
            step += (SIZES.depth + STEP - 1) // STEP


@gluon.jit
def _epilogue(
    sums: gl.tuple,
    at: gl.tuple,
    first_extra: gl.tensor,
    second_extra: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    arrivals: gl.tensor,
    ACTIVATION: gl.constexpr,
    SIZES: gl.constexpr,
    CODING: gl.constexpr,
) -> None:
    GATED: gl.constexpr = SIZES.apart == 0
    first, second = sums
    SUMS: gl.constexpr = first.type.layout
    expert, start, end, n = at
    first_lines = _lines(n, SUMS, SIZES)
    second_lines = _lines(n + SIZES.apart, SUMS, SIZES)
    first = restore(first, first_extra, expert, first_lines, SIZES.height, CODING)
    second = restore(second, second_extra, expert, SIZES.gap + second_lines, SIZES.height, CODING)
    if bias is not None:
        UP: gl.constexpr = 0 if not GATED else 1 if SIZES.stride == 2 else SIZES.width
        biases = bias + expert * SIZES.width * (2 if GATED else 1)
        first += gl.load(biases + first_lines).to(gl.float32)
        second += gl.load(biases + UP + second_lines).to(gl.float32)
    if not GATED:
        if ACTIVATION is not None:
            first = activate(first, first, ACTIVATION)
            second = activate(second, second, ACTIVATION)
        _store(out, second, (start, end, n + BOX), SIZES.width)
        _store(out, first, (start, end, n), SIZES.width)
    elif arrivals is None:
        _store(out, activate(first, second, ACTIVATION), (start, end, n), SIZES.width)
    else:
        hand_over(out, arrivals, activate(first, second, ACTIVATION), (start, end, n), SIZES.width)


@gluon.jit
def _locate(table: gl.tensor, tile: gl.tensor, SIZES: gl.constexpr) -> gl.tuple:
    """The tile's expert, its first row and its end, and its first output column."""
    if SIZES.block_m == _TALL:
        tile = _shift(tile, gl.load(table) * SIZES.column_tiles)
    expert, start, end, column_tile = locate_tile(table, tile, SIZES.experts, SIZES.column_tiles, SIZES.block_m)
    return expert, start, gl.minimum(end, start + SIZES.block_m), column_tile * SIZES.columns


@gluon.jit
def _shift(tile: gl.tensor, tiles: gl.tensor) -> gl.tensor:
    """Halved tiles recur with a short period. So each whole lap shifts by one, or some programs would get them all."""
    programs = gl.num_programs(0)
    lap = tile // programs
    first = lap * programs
    return gl.where(first + programs <= tiles, first + (tile + lap) % programs, tile)


@gluon.jit
def _lines(n: gl.tensor, LAYOUT: gl.constexpr, SIZES: gl.constexpr) -> gl.tensor:
    """A strip's rows of the weight, `[64, 1]`, counted from the first of their kind. Past the edge the last repeats."""
    return SIZES.stride * gl.minimum(n + gl.arange(0, BOX, gl.SliceLayout(1, LAYOUT)), SIZES.width - 1)[:, None]


@gluon.jit
def _locate_terms(
    scales: gl.tensor,
    extra: gl.tensor,
    expert: gl.tensor,
    n: gl.tensor,
    STRIP: gl.constexpr,
    SIZES: gl.constexpr,
    CODING: gl.constexpr,
) -> gl.tuple:
    """Pointers to a strip's. A stage is shorter than a trip to memory, so L2 gets short rows of them now."""
    lines = expert * SIZES.height + STRIP * SIZES.gap + _lines(n + STRIP * SIZES.apart, _WORDS, SIZES)
    terms = locate_terms(scales, extra, lines.to(gl.int64) * CODING.groups, CODING)
    for i in gl.static_range(len(terms)):
        _prefetch_rows(terms[i], CODING.groups)
    return terms


@gluon.jit
def _prefetch_rows(pointers: gl.tensor, LENGTH: gl.constexpr) -> None:
    """The four threads of a row each take a sector. Asking for longer rows would hold up the first loads."""
    SECTOR: gl.constexpr = 256 // pointers.dtype.element_ty.primitive_bitwidth
    if LENGTH <= 4 * SECTOR:
        prefetch(pointers + gl.minimum(SECTOR * (_words() // 4), LENGTH - 1))


@gluon.jit
def _multiply(
    ring: _Ring,
    terms: gl.tuple,
    first_step: gl.tensor,
    ROWS: gl.constexpr,
    SIZES: gl.constexpr,
    CODING: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> gl.tuple:
    """Each strip's `[64, ROWS]` sums, for the tile's first `ROWS` rows.

    An MMA takes half a step of one strip, and runs while the next is decoded. ptxas serialises MMAs that read registers
    unless all have ended when a loop repeats. So a step ends by decoding the next one's first operand.
    """
    IS_SHORT: gl.constexpr = ring.boxes.shape[1] <= 32
    STEPS: gl.constexpr = (SIZES.depth + STEP - 1) // STEP
    first = zeros(ROWS)
    second = zeros(ROWS)
    ahead = _load_terms(terms, 0, SIZES.depth, CODING)
    words, prepared = _receive(ring, first_step, True, ahead, SIZES, CODING, CONSUMER)
    left = _decode(words[0], prepared[0], 0, ROWS, CODING)
    for i in range(STEPS):
        step = first_step + i
        ahead = _load_terms(terms, i + 1, SIZES.depth, CODING)
        first = _add_product(ring, step, 0, left, first)
        second = _add_product(ring, step, 0, _decode(words[1], prepared[1], 0, ROWS, CODING), second)
        first = _add_product(ring, step, 1, _decode(words[0], prepared[0], 1, ROWS, CODING), first)
        second = _add_product(ring, step, 1, _decode(words[1], prepared[1], 1, ROWS, CODING), second)
        if IS_SHORT:  # Short tiles are bound by the memory, so they hand the stage back at once.
            first, second = _finish(ring, step, first, second)
        words, prepared = _receive(ring, step + 1, i + 1 < STEPS, ahead, SIZES, CODING, CONSUMER)
        left = _decode(words[0], prepared[0], 0, ROWS, CODING)
        if not IS_SHORT:
            first, second = _finish(ring, step, first, second)
    return first, second


@gluon.jit
def _receive(
    ring: _Ring,
    step: gl.tensor,
    is_due: gl.tensor,
    terms: gl.tuple,
    SIZES: gl.constexpr,
    CODING: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> gl.tuple:
    """Both strips' words and their prepared `terms`. The words are undefined unless the step `is_due`."""
    STAGES: gl.constexpr = ring.boxes.shape[0] // 2
    stage = step % STAGES
    hopper.mbarrier.wait(ring.full.index(stage), step // STAGES % 2, pred=is_due)
    if SIZES.top_k:
        hopper.fence_async_shared()
    words = [ring.strips.index(2 * (CONSUMER * STAGES + stage) + strip).load(_WORDS) for strip in (0, 1)]
    return words, [prepare(of_strip, CODING) for of_strip in terms]


@gluon.jit
def _add_product(ring: _Ring, step: gl.tensor, HALF: gl.constexpr, left: gl.tensor, sums: gl.tensor) -> gl.tensor:
    """Start an MMA, and wait for the one before."""
    STAGES: gl.constexpr = ring.boxes.shape[0] // 2
    right = ring.boxes.index(2 * (step % STAGES) + HALF).slice(0, sums.shape[1]).permute((1, 0))
    return hopper.warpgroup_mma_wait(1, [hopper.warpgroup_mma(left, right, sums, is_async=True)])


@gluon.jit
def _finish(ring: _Ring, step: gl.tensor, first: gl.tensor, second: gl.tensor) -> gl.tuple:
    """Wait for a step's last MMA, and hand its stage back."""
    STAGES: gl.constexpr = ring.boxes.shape[0] // 2
    first, second = hopper.warpgroup_mma_wait(0, [first, second])
    barrier()  # one thread signals for all four warps
    hopper.mbarrier.arrive(ring.empty.index(step % STAGES))
    return first, second


@gluon.jit
def _decode(
    words: gl.tensor, terms: gl.tuple, HALF: gl.constexpr, ROWS: gl.constexpr, CODING: gl.constexpr
) -> gl.tensor:
    pairs = decode(_half_of(words, HALF), [_half_of(term, HALF) for term in terms], CODING)
    values = in_turn(pairs).reshape(BOX, 4, 8, 2).permute(0, 2, 1, 3).reshape(BOX, BOX)
    return gl.convert_layout(values, gl.DotOperandLayout(0, accumulator_layout(ROWS), 2), True)


@gluon.jit
def _half_of(words: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """The first or the last two words of each block."""
    return gl.split(words.reshape(BOX, 4, 2, 2).permute(0, 1, 3, 2))[HALF]


@gluon.jit
def _step_at(turn: gl.tensor, DEPTH: gl.constexpr) -> gl.tensor:
    """If a row's codes end in the cache line where the next row's begin, take both ends first, and read it once."""
    if DEPTH % 256:
        turn = gl.where(turn % 2 == 0, turn // 2, (DEPTH - 1) // STEP - turn // 2)
    return turn


@gluon.jit
def _words() -> gl.tensor:
    """Each word's place within a step."""
    return gl.arange(0, 16, gl.SliceLayout(0, _WORDS))[None, :]


@gluon.jit
def _load_terms(terms: gl.tuple, turn: gl.tensor, DEPTH: gl.constexpr, CODING: gl.constexpr) -> gl.tuple:
    """Each word's, for both strips. Past the depth, where the sorted rows are zero, the last repeats."""
    step = _step_at(turn, DEPTH)
    if 16 % CODING.words_per_group == 0:  # In this form the compiler sees which words share a load.
        groups = 16 // CODING.words_per_group * step + _words() // CODING.words_per_group
    else:
        groups = (16 * step + _words()) // CODING.words_per_group
    groups = gl.minimum(groups, CODING.groups - 1)
    # The next steps read the same cache lines, so L1 should keep them.
    first = [gl.load(term + groups, eviction_policy="evict_last") for term in terms[0]]
    second = [gl.load(term + groups, eviction_policy="evict_last") for term in terms[1]]
    return first, second


@gluon.jit
def _store(out: gl.tensor, transposed: gl.tensor, at: gl.tuple, WIDTH: gl.constexpr) -> None:
    start, end, n = at
    values = gl.convert_layout(transposed.to(out.dtype.element_ty).permute(1, 0), _OUTPUTS)
    row = start + gl.arange(0, values.shape[0], gl.SliceLayout(1, _OUTPUTS))[:, None]
    column = n + gl.arange(0, BOX, gl.SliceLayout(0, _OUTPUTS))[None, :]
    gl.store(out + row.to(gl.int64) * WIDTH + column, values, (row < end) & (column < WIDTH))
