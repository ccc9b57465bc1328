"""A courier over NCCL or gloo. An expert travels as one row of bytes, so either direction is one all-to-all."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.distributed.collective import start_all_to_all
from ep_moe.distributed.pending import Pending
from ep_moe.kernels.integers import cdiv
from ep_moe.transport.borrowing.borrower import Borrower
from ep_moe.transport.borrowing.courier import Loan, Repayment, copyable, is_transposed, padded_count
from ep_moe.transport.borrowing.rule import bytes_per_expert
from ep_moe.transport.traffic import Traffic

_ALIGNMENT = 16  # Each tensor starts at a multiple of this many bytes in its expert's row.


class CollectiveCourier(NamedTuple):
    """A `Courier` whose methods are collectives.

    Attributes:
        scratch: The rank's scratch slots.
        send: The experts that this rank sends to each rank.
        receive: The experts that it gets from each rank.
        lent: For each expert sent, its local slot.
        is_real: Whether that is a loan and no filler. None means that all are.
        sources: For each scratch slot in use, the received expert that fills it.
        targets: For each expert received, its scratch slot.
    """

    group: ProcessGroup
    traffic: Traffic
    scratch: int
    send: list[int]
    receive: list[int]
    lent: Tensor
    is_real: Tensor | None
    sources: Tensor
    targets: Tensor

    @property
    def borrowed_count(self) -> int:
        return len(self.sources)

    def lend(self, tensors: Sequence[Tensor]) -> Pending[list[Tensor]]:
        rows = _pack(tensors, tensors, self.lent)
        return self._start(rows, self.send, self.receive).then(functools.partial(_unpack, tensors, self.sources))

    def lend_and_join(self, tensors: Sequence[Tensor]) -> Pending[list[Tensor]]:
        return self.lend(tensors).then(lambda borrowed: list(map(self._join, tensors, borrowed)))

    def repay(self, trained: Sequence[Tensor], gradients: Sequence[Tensor]) -> Pending[Repayment]:
        rows = _pack(trained, gradients, self.targets)
        arrival = self._start(rows, self.receive, self.send)
        return arrival.then(lambda arrived: functools.partial(self._add, _parts(arrived, trained)))

    def _start(self, rows: Tensor, send: list[int], receive: list[int]) -> Pending[Tensor]:
        self.traffic.bytes += (len(rows) - send[self.group.rank()]) * rows.shape[1]
        return start_all_to_all(self.group, rows, send, receive)

    def _join(self, own: Tensor, borrowed: Tensor) -> Tensor:
        if is_transposed(own):
            return self._join(own.mT, borrowed.mT).mT
        parts = own, borrowed, *[borrowed[:1]] * (self.scratch - borrowed.shape[0])
        return torch.cat(list(map(copyable, parts))).view(own.dtype)

    def _add(self, arrived: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        for gradient, terms in zip(gradients, arrived, strict=True):
            if not len(gradient):
                continue
            if self.is_real is not None:
                terms.masked_fill_(~self.is_real.view(-1, *[1] * (terms.dim() - 1)), 0)
            for loan in range(len(terms)):
                gradient.index_add_(0, self.lent[loan : loan + 1], terms[loan : loan + 1])


def exact_courier(
    borrower: Borrower, group: ProcessGroup, traffic: Traffic, loans: Sequence[Loan], device: torch.device
) -> CollectiveCourier:
    """For `loans` that the host knows. Only the lent experts travel."""
    slots = borrower.slots
    lent = [loan.expert for loan in loans if loan.lender == slots.rank]
    borrowers = [loan.borrower for loan in loans if loan.lender == slots.rank]
    lenders = [loan.lender for loan in loans if loan.borrower == slots.rank]
    targets = sorted(range(len(lenders)), key=lenders.__getitem__)
    sources = sorted(range(len(targets)), key=targets.__getitem__)
    sources += [0] * (padded_count(borrower, len(sources)) - len(sources))

    indices = torch.tensor([*lent, *sources, *targets], dtype=torch.int64, device="cpu").to(device, non_blocking=True)
    lent_indices, source_indices, target_indices = indices.split([len(lent), len(sources), len(targets)])
    send = list(map(borrowers.count, range(slots.world_size)))
    receive = list(map(lenders.count, range(slots.world_size)))
    return CollectiveCourier(
        group, traffic, borrower.scratch, send, receive, lent_indices, None, source_indices, target_indices
    )


def static_courier(borrower: Borrower, group: ProcessGroup, traffic: Traffic, loans: Tensor) -> CollectiveCourier:
    """For `loans` that only the device knows. Each rank sends an expert for every scratch slot of its node."""
    slots = borrower.slots
    node = borrower.node
    wanted = loans[node.start : node.stop].flatten().long() - slots.on(slots.rank).start
    is_real = (wanted >= 0) & (wanted < slots.local_count)

    scratch = torch.arange(borrower.scratch, device=loans.device)
    lenders = slots.homes[loans.device][0][loans[slots.rank].clamp(min=0)]
    sources = (lenders - node.start).clamp(0, len(node) - 1) * borrower.scratch + scratch
    if not slots.local_count:
        sources = sources[:0]  # A rank with no expert borrows none.
    splits = [borrower.scratch if rank in node else 0 for rank in range(slots.world_size)]
    return CollectiveCourier(
        group, traffic, borrower.scratch, splits, splits, wanted * is_real, is_real, sources, scratch.repeat(len(node))
    )


def _pack(like: Sequence[Tensor], tensors: Sequence[Tensor], experts: Tensor) -> Tensor:
    """One row for each of `experts`. Without any `tensors` to take them from, the rows are fillers."""
    width = sum(_padded_bytes(tensor) for tensor in like)
    rows = like[0].new_empty(len(experts), width, dtype=torch.uint8)
    for part, tensor in zip(_parts(rows, like), tensors, strict=False):
        if len(tensor):
            torch.index_select(copyable(tensor.detach()), 0, experts, out=copyable(part))
    return rows


def _unpack(like: Sequence[Tensor], experts: Tensor, rows: Tensor) -> list[Tensor]:
    tensors = []
    for part, own in zip(_parts(rows, like), like, strict=True):
        chosen = copyable(part.mT if is_transposed(own) else part).index_select(0, experts).view(own.dtype)
        tensors.append(chosen.mT if is_transposed(own) else chosen)
    return tensors


def _parts(rows: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Views of `rows`, with the dtypes of `like` and their shapes for one expert."""
    parts = []
    for part, tensor in zip(rows.split([_padded_bytes(tensor) for tensor in like], dim=1), like, strict=True):
        shape = tensor.shape[1:]
        parts.append(part.view(tensor.dtype)[:, : shape.numel()].view(len(rows), *shape))
    return parts


def _padded_bytes(tensor: Tensor) -> int:
    return cdiv(bytes_per_expert(tensor), _ALIGNMENT) * _ALIGNMENT
