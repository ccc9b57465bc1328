"""Copying lent experts, or their gradients, into the peers' memory. It takes the SMs on which the rows stream.

Its warps work by themselves, in the style of `lanes`, and take the pieces of each copy in turn.
"""

import triton
import triton.language as tl

from ep_moe.kernels.triton_ops.communication import lanes, pieces
from ep_moe.kernels.triton_ops.communication.lanes import LANES
from ep_moe.kernels.triton_ops.communication.pieces import PIECE_BYTES, WARPS, as_bytes, send_piece
from ep_moe.kernels.triton_ops.communication.signals import COPIED, TICKETS, flag_value, flags_at
from ep_moe.kernels.triton_ops.runtime import await_previous_kernel, launch
from ep_moe.kernels.types import Copies, Peers, Transfer, streams

_ALIGNMENT = tl.constexpr(streams.STREAMED_ROW_ALIGNMENT)


def send_copies(copies: Copies, peers: Peers, transfer: Transfer, count: int) -> None:
    launch(
        _send_copies,
        peers.signals.device,
        (transfer.sms,),
        copies.addresses,
        copies.addresses.shape[0],
        peers.signals,
        peers.addresses,
        transfer.number,
        count,
        len(peers.targets),
        stream=transfer.stream,
        num_warps=WARPS.value,
    )


@triton.jit(do_not_specialize=["length", "number", "count", "ranks"])
def _send_copies(
    copies: tl.tensor,
    length: tl.tensor,
    signals: tl.tensor,
    addresses: tl.tensor,
    number: tl.tensor,
    count: tl.tensor,
    ranks: tl.tensor,
) -> None:
    await_previous_kernel()
    stage = pieces.claim_stage()
    lane = lanes.my_lane()
    warp = (tl.program_id(0) * WARPS + lanes.my_warp()).to(tl.int64)
    warps = tl.num_programs(0) * WARPS
    turn = warp
    for copy in range(length):
        source = tl.load(copies + 3 * copy)
        target = tl.load(copies + 3 * copy + 1)
        size = tl.load(copies + 3 * copy + 2)
        if (source | target | size) % _ALIGNMENT == 0:
            for offset in range(turn * PIECE_BYTES, size, warps * PIECE_BYTES):
                piece_size = tl.minimum(size - offset, PIECE_BYTES).to(tl.int32)
                words = pieces.load_piece(as_bytes(source + offset), piece_size)
                send_piece(as_bytes(target + offset), words, piece_size, stage)
            # The next copy starts at the warp after this one's last, or else the first warps would get all small ones.
            turn = (turn + warps - tl.cdiv(size, PIECE_BYTES) % warps) % warps
        else:  # Small tensors such as scales can have any size.
            for offset in range(warp * LANES, size, warps * LANES):
                is_inside = offset + lane < size
                values = tl.load(as_bytes(source + offset) + lane, is_inside)
                lanes.store_byte(as_bytes(target + offset) + lane, values, is_inside)
    pieces.finish_sends()
    if lanes.is_last_to_finish(signals + TICKETS, warps):
        lanes.store_release(flags_at(addresses, lane) + COPIED, flag_value(number, count), lane < ranks)
