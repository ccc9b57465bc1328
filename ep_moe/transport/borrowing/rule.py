"""When a loan pays. The rule reads sizes and never a clock, because a loan moves the last bits and runs must repeat."""

import functools
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe.kernels.types import LoanLimits


class Machine(NamedTuple):
    """A kind of rank, and of the link between two of them."""

    flops: float
    bytes_per_second: float
    planning_seconds: float  # Sharing the counts and planning the loans take this long, even if nothing is lent.
    lending_seconds: float = 0  # A call with any loan takes this much longer, mostly for its further launches.


# A CPU rank is one core, over gloo. Every GPU counts as an H100, since a slower one gains more from a loan.
MACHINES = {
    "cpu": Machine(flops=80e9, bytes_per_second=1e9, planning_seconds=3e-3),
    "nvlink": Machine(flops=600e12, bytes_per_second=370e9, planning_seconds=40e-6, lending_seconds=1e-3),
    "pcie": Machine(flops=600e12, bytes_per_second=25e9, planning_seconds=40e-6, lending_seconds=1e-3),
}
_PLANNING_SHARE = 0.02  # Planning may add this much to a call under even routing.
_MOST_DECODED_TOKENS = 256  # A smaller batch takes as long as reading the weights, which a loan does not shorten.
_MOST_ROWS = 2**31 - 1  # A limit travels as an int32.
_DEVIATIONS = 7  # Under even routing, chance hardly ever sets two ranks this many standard deviations apart.


class ExpertSize(NamedTuple):
    """What one expert costs in a call of some form."""

    flops_per_row: int  # This counts the forward and the backward.
    copies: int  # The weights travel once for the forward, and once more if there is a backward.
    weights: Sequence[Tensor]  # These are `[local slots, ...]`.
    trained: Sequence[Tensor]  # These are among the weights, and their gradients travel back.

    @property
    def loan_bytes(self) -> int:
        return self.copies * sum(map(bytes_per_expert, self.weights)) + sum(map(bytes_per_expert, self.trained))


class Terms(NamedTuple):
    """The loans that the calls of one form may take.

    Attributes:
        least_tokens: A call is balanced only if some rank has this many tokens in a chunk.
        limits: What its loans must gain.
        digest: Of the limits, and of the weights' shapes and dtypes. Ranks whose digests differ lend nothing.
        weight_bytes: One expert's bytes in each of the weights' tensors.
        gradient_bytes: The same for the trained ones.
    """

    least_tokens: int
    limits: LoanLimits
    digest: int
    weight_bytes: tuple[int, ...]
    gradient_bytes: tuple[int, ...]


def pays_on(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


@functools.cache
def kind_of(device: torch.device) -> str:
    """The key of `MACHINES`. A GPU has NVLink if that joins it to all the others that this process sees."""
    if device.type == "cpu":
        return "cpu"
    try:  # torch has no public way to ask.
        from torch._C import _autograd, _distributed_c10d

        detect = _distributed_c10d._detect_dma_connectivity  # type: ignore[attr-defined]
        links = detect(_autograd.DeviceType.CUDA, "nvlink").matrix[device.index]
    except (AttributeError, ImportError, IndexError, RuntimeError):
        return "pcie"
    del links[device.index]
    return "nvlink" if links and all(links) else "pcie"


def paying_terms(size: ExpertSize, top_k: int, device: torch.device) -> Terms:
    """Those of `borrow="auto"`: a loan must save more arithmetic than its copies take, even if nothing hides them."""
    machine = MACHINES[kind_of(device)]
    row_seconds = max(size.flops_per_row, 1) / machine.flops
    least_rows = max(math.ceil(size.loan_bytes / machine.bytes_per_second / row_seconds), 1)
    least_excess = max(math.ceil(machine.lending_seconds / row_seconds), least_rows)
    least_load = max(least_excess, machine.planning_seconds / _PLANNING_SHARE / row_seconds)
    least_tokens = max(math.ceil(least_load / top_k), _MOST_DECODED_TOKENS + 1)
    limits = LoanLimits(min(least_excess, _MOST_ROWS), min(least_rows, _MOST_ROWS), _DEVIATIONS)
    return _terms(size, least_tokens, limits)


def free_terms(size: ExpertSize) -> Terms:
    """Those of `borrow=True`, which takes every loan that evens the load."""
    return _terms(size, 0, LoanLimits())


def _terms(size: ExpertSize, least_tokens: int, limits: LoanLimits) -> Terms:
    forms = [[(tuple(tensor.shape[1:]), tensor.dtype) for tensor in part] for part in (size.weights, size.trained)]
    digest = zlib.crc32(repr((forms, limits)).encode()) % 2**31
    weight_bytes = tuple(map(bytes_per_expert, size.weights))
    gradient_bytes = tuple(map(bytes_per_expert, size.trained))
    return Terms(least_tokens, limits, digest, weight_bytes, gradient_bytes)


def bytes_per_expert(tensor: Tensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.itemsize
