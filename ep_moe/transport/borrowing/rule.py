"""When a loan pays. The rule reads sizes and never a clock, because a loan moves the last bits and runs must repeat."""

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Machine(NamedTuple):
    """A kind of rank, and of the link between two of them."""

    flops: float
    bytes_per_second: float
    planning_seconds: float  # Sharing the counts and planning the loans take this long, even if nothing is lent.


# "auto" borrows only on the kinds of device whose figures have been measured. A CPU rank is one core, over gloo.
MACHINES = {"cpu": Machine(flops=80e9, bytes_per_second=1e9, planning_seconds=3e-3)}
_PLANNING_SHARE = 0.02  # Planning may add this much to a call under even routing.
_MOST_DECODED_TOKENS = 256  # A smaller batch takes as long as reading the weights, which a loan does not shorten.
_DEVIATIONS = 7  # Under even routing, chance hardly ever sets two ranks this many standard deviations apart.


class ExpertSize(NamedTuple):
    """What one expert costs in a call of some form."""

    flops_per_row: int  # This counts the forward and the backward.
    copies: int  # The weights travel once for the forward, and once more if there is a backward.
    weights: Sequence[Tensor]  # These are `[local slots, ...]`.
    trained: Sequence[Tensor]  # These are among the weights, and their gradients travel back.

    @property
    def loan_bytes(self) -> int:
        return self.copies * _bytes_per_expert(self.weights) + _bytes_per_expert(self.trained)


class Terms(NamedTuple):
    """The loans that the calls of one form may take.

    Attributes:
        least_tokens: A call is balanced only if some rank has this many tokens in a chunk.
        least_rows: A loan must move this many assignments.
        deviations: The loads of its two ranks must differ by this many standard deviations of an even load.
        digest: Of those, and of the weights' shapes and dtypes. Ranks whose digests differ lend nothing.
    """

    least_tokens: int
    least_rows: int
    deviations: int
    digest: int


def pays_on(device: torch.device) -> bool:
    return device.type in MACHINES


def paying_terms(size: ExpertSize, top_k: int, device: torch.device) -> Terms:
    """Those of `borrow="auto"`: a loan must save more arithmetic than its copies take, even if nothing hides them."""
    machine = MACHINES[device.type]
    row_seconds = max(size.flops_per_row, 1) / machine.flops
    least_rows = math.ceil(size.loan_bytes / machine.bytes_per_second / row_seconds)
    least_load = max(least_rows, machine.planning_seconds / _PLANNING_SHARE / row_seconds)
    least_tokens = max(math.ceil(least_load / top_k), _MOST_DECODED_TOKENS + 1)
    return _with_digest(size, least_tokens, max(least_rows, 1), _DEVIATIONS)


def free_terms(size: ExpertSize) -> Terms:
    """Those of `borrow=True`, which takes every loan that evens the load."""
    return _with_digest(size, least_tokens=0, least_rows=1, deviations=0)


def _with_digest(size: ExpertSize, least_tokens: int, least_rows: int, deviations: int) -> Terms:
    forms = [[(tuple(tensor.shape[1:]), tensor.dtype) for tensor in part] for part in (size.weights, size.trained)]
    digest = zlib.crc32(repr((forms, least_rows, deviations)).encode()) % 2**31
    return Terms(least_tokens, least_rows, deviations, digest)


def _bytes_per_expert(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.shape[1:].numel() * tensor.itemsize for tensor in tensors)
