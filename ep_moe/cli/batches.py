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

IGNORED = -100  # as a label
_ONE_HELD_OUT_IN, _MOST_HELD_OUT = 20, 128


class MicroBatch(NamedTuple):
    inputs: Tensor  # [sequences, length]
    labels: Tensor  # the token that follows each
    weight: float  # of its mean loss. Summed over a rank's micro-batches and averaged over ranks, that gives the mean.


class Windows:
    """Random stretches of the corpus, across its records, with every token in the loss."""

    def __init__(self, corpus: Corpus, args: argparse.Namespace) -> None:
        self.tokens, self.args = corpus.tokens, args
        if len(self.tokens) <= args.length:
            names = " + ".join(map(str, args.text))
            raise ValueError(f"{names} has {len(self.tokens)} tokens, but --length {args.length} needs more")

    def of_step(self, step: int, rank: Rank) -> list[MicroBatch]:
        args, generator = self.args, torch.Generator().manual_seed(seed_of(self.args.seed, step))
        starts = torch.randint(len(self.tokens) - args.length, (args.batch,), generator=generator)
        mine = starts.view(args.accumulate, rank.group.size(), -1)[:, rank.group.rank()].numpy()
        batch = torch.from_numpy(self.tokens[mine[..., None] + np.arange(args.length + 1)]).to(rank.device, torch.int64)
        return [MicroBatch(part[:, :-1], part[:, 1:], 1 / len(batch)) for part in batch]

    def held_out(self, rank: Rank) -> list[MicroBatch]:
        return []


class Examples:
    """Each record on its own, in pieces if it is too long, and in a new order each epoch. A few are held out."""

    def __init__(self, corpus: Corpus, args: argparse.Namespace) -> None:
        self.corpus, self.args = corpus, args
        spans = np.array(list(self._spans()))
        if not len(spans):
            raise ValueError(f"{' + '.join(map(str, args.text))} has no text or reply to learn from")
        count = min(-(-(len(spans) - 1) // _ONE_HELD_OUT_IN), _MOST_HELD_OUT)
        apart = np.linspace(len(spans) - 1, 0, count, endpoint=False, dtype=int)
        self.trained, self.apart = np.delete(spans, apart, 0), spans[apart]

    def _spans(self) -> Iterator[tuple[int, int]]:
        """The first token of each is only read, and the last only predicted."""
        for first, last in itertools.pairwise(self.corpus.bounds):
            for start in range(first, last - 1, self.args.length):
                if self.corpus.is_target[start + 1 : (end := min(start + self.args.length + 1, last))].any():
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
        ranks, at_once, batches = rank.group.size(), self.args.batch // self.args.accumulate, []
        for first in range(0, len(spans), at_once):
            mine = slice(first + rank.group.rank(), first + at_once, ranks)
            tokens, labels = self._padded(spans[mine] if len(spans[mine]) else spans[:1]).to(rank.device)
            batches.append(
                MicroBatch(tokens[:, :-1], labels[:, 1:], float(ranks * targets[mine].sum() / targets.sum()))
            )
        return batches

    def _padded(self, spans: np.ndarray) -> Tensor:
        """Tokens and labels. Padding comes last, so a causal model needs no mask."""
        both = np.zeros((2, len(spans), (spans[:, 1] - spans[:, 0]).max()), np.int64)
        both[1] = IGNORED
        for row, (start, end) in enumerate(spans):
            both[0, row, : end - start] = tokens = self.corpus.tokens[start:end]
            both[1, row, : end - start] = np.where(self.corpus.is_target[start:end], tokens, IGNORED)
        return torch.from_numpy(both)


@functools.lru_cache(maxsize=1)  # an epoch's order serves all its steps
def _shuffled(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


def seed_of(seed: int, number: int) -> int:
    return (seed * 1_000_003 + number) % 2**64
