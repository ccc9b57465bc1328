"""The default transport for one rank of eight on one GPU, with a model of NVLink.

What the rank writes to a peer arrives here as that peer's, so the real protocol runs, with all its waits. By symmetry,
the end of this rank's send stands for the arrival of the others'. The transfers have 16 SMs. Before a warp sends a
piece of a row, it takes its turn on one shared wire, and waits until the wire would have carried that piece.
"""

import torch
import triton
import triton.language as tl
from measure import Mirror
from triton.language.extra.cuda import globaltimer

from ep_moe.kernels.triton_ops.communication import copies, lanes, pieces, streams
from ep_moe.kernels.types import Buffers
from ep_moe.transport.streaming.link import Link
from ep_moe.transport.streaming.memory import Memory
from ep_moe.transport.streaming.transport import StreamedAllToAll
from ep_moe.transport.streaming.trial import choice_of

RANKS = 8
NVLINK = 370  # GB/s
DEVICE = torch.device("cuda", 0)

_TICKS_PER_NANOSECOND = tl.constexpr(16)
_TICKS_PER_BYTE = tl.constexpr(_TICKS_PER_NANOSECOND.value / NVLINK)
_LEAVING_SHARE = tl.constexpr((RANKS - 1) / RANKS)
_wire = torch.zeros(1, dtype=torch.int64, device=DEVICE)  # This is the time at which the wire will be free.
_WIRE = tl.constexpr(_wire.data_ptr())


@triton.jit
def _ticks():
    return globaltimer() % 2**56 * _TICKS_PER_NANOSECOND


@triton.jit
def _take_turn(size):
    TAKE_TURN: tl.constexpr = (
        "{ .reg .pred p; setp.eq.u32 p, $4, 0; mov.b64 $0, 0; @p red.relaxed.gpu.global.max.s64 [$1], $2; "
        "@p atom.relaxed.gpu.global.add.u64 $0, [$1], $3; }"
    )
    duration = (size * _TICKS_PER_BYTE + 0.5).to(tl.int64)
    arguments = tl.full((), _WIRE, tl.int64), _ticks(), duration, lanes.my_lane()
    due = tl.inline_asm_elementwise(TAKE_TURN, "=&l,l,l,l,r", arguments, tl.int64, False, 1) + duration
    while lanes.lanes_with(_ticks() < due) != 0:
        lanes.pause()


@triton.jit
def _send_row_piece(address, words, size, stage):
    """An eighth of the rows stay on their rank. They take the wire too, so every row takes it that much less."""
    _take_turn(size * _LEAVING_SHARE)
    pieces.send_piece(address, words, size, stage)


@triton.jit
def _send_expert_piece(address, words, size, stage):
    _take_turn(size)
    pieces.send_piece(address, words, size, stage)


class MirroredLink(Link):
    sms = 16

    def gather(self, value: object) -> list[object]:
        return [value] * RANKS

    def allocate(self, size: int) -> tuple[torch.Tensor, ...]:
        torch.cuda.synchronize()
        return (torch.zeros(size, dtype=torch.uint8, device=self.device),) * RANKS

    def targets(self, memories: list[Memory]) -> tuple[Buffers, ...]:
        return tuple(map(memories[0].written_by, range(RANKS)))


def hold_to_nvlinks_rate() -> None:
    """Call this before the first transfer is compiled."""
    streams.send_piece = _send_row_piece
    copies.send_piece = _send_expert_piece


def default_transport(experts: int, group: Mirror, **options: object) -> StreamedAllToAll:
    """What "auto" builds within a machine, after a trial that has chosen peer memory."""
    choice = choice_of(group)
    if not choice.is_made:
        choice.link = MirroredLink(group, DEVICE)
        choice.link.timeout = 10
        choice.is_made = True
    return StreamedAllToAll(experts, group, **options)
