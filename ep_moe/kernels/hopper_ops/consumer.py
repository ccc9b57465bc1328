"""A consumer's steps in the mainloop of `ring`: multiplying the stages, and storing the finished tiles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ep_moe.kernels.hopper_ops.boxes import BOX, cut_into_boxes, pack, span, store_values, unpack
from ep_moe.kernels.hopper_ops.compat import barrier
from ep_moe.kernels.hopper_ops.ring import STAGES, Ring, phase

_STEPS_PER_STORE = gl.constexpr(3)  # time for one pair of boxes to leave before the next needs the room


@gluon.jit
def receive(ring: Ring, step: gl.tensor) -> gl.tensor:
    """Wait until the stage of `step` is filled, and return it."""
    hopper.mbarrier.wait(ring.full.index(step & (STAGES - 1)), phase(step))
    return step & (STAGES - 1)


@gluon.jit
def release(ring: Ring, step: gl.tensor) -> None:
    """Hand the stage of `step` back."""
    barrier()  # one thread signals for all four warps
    hopper.mbarrier.arrive(ring.empty.index(step & (STAGES - 1)))


@gluon.jit
def await_other_consumer(ring: Ring, turn: gl.tensor) -> None:
    """Wait until both have come here for the `turn`-th time, so that each may read what the other wrote to a stage."""
    hopper.fence_async_shared()  # TMA will overwrite it
    barrier()
    hopper.mbarrier.arrive(ring.empty.index(STAGES))
    hopper.mbarrier.wait(ring.empty.index(STAGES), turn % 2)


@gluon.constexpr_function
def accumulator_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def zeros(WIDTH: gl.constexpr) -> gl.tensor:
    return gl.zeros([BOX, WIDTH], gl.float32, accumulator_layout(WIDTH))


@gluon.jit
def multiply(
    ring: Ring,
    first_step: gl.tensor,
    steps: gl.tensor,
    WIDTH: gl.constexpr,
    TRANSPOSED: gl.tuple,
    target: gl.tensor,
    pieces: gl.tuple,
    places: gl.tuple,
    STORE_TRANSPOSED: gl.constexpr = False,
) -> gl.tensor:
    """Sum `left @ right` over `steps >= 1` stages into `[64, WIDTH]`. `TRANSPOSED` has a flag for each of the two.

    Meanwhile `store_all` the previous tile's `pieces`.
    """
    total = _mma(ring, first_step, zeros(WIDTH), False, TRANSPOSED)
    # A loop before each pair of stores and one after: a branch among the MMAs would make ptxas serialise them.
    done = 1
    for pair in gl.static_range(len(pieces) // 2 + 1):
        until = gl.minimum(steps, (pair + 1) * _STEPS_PER_STORE) if 2 * pair < len(pieces) else steps
        for step in range(first_step + done, first_step + until):
            total = _mma(ring, step, total, True, TRANSPOSED)
        done = until
        store_all(ring, target, pieces[2 * pair : 2 * pair + 2], places[2 * pair : 2 * pair + 2], STORE_TRANSPOSED)
    total = hopper.warpgroup_mma_wait(0, [total])
    release(ring, first_step + steps - 1)
    return total


@gluon.jit
def _mma(ring: Ring, step: gl.tensor, total: gl.tensor, CONTINUES: gl.constexpr, TRANSPOSED: gl.tuple) -> gl.tensor:
    """Start this stage's MMA. Once the previous stage's MMA has ended, release that stage."""
    stage = receive(ring, step)
    if ring.GATHERS:
        hopper.fence_async_shared()
    left = ring.left.index(2 * stage + ring.HALF)
    if TRANSPOSED[0]:
        left = left.permute((1, 0))
    if TRANSPOSED[1]:
        right = span(ring.right, 4 * stage, total.shape[1], BOX).permute((1, 0))
    else:
        right = span(ring.right, 4 * stage, BOX, total.shape[1])
    total = hopper.warpgroup_mma_wait(1, [hopper.warpgroup_mma(left, right, total, use_acc=CONTINUES, is_async=True)])
    if CONTINUES:
        release(ring, step - 1)
    return total


@gluon.jit
def store_all(
    ring: Ring, target: gl.tensor, pieces: gl.tuple, places: gl.tuple, STORE_TRANSPOSED: gl.constexpr = False
) -> None:
    """Store an even number of `pieces` at their `places` in `target`."""
    for i in gl.static_range(len(pieces)):
        values = unpack(pieces[i], target.dtype)
        if STORE_TRANSPOSED:
            values = values.permute(1, 0)
        store_values(target, places[i], ring.outgoing.index(2 * ring.HALF + i % 2), values)


@gluon.jit
def finish(total: gl.tensor, DTYPE: gl.constexpr) -> gl.tuple:
    """A tile as the `pieces` that `multiply` and `store_all` take."""
    return [pack(piece, DTYPE) for piece in cut_into_boxes(total)]


@gluon.jit
def add_bias(block: gl.tensor, bias: gl.tensor, offset: gl.tensor, first: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """Add the columns from `first` on of the row `WIDTH` long at `bias + offset`, if there is a bias."""
    if bias is not None:
        column = first + gl.arange(0, block.shape[1], gl.SliceLayout(0, block.type.layout))
        block += gl.load(bias + offset + column, column < WIDTH, 0.0).to(gl.float32)[None, :]
    return block
