"""An epoch's last batch, where it is too small to go round.

accelerate fills it up with repeated samples, so that every rank takes the step. Those must count for nothing. But
trainers gather tensors of one shape from all ranks, and a loss has no weight for each sample. So all ranks cut their
batch at the same place, into pieces that are each wholly real or wholly repeats.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler


class Piece(NamedTuple):
    inputs: Any
    share: float  # of the real samples of all ranks; zero for repeats

    def without_repeated_labels(self) -> dict[str, Any]:
        labels = [name for name in ("labels", "shift_labels") if not self.share and name in self.inputs]
        return {**self.inputs, **{name: torch.full_like(self.inputs[name], -100) for name in labels}}


class _RemembersLast(BatchSamplerShard):
    last: list[int]

    def __iter__(self) -> Iterator[list[int]]:
        for self.last in super().__iter__():
            yield self.last


def watch(loader: Any) -> None:
    """A stream, or a sampler of the user's own, keeps accelerate's repeats."""
    if type(shard := loader.batch_sampler) is BatchSamplerShard and type(shard.batch_sampler) is BatchSampler:
        shard.__class__ = _RemembersLast


def pieces_of_last(loader: Any) -> list[Piece]:
    """Empty, unless `loader` has just given a batch with repeats on some rank."""
    if not getattr(loader, "end_of_dataloader", False) or not getattr(loader, "in_order", True):
        return []
    shard: Any = loader.batch_sampler
    while shard is not None and not isinstance(shard, _RemembersLast):  # a resumed epoch wraps it
        shard = getattr(shard, "batch_sampler", None)
    if shard is None or shard.drop_last:
        return []
    size = len(shard.last)
    if not (real := len(shard.batch_sampler.sampler) % (size * shard.num_processes)):
        return []
    pieces, mine = [], real - shard.process_index * size
    for start, end in ((0, real % size), (real % size, size)):
        if start < min(end, real):
            inputs = loader.collate_fn([loader.dataset[index] for index in shard.last[start:end]])
            pieces.append(Piece(inputs, (end - start) / real if end <= mine else 0.0))
    return pieces
