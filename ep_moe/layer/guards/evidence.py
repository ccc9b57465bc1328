"""Small samples of the ranks' tensors, and what they show when the ranks compare them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_SAMPLE_SIZE = 128
_FEWEST_VALUES = 16  # Fewer values could agree by chance.
_MUCH_CLOSER = 1 / 3  # Training never shrinks the distance between two ranks' experts by this factor.


class WeightEvidence(NamedTuple):
    """Samples of one tensor of a rank's experts."""

    now: np.ndarray
    trusted: np.ndarray  # As it was when last loaded, initialized or audited.
    variety: float  # The distance between the rank's first expert and its last.


class GradientEvidence(NamedTuple):
    """Samples of one such tensor's gradient."""

    call: int  # The layer's latest call, which tells whether the ranks speak of the same step.
    after_backward: np.ndarray
    at_step: np.ndarray
    epsilon: float  # Of the gradient's dtype.


def sample(tensor: Tensor) -> Tensor:
    """Evenly spaced values, at the same places in any tensor of this shape. It does not sync with the host."""
    values = tensor.detach().reshape(-1)
    stride = len(values) // _SAMPLE_SIZE | 1  # An odd stride does not stay in one column.
    return values[::stride][:_SAMPLE_SIZE].to(torch.float32, copy=True)


def on_host(values: Tensor) -> np.ndarray:
    return values.cpu().double().numpy()


def weight_evidence(tensor: Tensor, trusted: Tensor) -> WeightEvidence:
    variety = distance(on_host(sample(tensor[:1])), on_host(sample(tensor[-1:])))
    return WeightEvidence(on_host(sample(tensor)), on_host(trusted), variety)


def distance(first: np.ndarray, second: np.ndarray) -> float:
    """0 for equal samples and about 0.7 for unrelated ones, at any scale. NaN if they cannot be compared."""
    if first.shape != second.shape or len(first) < _FEWEST_VALUES:
        return np.nan
    with np.errstate(all="ignore"):
        spread = first.std() + second.std()
        return float(np.sqrt(np.square(first - second).mean()) / spread) if spread else np.nan


def ranks_made_equal(ranks: Sequence[WeightEvidence], was_set_by_hand: bool) -> tuple[int, int] | None:
    """Two ranks whose experts used to differ, and have been made alike.

    Experts may be alike on purpose, as when all start from one dense block. So the common values must come from the
    ranks' earlier ones, or else repeat from rank to rank though not within a rank. That second sign does not count
    where the user may have set the weights by hand.
    """
    for first, second in _pairs(len(ranks)):
        mine = ranks[first]
        theirs = ranks[second]
        close = _MUCH_CLOSER * distance(mine.trusted, theirs.trusted)
        apart = distance(mine.now, theirs.now)
        if not apart < close:
            continue
        earlier = [rank.trusted for rank in ranks if rank.trusted.shape == mine.now.shape]
        is_from_the_ranks = any(distance(mine.now, source) < close for source in (*earlier, np.mean(earlier, 0)))
        repeats_by_rank = apart < _MUCH_CLOSER * mine.variety
        if is_from_the_ranks or (repeats_by_rank and not was_set_by_hand):
            return first, second
    return None


def gradients_made_equal(ranks: Sequence[GradientEvidence]) -> bool:
    """Whether two ranks' gradients differed after the backward, and were equal at the optimizer's step."""
    return any(
        np.count_nonzero(ranks[first].at_step) >= _FEWEST_VALUES
        and np.array_equal(ranks[first].at_step, ranks[second].at_step)
        and not np.array_equal(ranks[first].after_backward, ranks[second].after_backward)
        for first, second in _pairs(len(ranks))
    )


def unequal_factors(ranks: Sequence[GradientEvidence]) -> tuple[float, float] | None:
    """The least and the greatest factor, if the ranks multiplied their gradients by different ones."""
    factors = [factor for factor in map(_factor, ranks) if factor is not None]
    if factors and max(factors) > min(factors) * (1 + _tolerance(ranks[0])):
        return min(factors), max(factors)
    return None


def _factor(gradient: GradientEvidence) -> float | None:
    """None unless the gradient was only scaled."""
    before = gradient.after_backward
    after = gradient.at_step
    if np.count_nonzero(after) < _FEWEST_VALUES or not (np.isfinite([before, after]).all() and before.any()):
        return None
    factor = float(after @ before / (before @ before))
    is_scaled = np.linalg.norm(after - factor * before) <= _tolerance(gradient) / 2 * np.linalg.norm(after)
    return factor if is_scaled else None


def _tolerance(gradient: GradientEvidence) -> float:
    return max(2 * gradient.epsilon, 1e-5)


def _pairs(count: int) -> list[tuple[int, int]]:
    """The first rank with each other, and each with its neighbour. A tool's group has one of these pairs."""
    return [*((0, rank) for rank in range(2, count)), *itertools.pairwise(range(count))]
