"""Copying the lent experts to their borrowers, and bringing their gradients back.

Each expert travels as one row of bytes, with all its tensors, so either direction is one all-to-all.
"""

import bisect
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.distributed.collective import start_all_to_all
from ep_moe.distributed.pending import Pending
from ep_moe.kernels.integers import cdiv, power_of_two
from ep_moe.transport.borrowing.borrower import Borrower
from ep_moe.transport.traffic import Traffic

_ALIGNMENT = 16  # Each tensor starts at a multiple of this many bytes in its expert's row.


class Courier(NamedTuple):
    """Moves the experts of one table of loans. Both of its methods are collectives.

    Attributes:
        send: The experts that this rank sends to each rank.
        receive: The experts that it gets from each rank.
        lent: For each expert sent, its local slot.
        is_real: Whether that is a loan and no filler. None means that all are.
        sources: For each scratch slot in use, the received expert that fills it.
        targets: For each expert received, its scratch slot.
    """

    group: ProcessGroup
    traffic: Traffic
    send: list[int]
    receive: list[int]
    lent: Tensor
    is_real: Tensor | None
    sources: Tensor
    targets: Tensor

    def lend(self, tensors: Sequence[Tensor]) -> Pending[list[Tensor]]:
        """Start to send the lent experts of `tensors [local slots, ...]`. The scratch slots' tensors will arrive."""
        rows = _pack(tensors, tensors, self.lent)
        return self._start(rows, self.send, self.receive).then(functools.partial(_unpack, tensors, self.sources))

    def repay(self, trained: Sequence[Tensor], gradients: Sequence[Tensor]) -> Pending["Repayment"]:
        """Start to send the scratch slots' `gradients`, if any, to the owners of the `trained` tensors."""
        rows = _pack(trained, gradients, self.targets)
        arrival = self._start(rows, self.receive, self.send)
        return arrival.then(lambda arrived: Repayment(_parts(arrived, trained), self.lent, self.is_real))

    def _start(self, rows: Tensor, send: list[int], receive: list[int]) -> Pending[Tensor]:
        self.traffic.bytes += (len(rows) - send[self.group.rank()]) * rows.shape[1]
        return start_all_to_all(self.group, rows, send, receive)


class Repayment(NamedTuple):
    """The borrowers' gradients for each trained tensor, `[lent, ...]`, with the `Courier`'s `lent` and `is_real`."""

    terms: list[Tensor]
    lent: Tensor
    is_real: Tensor | None

    def add_to(self, gradients: Sequence[Tensor]) -> None:
        """The loans are added one by one, so that an expert with several borrowers gets the same bits in every run."""
        for gradient, terms in zip(gradients, self.terms, strict=True):
            if not len(gradient):
                continue
            if self.is_real is not None:
                terms.masked_fill_(~self.is_real.view(-1, *[1] * (terms.dim() - 1)), 0)
            for loan in range(len(terms)):
                gradient.index_add_(0, self.lent[loan : loan + 1], terms[loan : loan + 1])


def exact_courier(
    borrower: Borrower, group: ProcessGroup, traffic: Traffic, loans: Tensor, device: torch.device
) -> Courier | None:
    """For `loans` that the host knows. Only the lent experts travel. None if no rank has lent any."""
    slots = borrower.slots
    table = [[slot for slot in of_rank if slot >= 0] for of_rank in loans.tolist()]
    if not any(table):
        return None
    own = slots.on(slots.rank)
    lent_by_rank = [[slot - own.start for slot in of_rank if slot in own] for of_rank in table]
    lent = [slot for of_rank in lent_by_rank for slot in of_rank]

    lenders = [bisect.bisect(slots.starts, slot) - 1 for slot in table[slots.rank]]
    targets = sorted(range(len(lenders)), key=lenders.__getitem__)
    sources = sorted(range(len(targets)), key=targets.__getitem__)
    if sources:
        # The GEMMs are compiled for each count of experts, so only a few counts are used.
        sources += [0] * (min(power_of_two(len(sources)), borrower.scratch) - len(sources))

    indices = torch.tensor([*lent, *sources, *targets], dtype=torch.int64, device="cpu").to(device, non_blocking=True)
    lent_indices, source_indices, target_indices = indices.split([len(lent), len(sources), len(targets)])
    send = list(map(len, lent_by_rank))
    receive = list(map(lenders.count, range(slots.world_size)))
    return Courier(group, traffic, send, receive, lent_indices, None, source_indices, target_indices)


def static_courier(borrower: Borrower, group: ProcessGroup, traffic: Traffic, loans: Tensor) -> Courier:
    """For `loans` that only the device knows. Each rank sends an expert for every scratch slot of its node."""
    slots = borrower.slots
    node = borrower.node
    wanted = loans[node.start : node.stop].flatten().long() - slots.on(slots.rank).start
    is_real = (wanted >= 0) & (wanted < slots.local_count)

    scratch = torch.arange(borrower.scratch, device=loans.device)
    lenders = slots.homes[loans.device][0][loans[slots.rank]]
    sources = (lenders - node.start).clamp(0, len(node) - 1) * borrower.scratch + scratch
    if not slots.local_count:
        sources = sources[:0]  # A rank with no expert borrows none.
    splits = [borrower.scratch if rank in node else 0 for rank in range(slots.world_size)]
    return Courier(group, traffic, splits, splits, wanted * is_real, is_real, sources, scratch.repeat(len(node)))


def _pack(like: Sequence[Tensor], tensors: Sequence[Tensor], experts: Tensor) -> Tensor:
    """One row for each of `experts`. Without any `tensors` to take them from, the rows are fillers."""
    width = sum(_padded_bytes(tensor) for tensor in like)
    rows = like[0].new_empty(len(experts), width, dtype=torch.uint8)
    for part, tensor in zip(_parts(rows, like), tensors, strict=False):
        if len(tensor):
            torch.index_select(_copyable(tensor.detach()), 0, experts, out=_copyable(part))
    return rows


def _unpack(like: Sequence[Tensor], experts: Tensor, rows: Tensor) -> list[Tensor]:
    """A matrix gets the orientation of the rank's own, so that the same kernels take both."""
    tensors = []
    for part, own in zip(_parts(rows, like), like, strict=True):
        is_transposed = own.dim() == 3 and own.stride(1) < own.stride(2)
        chosen = _copyable(part.mT if is_transposed else part).index_select(0, experts).view(own.dtype)
        tensors.append(chosen.mT if is_transposed else chosen)
    return tensors


def _parts(rows: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Views of `rows`, with the dtypes of `like` and their shapes for one expert."""
    parts = []
    for part, tensor in zip(rows.split([_padded_bytes(tensor) for tensor in like], dim=1), like, strict=True):
        shape = tensor.shape[1:]
        parts.append(part.view(tensor.dtype)[:, : shape.numel()].view(len(rows), *shape))
    return parts


def _padded_bytes(tensor: Tensor) -> int:
    return cdiv(tensor.shape[1:].numel() * tensor.itemsize, _ALIGNMENT) * _ALIGNMENT


def _copyable(tensor: Tensor) -> Tensor:
    """torch cannot index fp8 on every device."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
