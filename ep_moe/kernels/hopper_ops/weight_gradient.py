"""The gradient of an expert's weights: a GEMM that sums over the expert's rows.

Tile       128 columns of the tokens by 256 of the sorted rows (128 if they are no wider), 64 rows a stage, as in
           `ring`. The busiest experts come first, since their sums are the longest.
Producer   Loads the sorted rows by TMA, and gathers the tokens by `cp.async`. Gathering costs more, so the tokens are
           the narrow, left operand.
Consumers  Store each tile during the next one's mainloop, transposed if the weights are.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ep_moe.kernels import triton_ops
from ep_moe.kernels.hopper_ops.boxes import BOX, load_box
from ep_moe.kernels.hopper_ops.consumer import finish, multiply, store_all, zeros
from ep_moe.kernels.hopper_ops.descriptors import describe_sorted, describe_weights, sorted_at
from ep_moe.kernels.hopper_ops.producer import SIXTEEN_BYTES_A_THREAD, acquire, gather
from ep_moe.kernels.hopper_ops.ring import BLOCK_M, Ring, launch_persistent, operands_of, run
from ep_moe.kernels.triton_ops.blocks import suits_tma
from ep_moe.kernels.triton_ops.runtime import cdiv
from ep_moe.kernels.triton_ops.tiles import NARROW, locate_weight_tile
from ep_moe.kernels.types import TilePlan


def weight_gradient(plan: TilePlan, sorted_rows: Tensor, token_rows: Tensor, out: Tensor) -> None:
    token_rows, (_, width, hidden) = token_rows.contiguous(), out.shape
    described = describe_weights([out]) if width > NARROW else None
    if described is None or not suits_tma(sorted_rows, sorted_rows.stride()) or token_rows.data_ptr() % 16:
        return triton_ops.weight_gradient(plan, sorted_rows, token_rows, out)
    grouping, block_n = plan.grouping, 256 if width > 128 else 128
    launch_persistent(
        _weight_gradient, plan, grouping.assignments, token_rows, describe_sorted(sorted_rows), described[0],
        not described[2], grouping.top_k, hidden, cdiv(hidden, BLOCK_M.value), cdiv(width, block_n), block_n,
    )  # fmt: skip


@gluon.jit
def _weight_gradient(
    preferred: gl.tensor,
    table: gl.tensor,
    EXPERTS: gl.constexpr,
    assignments: gl.tensor,
    tokens: gl.tensor,  # [T, H]
    sorted_rows: gl.tensor,  # [A, width], by TMA
    out: gl.tensor,  # [E, H, width], by TMA
    TRANSPOSED: gl.constexpr,  # as it is stored
    TOP_K: gl.constexpr,
    H: gl.constexpr,
    ROW_TILES: gl.constexpr,
    COLUMN_TILES: gl.constexpr,
    BLOCK_N: gl.constexpr,
) -> None:
    run(
        preferred, table, EXPERTS, COLUMN_TILES, _produce, _consume, out.dtype, True,
        _Operands(assignments, tokens, sorted_rows, out, TRANSPOSED, TOP_K, H, ROW_TILES, COLUMN_TILES, BLOCK_N),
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
    return expert, start, end, gl.maximum(gl.cdiv(end - start, BOX), 1), row_tile * BLOCK_M, column_tile * op.BLOCK_N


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
            gather(ring, stage, pointers, (row + lane < end)[:, None] & (column < op.H))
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
def _places(expert: gl.tensor, m: gl.tensor, n: gl.tensor, TRANSPOSED: gl.constexpr) -> gl.tuple:
    return [(expert, n + i * BOX, m) if TRANSPOSED else (expert, m, n + i * BOX) for i in (0, 1, 2, 3)]
