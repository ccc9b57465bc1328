"""The 8-bit optimizer state of bitsandbytes, in a form that any number of ranks can read.

It has a code for each value, a table of what the codes mean, and a scale for each block of 256 values. The blocks run
through a rank's experts without regard to where one ends. A checkpoint repeats each scale over pieces so small that
no piece straddles two experts, and so it can hold the scales expert by expert.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

_BLOCK = 256
_MOMENTS = (("state1", "qmap1", "absmax1"), ("state2", "qmap2", "absmax2"))
TABLES = tuple(table for _, table, _ in _MOMENTS)  # These are equal on all ranks.


def with_scales_by_expert(state: dict[str, Any]) -> dict[str, Any]:
    """One parameter's state, with scales `[experts, pieces]`. Any other optimizer's is returned as it is."""
    state = dict(state)
    for codes, _, scales in _MOMENTS:
        if scales in state and state[scales].shape == (math.ceil(state[codes].numel() / _BLOCK),):
            piece = _piece_size(state[codes])
            repeated = state[scales].repeat_interleave(_BLOCK // piece)
            state[scales] = repeated[: state[codes].numel() // piece].view(len(state[codes]), -1)
    return state


def restore_blocks(state: dict[str, Any]) -> None:
    """Undo `with_scales_by_expert` in place. Where the blocks now fall differently, the values are quantized again."""
    for codes, table, scales in _MOMENTS:
        if scales not in state:
            continue
        piece = _piece_size(state[codes])
        stored = state[scales].flatten()
        pieces_per_block = _BLOCK // piece
        state[scales] = pad(stored, (0, -len(stored) % pieces_per_block)).view(-1, pieces_per_block).amax(1)
        now = state[scales].repeat_interleave(pieces_per_block)[: len(stored)]
        if not torch.equal(now, stored):
            values = state[table][state[codes].view(-1, piece).int()] * (stored / now).nan_to_num()[:, None]
            midpoints = (state[table][1:] + state[table][:-1]) / 2
            state[codes] = torch.bucketize(values, midpoints).to(state[codes].dtype).view_as(state[codes])


def _piece_size(codes: Tensor) -> int:
    return math.gcd(codes.shape[1:].numel(), _BLOCK)
