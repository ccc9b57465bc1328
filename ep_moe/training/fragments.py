"""A run of a flattened tensor's values, which `torch.distributed.checkpoint` stores at its place in the whole."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.checkpoint.planner import WriteItem

from ep_moe.layer.guards.shares import write_items


class Box(NamedTuple):
    """A part of a tensor whose values are consecutive."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


def boxes(shape: Sequence[int], start: int, end: int) -> Iterator[Box]:
    """The values from `start` to `end`, in order. A checkpoint stores only such boxes."""
    if not shape:
        yield from [Box((), ())] * (end - start)
        return
    row_length = math.prod(shape[1:])
    while start < end:
        row, column = divmod(start, row_length)
        whole_rows = 0 if column else (end - start) // row_length
        if whole_rows:
            yield Box((row, *[0] * (len(shape) - 1)), (whole_rows, *shape[1:]))
            start += whole_rows * row_length
        else:
            stop = min(column + end - start, row_length)
            yield from (Box((row, *offsets), (1, *sizes)) for offsets, sizes in boxes(shape[1:], column, stop))
            start += stop - column


class Fragment(Tensor):
    """It shares the memory of its values, so a checkpoint writes and fills them in place."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    whole_shape: torch.Size
    parts: dict[tuple[int, ...], Tensor]  # These are views, by their offsets in the whole.

    @classmethod
    def of(cls, values: Tensor, whole_shape: torch.Size, start: int) -> Self:
        """`values` is flat, and may be empty."""
        values = values.detach()
        found = list(boxes(whole_shape, start, start + len(values)))
        runs = values.split([math.prod(box.sizes) for box in found]) if found else ()
        fragment = values.as_subclass(cls)
        fragment.whole_shape = whole_shape
        fragment.parts = {box.offsets: run.view(box.sizes) for box, run in zip(found, runs, strict=True)}
        return fragment

    def size(self, dim: int | None = None) -> Any:
        """The whole's, because a checkpoint compares that."""
        return self.whole_shape if dim is None else self.whole_shape[dim]

    # The protocol of torch.distributed.checkpoint

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(torch.Size(offsets), part.shape) for offsets, part in self.parts.items()]

    def __create_write_items__(self, key: str, _: object) -> list[WriteItem]:
        return write_items(key, self.__create_chunk_list__(), self, self.whole_shape)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self.parts[tuple(index.offset)]
