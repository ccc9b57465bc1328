"""An epoch's last batch, where it is too small to go round.

accelerate fills it up with repeated samples, so that every rank takes the step. Those must count for nothing. But
trainers gather tensors of one shape from all ranks, and a loss has no weight for each sample. So all ranks cut their
batch at the same place, into pieces that are each wholly real or wholly repeats.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher
from accelerate.utils import find_batch_size, slice_tensors
from torch.utils.data import BatchSampler

from ep_moe.integrations.transformers.trainer.padding import IGNORED_LABEL


class Piece(NamedTuple):
    inputs: Any
    share: float  # This is its part of all ranks' real samples, and zero for repeats.
    real_ranks: int  # The first so many ranks have real samples in this piece.

    def without_repeated_labels(self) -> dict[str, Any]:
        labels = [name for name in ("labels", "shift_labels") if not self.share and name in self.inputs]
        return {**self.inputs, **{name: torch.full_like(self.inputs[name], IGNORED_LABEL) for name in labels}}


class _RemembersLast(BatchSamplerShard):
    last: list[int]

    def __iter__(self) -> Iterator[list[int]]:
        for self.last in super().__iter__():
            yield self.last


def watch(loader: Any) -> None:
    """A batch sampler of the user's own keeps accelerate's repeats."""
    if type(shard := loader.batch_sampler) is BatchSamplerShard and type(shard.batch_sampler) is BatchSampler:
        shard.__class__ = _RemembersLast


def pieces_of_last(loader: Any, inputs: Any) -> list[Piece]:
    """Empty, unless `loader` has just given `inputs` as its last batch, with repeats on some rank."""
    if not getattr(loader, "end_of_dataloader", False) or not getattr(loader, "in_order", True):
        return []
    if isinstance(loader, DataLoaderDispatcher):  # A stream's batches are collated on the first rank.
        return _pieces(loader.remainder, find_batch_size(inputs), lambda rows: slice_tensors(inputs, rows))
    shard: Any = loader.batch_sampler
    while shard is not None and not isinstance(shard, _RemembersLast):  # A resumed epoch wraps it.
        shard = getattr(shard, "batch_sampler", None)
    if shard is None or shard.drop_last:
        return []
    size = len(shard.last)
    real = len(shard.batch_sampler.sampler) % (size * shard.num_processes)
    return _pieces(real, size, lambda rows: loader.collate_fn([loader.dataset[index] for index in shard.last[rows]]))


def _pieces(real: int, size: int, take: Callable[[slice], Any]) -> list[Piece]:
    """Each rank has `size` samples. Counted through the ranks in order, the first `real` are no repeats."""
    if not dist.is_initialized() or not 0 < real < size * dist.get_world_size():
        return []
    full_ranks, rest = divmod(real, size)
    pieces = []
    for rows, real_ranks in ((slice(0, rest), full_ranks + 1), (slice(rest, size), full_ranks)):
        if rows.start < rows.stop and real_ranks:
            share = (rows.stop - rows.start) / real if dist.get_rank() < real_ranks else 0.0
            pieces.append(Piece(take(rows), share, real_ranks))
    return pieces
