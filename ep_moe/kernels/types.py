"""Values that the backends take and return."""

import functools
from typing import Literal, NamedTuple

import torch
from torch import SymInt, Tensor

from ep_moe.formats import FP8_BLOCK, PackedWeight, Transposed

# fp16's is one step below its largest value, as in the flexpoint convention.
DTYPE_MAX = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0, torch.float16: 65472.0}
# A block of a row has the scale `max(peak, FP8_MIN_PEAK) / FP8_MAX`. That is below any gradient that matters, and its
# product with a weight's scale is still a normal fp32.
FP8_MIN_PEAK = 2.0**-96
RANK_MULTIPLE = 16  # of an adapter, for the kernels: the least depth of an MMA
BYTE_COUNTERS = 128  # several, so that the programs that add to them seldom collide
SECTIONS = 16  # the most that a rank's experts are cut into; a wave is a run of them
CHECKSUM_STRIDE = 0x3C6EF372  # even, so that every element's multiplier `index * stride + 1` is odd


class Grouping(NamedTuple):
    """Assignments sorted by expert, or by any other key. All int32."""

    slots: Tensor  # the released name of `assignments`
    positions: Tensor  # [T, K] the sorted position of each assignment, or -1
    offsets: Tensor  # [E + 1] where each group starts
    headroom: float = 1  # `A` over the number of assignments that even routing would bring

    @property
    def assignments(self) -> Tensor:
        """`[A]`: the assignment at each sorted position. Undefined from `offsets[-1]` on."""
        return self.slots

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.slots, self.positions, self.offsets

    @property
    def top_k(self) -> int:
        return self.positions.shape[1]

    def of_sorted_rows(self) -> "Grouping":
        """The same groups, for rows that are in sorted order already."""
        order = torch.arange(len(self.slots), dtype=torch.int32, device=self.slots.device)
        return Grouping(order, order[:, None], self.offsets, self.headroom)

    @classmethod
    def empty(cls, like: Tensor, length: int | SymInt, tokens: int | SymInt, top_k: int, groups: int) -> "Grouping":
        empty = functools.partial(like.new_empty, dtype=torch.int32)
        return cls(empty((length,)), empty((tokens, top_k)), empty(groups + 1))


class UnreducedRows(NamedTuple):
    """The arguments of `sum_rows`. A transport makes the sums itself, so that it can write them where they must go."""

    rows: Tensor  # [A, width]
    positions: Tensor  # [T, K]
    weights: Tensor | None = None  # [T, K]


class LowRank(NamedTuple):
    """A term that a GEMM adds to its sum: sorted `shrunk` rows times each expert's `expansion` transposed."""

    shrunk: Tensor  # [A, r], contiguous
    expansion: Tensor  # [E, width, r]


class TilePlan(NamedTuple):
    """How the grouped GEMMs cut the sorted rows into tiles."""

    grouping: Grouping
    length: int  # A
    experts: int
    block_m: int  # rows in a tile
    row_programs: int  # the number of row tiles, unless the grouping's headroom is in use
    table: Tensor  # where each tile is, in the backend's own form
    spare_sms: int = 0  # that the GEMMs leave to a transfer
    invariant: bool = False  # whether a row's bits must be the same in every batch
    bounds: Tensor | None = None  # the first and the last of these enclose its experts, unless it has them all

    @property
    def usual_rows(self) -> float:
        """Of an expert, under even routing."""
        return self.length / self.grouping.headroom / max(self.experts, 1)


class Listed(NamedTuple):
    """The assignments in the groups from `first` up to `end`. Only the device knows how many they are."""

    grouping: Grouping
    first: int
    end: int


class Returns(NamedTuple):
    """How each of `R` rows goes back. Most have one term, which needs no sum: it is scaled as it is sent."""

    keys: Tensor  # [R, 2] its last wave, unless it is idle; that plus the count of waves, if it has several terms
    sources: Tensor  # [R] the position of its last term, which is where their sum goes if there are several
    scales: Tensor  # [R] the routing weight of its one term, or 1


class Inbox(NamedTuple):
    """Symmetric memory: each rank has a buffer, in which every rank may write its own block of `share` rows."""

    rows: Tensor  # [planes * ranks * share, width] this rank's buffer
    peers: tuple[Tensor, ...]  # every rank's buffer
    addresses: Tensor  # [ranks] int64, of this rank's first block in each; multiples of 16, if a row's bytes are
    share: int
    rank: int


class SplitTables(NamedTuple):
    """A placement, as the kernels read it. All int32.

    The entries are the placement's `S` slots, sorted by expert and then by rank. Each entry of a replicated expert also
    has a lane, which is its index in the shorter vectors that balance the load. `L`, twice the spare slots, is enough.
    """

    entries: Tensor  # [6, S] slot, expert, rank, which copy it is, of how many, and lane or -1
    replicas: Tensor  # [L] each lane's entry
    rounds: Tensor  # [rounds, 2, L] each lane's partner in that round, or itself; and the active lane of its rank

    @property
    def ranks(self) -> Tensor:
        return self.entries[2]


class Fp8Columns(NamedTuple):
    """Sorted rows as `weight_gradient` rounds them: transposed, in blocks of 128 of an expert's rows."""

    codes: Tensor  # [blocks, width, 128] uint8
    scales: Tensor  # [ceil(width / 128), blocks]

    def chunk(self, count: int, dim: Literal[1]) -> tuple["Fp8Columns", ...]:
        """As `Tensor.chunk` of the rows that they stand for. The parts must be whole blocks."""
        return tuple(map(Fp8Columns, self.codes.chunk(count, dim), self.scales.chunk(count)))


class Fp8Rows(NamedTuple):
    """Rows from `quantize_rows`, and what they stand for."""

    packed: Tensor  # [T, row_bytes] uint8
    width: int
    dtype: torch.dtype
    columns: Fp8Columns | None = None  # of token rows, if `quantize_columns_beside` has made them

    @classmethod
    def empty(cls, like: Tensor, rows: int, width: int, dtype: torch.dtype) -> "Fp8Rows":
        return cls(like.new_empty(rows, fp8_row_layout(width).row_bytes, dtype=torch.uint8), width, dtype)

    @property
    def scales(self) -> Tensor:
        """A view of them, `[T, blocks]` and any padding."""
        return self.packed.view(torch.float32)[:, fp8_row_layout(self.width).scales_at // 4 :]


Rows = Tensor | Fp8Rows
SortedRows = Tensor | Fp8Columns
Backpropagated = tuple[SortedRows, SortedRows, Tensor]  # the results of `swiglu_backward_matmul`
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
