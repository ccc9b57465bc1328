"""Values that both backends take and return."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_moe.formats import FP8_BLOCK, PackedWeight, Transposed

# fp16's is one step below its largest value, as in the flexpoint convention.
DTYPE_MAX = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0, torch.float16: 65472.0}
FP8_MIN_PEAK = 1e-4  # a block of a row has the scale `max(peak, FP8_MIN_PEAK) / FP8_MAX`
BYTE_COUNTERS = 128  # several, so that the programs that add to them seldom collide
CHECKSUM_STRIDE = 0x3C6EF372  # even, so that every element's multiplier `index * stride + 1` is odd


class Grouping(NamedTuple):
    """Slots sorted by expert, or by any other key. All int32."""

    slots: Tensor  # [A] the slot at each sorted position; undefined from offsets[-1] on
    positions: Tensor  # [T, K] the sorted position of each slot, or -1
    offsets: Tensor  # [E + 1] where each group starts
    headroom: int = 1  # how many times its usual number of assignments `slots` has room for

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.slots, self.positions, self.offsets

    @property
    def top_k(self) -> int:
        return self.positions.shape[1]

    @classmethod
    def empty(cls, like: Tensor, length: Any, tokens: Any, top_k: int, groups: int) -> "Grouping":
        empty = functools.partial(like.new_empty, dtype=torch.int32)
        return cls(empty(length), empty((tokens, top_k)), empty(groups + 1))

    @classmethod
    def from_slots(cls, slots: Tensor, offsets: Tensor, tokens: int, top_k: int) -> "Grouping":
        """Complete a grouping whose `slots` are all defined."""
        positions = slots.new_full((tokens * top_k,), -1)
        positions[slots] = torch.arange(len(slots), dtype=slots.dtype, device=slots.device)
        return cls(slots, positions.view(tokens, top_k), offsets)


class Terms(NamedTuple):
    """A sum still to be made, as the arguments of `sum_rows`. A transport makes it where it suits it."""

    rows: Tensor  # [A, width]
    positions: Tensor  # [T, K]
    weights: Tensor | None = None  # [T, K]


class PeerRows(NamedTuple):
    """Rows in several ranks' memory: row `i` is row `i % share` of the block at `addresses[i // share]`."""

    addresses: Tensor  # [ranks] int64; multiples of 16, if a row's bytes are
    sent: Tensor  # [BYTE_COUNTERS] int64, whose sum grows by the bytes written to other ranks
    share: int
    rank: int  # the writer's


class SplitTables(NamedTuple):
    """A placement, as the kernels read it. All int32.

    An entry is one of the placement's `S` slots, and they are sorted by expert, then rank. Those of replicated experts
    also have a lane, of which there are `L`, twice the spare slots.
    """

    entries: Tensor  # [6, S] slot, expert, rank, which copy it is, of how many, and lane or -1
    replicas: Tensor  # [L] each lane's entry
    rounds: Tensor  # [rounds, 2, L] the lane that each trades with, or itself; and the lane that trades for its rank

    @property
    def ranks(self) -> Tensor:
        return self.entries[2]


class Fp8Rows(NamedTuple):
    """Rows from `quantize_rows`, and what they stand for."""

    packed: Tensor  # [T, row_bytes] uint8
    width: int
    dtype: torch.dtype

    @classmethod
    def empty(cls, like: Tensor, rows: int, width: int, dtype: torch.dtype) -> "Fp8Rows":
        return cls(like.new_empty(rows, fp8_row_layout(width).row_bytes, dtype=torch.uint8), width, dtype)

    @property
    def scales(self) -> Tensor:
        """A view of them, `[T, blocks]` and any padding."""
        return self.packed.view(torch.float32)[:, fp8_row_layout(self.width).scales_at // 4 :]


Rows = Tensor | Fp8Rows
Weight = Tensor | PackedWeight | Transposed


class Fp8RowLayout(NamedTuple):
    blocks: int
    scales_at: int
    row_bytes: int


def fp8_row_layout(width: int) -> Fp8RowLayout:
    """The values and the scales are each padded to 16 bytes. Long rows fill whole cache lines, at little cost."""
    blocks, scales_at = -(-width // FP8_BLOCK), -(-width // 16) * 16
    unit = 128 if width >= 4096 else 16
    return Fp8RowLayout(blocks, scales_at, -(-(scales_at + 4 * blocks) // unit) * unit)


class Flexpoint(NamedTuple):
    """The options of the standalone SwiGLU. Each tensor has one element; `ep_moe.swiglu` explains them."""

    row_count: Tensor | None = None
    input_scale: Tensor | None = None
    expected_scale: Tensor | None = None
    actual_scale: Tensor | None = None
    checksum: Tensor | None = None
    saturate: bool = False


def dtype_max(dtype: torch.dtype) -> float:
    return DTYPE_MAX.get(dtype) or torch.finfo(dtype).max


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def as_integers(tensor: Tensor) -> Tensor:
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def split_gate_up(tensor: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Views of the gate and up parts of the last dimension."""
    if interleaved:
        return tensor[..., 0::2], tensor[..., 1::2]
    half = tensor.shape[-1] // 2
    return tensor[..., :half], tensor[..., half:]
