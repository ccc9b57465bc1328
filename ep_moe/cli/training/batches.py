"""What each step of `ep-moe train` trains on. It depends on the seed and the step alone, at any number of ranks."""

import argparse
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ep_moe.cli.corpus import Corpus
from ep_moe.cli.ranks import Rank

IGNORED = -100  # The loss skips a token with this label.
_ONE_HELD_OUT_IN = 20
_MOST_HELD_OUT = 128


class MicroBatch(NamedTuple):
    inputs: Tensor  # [sequences, length]
    labels: Tensor  # Each is the token that follows an input.
    weight: float  # of its mean loss. Summed over a rank's micro-batches and averaged over ranks, that gives the mean.
    token_count: int  # It counts the inputs, without padding.
    attention_mask: Tensor | None = None  # None if nothing is padded


class Windows:
    """Random stretches of the corpus, across its records. Each has a target."""

    def __init__(self, corpus: Corpus, args: argparse.Namespace) -> None:
        self.corpus = corpus
        self.args = args
        if len(corpus.tokens) <= args.length:
            raise ValueError(f"{_names(args)} has {len(corpus.tokens)} tokens, but --length {args.length} needs more")
        # Nothing comes before the first token, so it cannot be predicted.
        if corpus.target_count == corpus.is_target[0]:
            raise ValueError(f"{_names(args)} has no text or reply to learn from")

    def of_step(self, step: int, rank: Rank) -> list[MicroBatch]:
        starts, counts = self._draw(step)
        shape = (self.args.accumulate, rank.group.size(), -1)
        my_starts = starts.reshape(shape)[:, rank.group.rank()]
        my_counts = counts.reshape(shape)[:, rank.group.rank()].sum(1)
        places = my_starts[..., None] + np.arange(self.args.length + 1)
        tokens = self.corpus.tokens[places].astype(np.int64)
        labels = np.where(self.corpus.is_target[places], tokens, IGNORED)
        batch = torch.from_numpy(np.stack([tokens[..., :-1], labels[..., 1:]], 1)).to(rank.device)
        weights = (rank.group.size() * my_counts / counts.sum()).tolist()
        return [
            MicroBatch(inputs, labels, weight, inputs.numel())
            for (inputs, labels), weight in zip(batch, weights, strict=True)
        ]

    def held_out(self, rank: Rank) -> list[MicroBatch]:
        return []

    def _draw(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The starts of all ranks' windows, and how many targets each has. A window with none is drawn again."""
        length = self.args.length
        generator = torch.Generator().manual_seed(seed_of(self.args.seed, step))
        starts = np.zeros(self.args.batch, np.int64)
        counts = np.zeros(self.args.batch, np.int64)
        while not counts.all():
            empty = np.flatnonzero(counts == 0)
            starts[empty] = torch.randint(len(self.corpus.tokens) - length, empty.shape, generator=generator).numpy()
            if self.corpus.target_count == len(self.corpus.tokens):
                counts[:] = length
            else:
                counts[empty] = [
                    np.count_nonzero(self.corpus.is_target[at + 1 : at + 1 + length]) for at in starts[empty]
                ]
        return starts, counts


class Examples:
    """Each record on its own, in pieces if it is too long, and in a new order each epoch. A few are held out."""

    def __init__(self, corpus: Corpus, args: argparse.Namespace) -> None:
        self.corpus = corpus
        self.args = args
        spans = np.fromiter(self._spans(), np.dtype((np.int64, 2)))
        if not len(spans):
            raise ValueError(f"{_names(args)} has no text or reply to learn from")
        count = min(-(-(len(spans) - 1) // _ONE_HELD_OUT_IN), _MOST_HELD_OUT)
        apart = np.linspace(len(spans) - 1, 0, count, endpoint=False, dtype=int)
        self.trained = np.delete(spans, apart, 0)
        self.apart = spans[apart]

    def _spans(self) -> Iterator[tuple[int, int]]:
        """The first token of each is only read, and the last only predicted."""
        for first, last in itertools.pairwise(self.corpus.bounds):
            for start in range(first, last - 1, self.args.length):
                end = min(start + self.args.length + 1, last)
                if self.corpus.is_target[start + 1 : end].any():
                    yield start, end

    def of_step(self, step: int, rank: Rank) -> list[MicroBatch]:
        epochs, places = np.divmod((step - 1) * self.args.batch + np.arange(self.args.batch), len(self.trained))
        chosen = [
            _shuffled(len(self.trained), seed_of(self.args.seed, int(epoch)))[places[epochs == epoch]]
            for epoch in np.unique(epochs)
        ]
        return self._share(self.trained[np.concatenate(chosen)], rank)

    def held_out(self, rank: Rank) -> list[MicroBatch]:
        return self._share(self.apart, rank)

    def _share(self, spans: np.ndarray, rank: Rank) -> list[MicroBatch]:
        """Every rank gets as many micro-batches. One with no sequence left runs one that counts for nothing."""
        targets = np.array([self.corpus.is_target[start + 1 : end].sum() for start, end in spans])
        ranks = rank.group.size()
        at_once = self.args.batch // self.args.accumulate
        batches = []
        for first in range(0, len(spans), at_once):
            mine = slice(first + rank.group.rank(), first + at_once, ranks)
            weight = float(ranks * targets[mine].sum() / targets.sum())
            batches.append(self._padded(spans[mine] if len(spans[mine]) else spans[:1], weight, rank.device))
        return batches

    def _padded(self, spans: np.ndarray, weight: float, device: torch.device) -> MicroBatch:
        """Padding comes last, where no token attends to it. The mask keeps it out of the experts' load."""
        lengths = spans[:, 1] - spans[:, 0] - 1
        inputs, labels, mask = stacked = np.zeros((3, len(spans), lengths.max()), np.int64)
        labels[:] = IGNORED
        for row, (start, end) in enumerate(spans):
            tokens = self.corpus.tokens[start:end].astype(np.int64)
            inputs[row, : lengths[row]] = tokens[:-1]
            labels[row, : lengths[row]] = np.where(self.corpus.is_target[start + 1 : end], tokens[1:], IGNORED)
            mask[row, : lengths[row]] = 1
        moved = torch.from_numpy(stacked).to(device)
        return MicroBatch(moved[0], moved[1], weight, int(lengths.sum()), None if mask.all() else moved[2])


def _names(args: argparse.Namespace) -> str:
    return " + ".join(map(str, args.text))


@functools.lru_cache(maxsize=1)  # An epoch's order serves all its steps.
def _shuffled(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


def seed_of(seed: int, number: int) -> int:
    return (seed * 1_000_003 + number) % 2**64
