"""A consumer's count of its stored results, which a transfer follows.

A report waits for the stores and fences them, which takes time. So a consumer reports once for each section.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ep_moe.kernels.hopper_ops.boxes import BOX
from ep_moe.kernels.hopper_ops.compat import barrier
from ep_moe.kernels.triton_ops.communication.signals import report_progress, section_of

_TILE_WIDTH = gl.constexpr(256)


@gluon.jit
def no_progress() -> gl.tuple:
    """The section of the tiles that are not yet reported, and their count of values."""
    return gl.to_tensor(0), gl.to_tensor(0).to(gl.int64)


@gluon.jit
def count_tile(
    signals: gl.tensor, progress: gl.tuple, expert: gl.tensor, rows_left: gl.tensor, columns_left: gl.tensor
) -> gl.tuple:
    """Count a tile whose stores have yet to start. The stores of all earlier tiles must have started."""
    earlier_section, values = progress
    section = section_of(signals, expert)
    if section != earlier_section:
        report_tiles(signals, progress)
        values -= values
    rows = gl.minimum(gl.maximum(rows_left, 0), BOX)
    return section, values + rows * gl.minimum(columns_left, _TILE_WIDTH)


@gluon.jit
def report_tiles(signals: gl.tensor, progress: gl.tuple) -> None:
    # Gluon's own wait ends when the stores have read shared memory, which is before they have arrived.
    AWAIT_STORES: gl.constexpr = "cp.async.bulk.wait_group 0; fence.proxy.async.global; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(AWAIT_STORES, "=r", [], gl.int32, False, 1)
    barrier()
    section, values = progress
    report_progress(signals, section, values)
