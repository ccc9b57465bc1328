"""What all packed weights have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

Block = tuple[int, int]  # These are the rows and the columns that share a scale.
WHOLE = -1  # A block with this side spans the matrix.
FLOAT_SCALES = (torch.float32, torch.bfloat16, torch.float16)


class Format(NamedTuple):
    """All that the kernels' loader of blocks knows of a format.

    A weight's value is `(element - zero point) * scale * global scale`.
    """

    name: str
    element: Literal["e4m3", "e2m1", "int4"]
    block: Block
    scale: Literal["float", "e8m0", "e4m3"]
    global_scales: int = 0  # An expert has this many, each for an equal run of its rows.
    is_reordered: bool = False  # If so, an index says which block each column belongs to.

    @property
    def values_per_byte(self) -> int:
        return 1 if self.element == "e4m3" else 2


class PackedWeight(ABC):
    """Stands for a tensor `[E, out, in]`. Indexing it with a slice or a list picks experts."""

    @property
    @abstractmethod
    def tensors(self) -> tuple[Tensor, ...]:
        """The codes, the scales and any other tensors, in the order in which the constructor takes them."""

    @property
    @abstractmethod
    def shape(self) -> torch.Size: ...

    @property
    @abstractmethod
    def format(self) -> Format: ...

    @abstractmethod
    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor: ...

    @classmethod
    def quantize(cls, weight: Tensor) -> Self:
        """Round `weight [E, out, in]` to the nearest values of the format."""
        if weight.dim() != 3 or not weight.is_floating_point():
            raise ValueError(
                f"weight must be floating point and [E, out, in], not {weight.dtype} {tuple(weight.shape)}"
            )
        # One expert at a time, since the steps in between are several times the weight's size.
        return cls.concatenate(cls._encode(expert.float()) for expert in weight.detach().split(1))

    @classmethod
    @abstractmethod
    def _encode(cls, weight: Tensor) -> Self: ...

    def requantize(self, weight: Tensor) -> Self:
        """Round another `weight` of this shape to this weight's format, blocks and dtypes."""
        return self.concatenate(self[e : e + 1]._encode_alike(weight[e : e + 1].float()) for e in range(len(self)))

    def _encode_alike(self, weight: Tensor) -> Self:
        return self._encode(weight)

    @classmethod
    def concatenate(cls, weights: Iterable[Self]) -> Self:
        """A copy of the experts of all `weights`, which have one format."""
        parts = list(weights)
        with torch.autocast("cpu", enabled=False):  # Under that of the CPU, `cat` refuses fp8.
            return parts[0].with_tensors(*map(torch.cat, zip(*(part.tensors for part in parts), strict=True)))

    def with_tensors(self, *tensors: Tensor) -> Self:
        """A weight of the same format with other `tensors`."""
        return type(self)(*tensors)

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def mT(self) -> "Transposed":
        return Transposed(self)

    def to(self, device: torch.device | str) -> Self:
        return self._mapped(lambda tensor: tensor.to(device=device))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, experts: slice | list[int]) -> Self:
        return self._mapped(lambda tensor: tensor[experts])

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> Self:
        return self.with_tensors(*map(function, self.tensors))


Matrices = Tensor | PackedWeight


class Transposed(NamedTuple):
    """A packed weight as the backward multiplies by it."""

    mT: PackedWeight

    @property
    def shape(self) -> torch.Size:
        experts, rows, columns = self.mT.shape
        return torch.Size((experts, columns, rows))


def block_within(block: Block, shape: Sequence[int]) -> Block:
    """`block` with no `WHOLE` side, for matrices of that `shape`."""
    rows, columns = block
    return shape[-2] if rows == WHOLE else rows, shape[-1] if columns == WHOLE else columns


def scales_shape(block: Block, shape: Sequence[int]) -> tuple[int, int, int]:
    """For matrices `[E, out, in]`. The last blocks may be cut short."""
    rows, columns = block_within(block, shape)
    return shape[0], -(-shape[1] // rows), -(-shape[2] // columns)


def block_peaks(sizes: Tensor, block: Block) -> Tensor:
    """The largest of the `sizes [E, out, in]` in each block. None may be negative."""
    rows, columns = block_within(block, sizes.shape)
    padded = pad(sizes, (0, -sizes.shape[2] % columns, 0, -sizes.shape[1] % rows))
    return padded.unflatten(2, (-1, columns)).amax(3).unflatten(1, (-1, rows)).amax(2)


def spread(scales: Tensor, block: Block, shape: Sequence[int]) -> Tensor:
    """Each block's scale at each of its places."""
    rows, columns = block_within(block, shape)
    return scales.repeat_interleave(rows, 1)[:, : shape[1]].repeat_interleave(columns, 2)[..., : shape[2]]


def from_e8m0(exponents: Tensor) -> Tensor:
    return (exponents.float() - 127).exp2()


def e8m0_above(scales: Tensor) -> Tensor:
    """The bytes of the next powers of two, so that no value is clipped."""
    return (scales.log2().ceil().clamp(-126, 127) + 127).to(torch.uint8).contiguous()


def pack_nibbles(codes: Tensor) -> Tensor:
    """Two codes a byte along the last dimension, the even one in the low four bits."""
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8).contiguous()


def unpack_nibbles(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def require_side(name: str, side: object) -> None:
    if not isinstance(side, int) or (side <= 0 and side != WHOLE):
        raise ValueError(f"{name} must be a positive integer, or -1 for the whole matrix, not {side!r}")


def require(name: str, tensor: object, dtypes: Sequence[torch.dtype], shape: Sequence[object], codes: Tensor) -> None:
    """A string in `shape` stands for any size."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes:
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{name} must be a tensor of {' or '.join(map(str, dtypes))}, not {found}")
    if tensor.dim() != len(shape) or any(
        not isinstance(want, str) and got != want for got, want in zip(tensor.shape, shape, strict=True)
    ):
        raise ValueError(f"{name} must be [{', '.join(map(str, shape))}], not {list(tensor.shape)}")
    if tensor.device != codes.device:
        raise ValueError(f"{name} is on {tensor.device}, but its values are on {codes.device}")
    if tensor.requires_grad:
        raise ValueError(f"{name} requires a gradient, but packed weights are frozen")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")
