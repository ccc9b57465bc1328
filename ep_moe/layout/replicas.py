"""Adding up the gradients of an expert's replicas, in place, so that all of them end with the same bits."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.distributed.collective import start_all_to_all
from ep_moe.kernels.types import accumulator_dtype
from ep_moe.layout.slots import Slots


def sum_among_holders(slots: Slots, group: ProcessGroup, gradient: Tensor) -> int:
    """Each replica goes only to the ranks with another, and all add in the order of the ranks. Returns bytes sent."""
    me = slots.rank
    holders = slots.holders
    mine = [(expert, ranks[me]) for expert, ranks in enumerate(holders) if me in ranks and len(ranks) > 1]
    shared = [[slot for expert, slot in mine if rank != me and rank in holders[expert]] for rank in range(group.size())]
    # These are slices, since a list of indices would be copied to the device, and that syncs.
    sent = torch.cat([gradient[:0], *(gradient[slot, None] for theirs in shared for slot in theirs)])
    sizes = [len(theirs) for theirs in shared]
    received = start_all_to_all(group, sent, sizes, sizes).wait().split(sizes)
    for expert, slot in mine:
        total = torch.zeros_like(gradient[slot], dtype=accumulator_dtype(gradient.dtype))
        for rank in holders[expert]:
            total += gradient[slot] if rank == me else received[rank][shared[rank].index(slot)]
        gradient[slot] = total
    return sent.nbytes


def sum_among_all(slots: Slots, group: ProcessGroup, gradient: Tensor) -> int:
    """This sends more bytes, but no new placement changes its shapes, so a CUDA graph of it stays valid."""
    tables = slots.tables(gradient.device)
    per_slot = (-1, *[1] * (gradient.dim() - 1))
    if not len(gradient):
        gradient = gradient.new_zeros(1, *gradient.shape[1:])
    # The entries for experts that this rank lacks point at slot 0, and write its own value back to it.
    local = tables.replica_slots.clamp(min=0)
    own = gradient.index_select(0, local)
    total = own.masked_fill(tables.replica_slots.view(per_slot) < 0, 0).contiguous()
    dist.all_reduce(total, group=group)
    if len(tables.experts):
        numbers = tables.replica_numbers[local]
        gradient.index_copy_(0, local, torch.where(numbers.view(per_slot) < 0, own, total[numbers]))
    return 2 * total.nbytes * (group.size() - 1) // group.size()
