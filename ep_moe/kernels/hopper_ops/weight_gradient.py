"""The gradient of an expert's weights: a GEMM that sums over the expert's rows.

Tile       128 columns of the tokens by 256 of the sorted rows (128 if they are no wider), 64 rows a stage, as in
           `ring`. The busiest experts come first, since their sums are the longest.
Producer   Loads the sorted rows by TMA, and gathers the tokens by `cp.async`. Gathering costs more, so the tokens are
           the narrow, left operand. In fp8, a pass before has gathered and transposed both, and TMA loads them.
Consumers  Store each tile during the next one's mainloop, transposed if the weights are.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ep_moe.kernels.choice import choose_gemm
from ep_moe.kernels.hopper_ops import fp8_gemm
from ep_moe.kernels.hopper_ops.boxes import BOX, load_box
from ep_moe.kernels.hopper_ops.consumer import finish, multiply, store_all, zeros
from ep_moe.kernels.hopper_ops.descriptors import describe_matrices, describe_sorted, describe_weight, sorted_at
from ep_moe.kernels.hopper_ops.producer import SIXTEEN_BYTES_A_THREAD, acquire, fill_left, load_weights
from ep_moe.kernels.hopper_ops.ring import BLOCK_M, Ring, launch_persistent, operands_of, run
from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.triton_ops.blocks import suits_tma
from ep_moe.kernels.triton_ops.gemm.fp8_weight_gradient import first_block, quantize_columns
from ep_moe.kernels.triton_ops.gemm.tiles import locate_weight_tile
from ep_moe.kernels.triton_ops.gemm.weight_gradient import launch_weight_gradient
from ep_moe.kernels.types import Fp8Rows, Rows, SortedRows, TilePlan


def weight_gradient(
    plan: TilePlan, sorted_rows: SortedRows, token_rows: Rows, out: Tensor, gather: bool = True
) -> None:
    is_readable = not isinstance(sorted_rows, Tensor) or suits_tma(sorted_rows)
    choice = choose_gemm("weight_gradient", plan, token_rows, (out,), hopper=True, others_aligned=is_readable)
    if choice.family == "triton":
        launch_weight_gradient(choice, plan, sorted_rows, token_rows, out, gather)
        return
    if not gather:
        plan = plan.of_sorted_rows()

    operands: tuple[object, ...]
    if isinstance(token_rows, Fp8Rows):
        left = quantize_columns(plan, token_rows)
        right = quantize_columns(plan, sorted_rows)
        left_codes = describe_matrices(left.codes.view(out.dtype))
        right_codes = describe_matrices(right.codes.view(out.dtype))
        operands = left_codes, right_codes, left.scales, right.scales, left.codes.shape[0]
    else:
        assert isinstance(sorted_rows, Tensor)
        operands = token_rows.contiguous(), describe_sorted(sorted_rows), None, None, 0
    target, _ = describe_weight(choice, (out,), 0)
    _, width, hidden = choice.form.weights[0].shape
    # The kernel's tiles are those of the transpose of `out`.
    transposed = not choice.views[0].transposed
    launch_persistent(
        _weight_gradient,
        plan,
        plan.grouping.assignments,
        *operands,
        target,
        transposed,
        plan.grouping.top_k,
        hidden,
        width,
        cdiv(hidden, choice.tiling.block_m),
        choice.tiling.block_n,
    )


@gluon.jit(do_not_specialize=["blocks"])
def _weight_gradient(
    preferred: gl.tensor,
    table: gl.tensor,
    EXPERTS: gl.constexpr,
    assignments: gl.tensor,
    tokens: gl.tensor,  # [T, H]
    sorted_rows: gl.tensor,  # [A, WIDTH], by TMA
    token_scales: gl.tensor,  # None, unless both are `Fp8Columns`
    sorted_scales: gl.tensor,
    blocks: gl.tensor,
    out: gl.tensor,  # [E, H, WIDTH], by TMA
    TRANSPOSED: gl.constexpr,  # as it is stored
    TOP_K: gl.constexpr,
    H: gl.constexpr,
    WIDTH: gl.constexpr,
    ROW_TILES: gl.constexpr,
    BLOCK_N: gl.constexpr,
) -> None:
    IN_FP8: gl.constexpr = token_scales is not None
    run(
        preferred, table, EXPERTS, (WIDTH + BLOCK_N - 1) // BLOCK_N, _produce_fp8 if IN_FP8 else _produce,
        _consume_fp8 if IN_FP8 else _consume, out.dtype, not IN_FP8,
        _Operands(assignments, tokens, sorted_rows, token_scales, sorted_scales, blocks, out, TRANSPOSED, TOP_K, H,
                  WIDTH, ROW_TILES, BLOCK_N),
        IN_FP8,
    )  # fmt: skip


_Operands = operands_of(_weight_gradient)


@gluon.jit
def _my_turns(ring: Ring, op: gl.tuple) -> gl.tensor:
    TILES: gl.constexpr = ring.EXPERTS * op.ROW_TILES * ring.COLUMN_TILES
    whole = TILES // gl.num_programs(0)
    return whole + (_my_tile(ring, whole) < TILES).to(gl.int32)


@gluon.jit
def _my_tile(ring: Ring, turn: gl.tensor) -> gl.tensor:
    """Later tiles are cheaper, so each round hands them out in the opposite order, which evens out the load."""
    me, programs = ring.program, gl.num_programs(0)
    return turn * programs + gl.where(turn % 2 == 0, me, programs - 1 - me)


@gluon.jit
def _locate(ring: Ring, op: gl.tuple, turn: gl.tensor) -> gl.tuple:
    """The expert, its rows, the steps they take (an idle expert sums zeros), and the tile's corner."""
    tile = _my_tile(ring, turn)
    expert, start, end, row_tile, column_tile = locate_weight_tile(ring.table, tile, op.ROW_TILES, ring.COLUMN_TILES)
    steps = gl.maximum(gl.cdiv(end - start, BOX if op.token_scales is None else 2 * BOX), 1)
    return expert, start, end, steps, row_tile * BLOCK_M, column_tile * op.BLOCK_N


@gluon.jit
def _produce(ring: Ring, op: gl.tuple) -> None:
    lane = gl.arange(0, BOX, gl.SliceLayout(1, SIXTEEN_BYTES_A_THREAD))
    step = 0
    for turn in range(_my_turns(ring, op)):
        _, start, end, steps, m, n = _locate(ring, op, turn)
        column = (m + gl.arange(0, BLOCK_M, gl.SliceLayout(0, SIXTEEN_BYTES_A_THREAD)))[None, :]
        assignment = gl.load(op.assignments + start + lane, start + lane < end, 0)
        for row in range(start, start + steps * BOX, BOX):
            next_assignment = gl.load(op.assignments + row + BOX + lane, row + BOX + lane < end, 0)
            stage, full = acquire(ring, step, op.BLOCK_N // BOX)
            for box in gl.static_range(op.BLOCK_N // BOX):
                load_box(op.sorted_rows, sorted_at(row, end, 0, n + box * BOX), ring.right.index(4 * stage + box), full)
            pointers = op.tokens + (assignment // op.TOP_K).to(gl.int64)[:, None] * op.H + column
            fill_left(ring, stage, pointers, (row + lane < end)[:, None] & (column < op.H))
            assignment = next_assignment
            step += 1


@gluon.jit
def _consume(ring: Ring, op: gl.tuple) -> None:
    done = finish(zeros(op.BLOCK_N), op.out.dtype)
    step, done_expert, done_m, done_n = 0, ring.EXPERTS, 0, 0  # an expert past the last: nothing to store yet
    for turn in range(_my_turns(ring, op)):
        expert, _, _, steps, m, n = _locate(ring, op, turn)
        places = _places(done_expert, done_m, done_n, op.TRANSPOSED)
        total = multiply(ring, step, steps, op.BLOCK_N, (True, False), op.out, done, places, op.TRANSPOSED)
        done, done_expert, done_m, done_n = finish(total, op.out.dtype), expert, m + ring.HALF * BOX, n
        step += steps
    store_all(ring, op.out, done, _places(done_expert, done_m, done_n, op.TRANSPOSED), op.TRANSPOSED)


@gluon.jit
def _produce_fp8(ring: Ring, op: gl.tuple) -> None:
    step = 0
    for turn in range(_my_turns(ring, op)):
        expert, start, _, steps, m, n = _locate(ring, op, turn)
        of_tokens = op.token_scales + (m + gl.arange(0, BLOCK_M, fp8_gemm.ONE_A_THREAD)) // BLOCK_M * op.blocks
        of_halves = fp8_gemm.scales_of_halves(op.sorted_scales, 0, n, op.WIDTH, op.blocks)
        for block in range(first_block(expert, start), first_block(expert, start) + steps):
            stage, full = acquire(ring, step, 6)
            load_weights(ring, stage, op.sorted_rows, False, block, n, 0, 0, 4)
            for half in gl.static_range(2):
                load_box(op.tokens, (block, m + half * BOX, 0), ring.left.index(2 * stage + half), full)
            fp8_gemm.load_scales(ring, step, of_tokens, of_halves, block)
            step += 1


@gluon.jit
def _consume_fp8(ring: Ring, op: gl.tuple) -> None:
    step = 0
    for turn in range(_my_turns(ring, op)):
        expert, start, end, steps, m, n = _locate(ring, op, turn)
        first, second = fp8_gemm.multiply_fp8(ring, step, steps)
        pieces = finish(first, op.out.dtype) + finish(second, op.out.dtype)
        pieces = [gl.where(start < end, piece, 0) for piece in pieces]  # an idle expert's block may be unwritten
        store_all(ring, op.out, pieces, _places(expert, m + ring.HALF * BOX, n, op.TRANSPOSED), op.TRANSPOSED)
        step += steps


@gluon.jit
def _places(expert: gl.tensor, m: gl.tensor, n: gl.tensor, TRANSPOSED: gl.constexpr) -> gl.tuple:
    return [(expert, n + i * BOX, m) if TRANSPOSED else (expert, m, n + i * BOX) for i in (0, 1, 2, 3)]
