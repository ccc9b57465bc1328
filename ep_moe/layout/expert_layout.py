"""Who holds which experts of a layer. Training tools and hosts ask this, and know nothing of transports."""

import copy
import weakref
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ep_moe.distributed.collective import start_all_to_all, usable_device
from ep_moe.layout import replicas
from ep_moe.layout.choice import require_fit
from ep_moe.layout.placement import Placement
from ep_moe.layout.slots import Slots


class ExpertLayout:
    """A placement on the ranks of `group`, as this rank sees it. With no group, one device holds all experts.

    Without a `placement`, each rank has a contiguous block of experts, and they can never move.

    Attributes:
        is_split: Whether other ranks hold some of the experts.
        slots: The slots' numbers, and the placement's tables on the device.
        modules: The modules of experts that have this layout, which must all move together.
        has_static_shapes: Whether `sum_replicas` must be fit for a CUDA graph, at the cost of more bytes.
    """

    def __init__(self, num_experts: int, group: ProcessGroup | None = None, placement: Placement | None = None) -> None:
        self.num_experts = num_experts
        self.group = group
        self.rank = 0 if group is None else group.rank()
        self.world_size = 1 if group is None else group.size()
        self.is_split = self.world_size > 1
        self.is_movable = placement is not None
        if placement is None:
            placement = Placement.contiguous(num_experts, self.world_size)
        else:
            require_fit(placement, num_experts, self.world_size)
        self.slots = Slots(placement, self.rank)
        self.has_replicas = placement.spare_slots > 0
        self.has_static_shapes = False
        self.modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    @property
    def placement(self) -> Placement:
        return self.slots.placement

    @property
    def local_experts(self) -> list[int]:
        """The experts in this rank's weights, in order."""
        return list(self.placement.experts[self.rank])

    @property
    def global_ranks(self) -> list[int]:
        """The ranks that hold the experts, by their numbers in the default group."""
        if self.group is not None:
            return dist.get_process_group_ranks(self.group)
        return [dist.get_rank() if dist.is_initialized() else 0]

    def require_default_placement(self, host: str) -> None:
        """For a `host` that knows only of contiguous blocks of experts."""
        if self.is_movable:
            raise NotImplementedError(f"{host} shards and saves experts in contiguous blocks, so it takes no placement")

    def sum_replicas(self, gradient: Tensor) -> int:
        """Give each replica in `gradient [local slots, ...]` the sum over its expert's replicas. Returns bytes sent."""
        if self.group is None:
            return 0
        if self.has_static_shapes:
            return replicas.sum_among_all(self.slots, self.group, gradient)
        return replicas.sum_among_holders(self.slots, self.group, gradient)

    def gather_whole(self, part: Tensor, writer: int | None = None) -> Tensor:
        """All experts in logical order, from each rank's `part [local slots, ...]`. A collective.

        Every rank gets them on the device of its part. If the group's rank `writer` is named, only that rank does, on
        its CPU, and the others get their own part back.
        """
        if self.group is None:
            return part if writer is None else part.cpu()
        if writer is not None and writer != self.rank:
            if len(part):
                sent = part.to(usable_device(self.group, part.device)).contiguous()
                dist.send(sent, group=self.group, group_dst=writer)
            return part
        whole = part.new_empty(self.num_experts, *part.shape[1:], device=part.device if writer is None else "cpu")
        part = part.to(usable_device(self.group, part.device)).contiguous()
        for source, experts in enumerate(self.placement.experts):
            if not experts:
                continue
            piece = part if source == self.rank else part.new_empty(len(experts), *part.shape[1:])
            if writer is None:
                dist.broadcast(piece, group=self.group, group_src=source)
            elif source != writer:
                dist.recv(piece, group=self.group, group_src=source)
            whole[list(experts)] = piece.to(whole.device)
        return whole

    @torch.no_grad()
    def move_to(self, target: Placement, tensors: list[Tensor], device: torch.device) -> int:
        """Rearrange `tensors [local slots, ...]` in place to suit `target`. Returns how many experts changed rank.

        A collective, over `device`. Each rank keeps its number of slots.
        """
        if self.group is None or target == self.placement:
            return 0
        outgoing: list[list[int]] = [[] for _ in range(self.world_size)]  # This rank's slots, by receiver.
        incoming: list[list[int]] = [[] for _ in range(self.world_size)]  # This rank's slots, by sender.
        arrivals = 0
        for receiver, wanted in enumerate(target.experts):
            for slot, expert in enumerate(wanted):
                if expert == self.placement.experts[receiver][slot]:
                    continue
                holders = self.slots.holders[expert]
                sender = receiver if receiver in holders else list(holders)[receiver % len(holders)]
                arrivals += sender != receiver
                if sender == self.rank:
                    outgoing[receiver].append(holders[sender])
                if receiver == self.rank:
                    incoming[sender].append(slot)
        sent_slots = [slot for slots in outgoing for slot in slots]
        written_slots = [slot for slots in incoming for slot in slots]
        send = [len(slots) for slots in outgoing]
        receive = [len(slots) for slots in incoming]
        for tensor in tensors:
            # The experts travel as bytes, since gloo lacks some dtypes.
            sent = tensor[sent_slots].to(device).contiguous().unsqueeze(-1).view(torch.uint8)
            arrived = start_all_to_all(self.group, sent, send, receive).wait()
            tensor[written_slots] = arrived.view(tensor.dtype).squeeze(-1).to(tensor.device)
        self.slots.move_to(target)
        return arrivals

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no modules yet: each copied module adds itself."""
        return vars(self) | {"modules": weakref.WeakSet(), "slots": Slots(self.placement, self.rank)}

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """The copy shares the group, which cannot be copied."""
        return copy.copy(self)
