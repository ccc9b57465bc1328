"""What `expert_parallel` needs from a transport."""

import copy
import functools
import itertools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.config import require_positive
from ep_moe.kernels.types import Grouping, Terms
from ep_moe.placement.choice import require_fit
from ep_moe.placement.layout import Placement, slot_counts
from ep_moe.transport import handshake, replicas
from ep_moe.transport.handshake import Signature
from ep_moe.transport.pending import Pending, start_all_to_all
from ep_moe.transport.placed import Placed


class Plan(NamedTuple):
    """Where one chunk's tokens go, and what this rank's experts do with the `R` rows that arrive."""

    grouping: Grouping  # the slots `[R, K]` of those rows, by local expert
    weights: Tensor  # [R, K]
    extras: tuple[Tensor, ...]  # whatever else the transport needs in order to move rows; kept for the backward


@dataclass
class Traffic:
    """Running totals of what this rank has sent."""

    assignments: int = 0  # (token, expert) pairs dispatched
    rows: int = 0  # the rows that carried them, those that stayed on this rank included
    bytes: int = 0  # to other ranks: rows and records, in dispatch, combine and their backward

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.assignments + other.assignments, self.rows + other.rows, self.bytes + other.bytes)


class Transport(ABC):
    """Moves rows among the ranks of `group`. It keeps no per-call state, so layers may share one.

    A subclass implements `plan`, `dispatch` and `combine`, which all ranks call in the same order. They know nothing
    of autograd: `dispatch` and `combine` are each other's adjoint, so the backward calls the same two. Each takes
    `ops`, the backend's kernels. `TransportConfig` explains the options, which are fixed once it is built.

    `plan` gets the numbers of slots, which `slots_on` shares out. With no `placement`, they are the experts' own.
    """

    headroom = 1  # of the plans' groupings
    _sum_replicas = staticmethod(replicas.sum_among_holders)

    def __init__(
        self,
        num_experts: int,
        group: ProcessGroup,
        max_tokens: int | None = None,
        *,
        chunks: int = 1,
        fp8: bool = False,
        placement: Placement | None = None,
    ) -> None:
        require_positive(num_experts=num_experts, chunks=chunks)
        if not isinstance(group, ProcessGroup):
            raise TypeError(f"group must be a process group, such as torch.distributed.group.WORLD, not {group!r}")
        self.num_experts, self.group = num_experts, group
        self.max_tokens, self.chunks, self.fp8 = max_tokens, chunks, fp8
        if placement is None:
            self.placed, sizes = None, slot_counts(num_experts, group.size(), 0)
        else:
            require_fit(placement, num_experts, group.size())
            self.placed, sizes = Placed(placement, group.rank()), list(map(len, placement.experts))
        self._starts = tuple(itertools.accumulate(sizes, initial=0))
        self.num_slots, self._sent = self._starts[-1], Traffic()
        self._digest = 0 if placement is None else placement._digest  # the first one's: a CUDA graph may hold it
        # Compiled code names a transport by this. Ours are equal if their options are, so layers share the code.
        has_equals = placement is None and type(self).__module__.startswith(__package__)
        kind = type(self).__name__ if has_equals else next(_serial_numbers)
        self.key = repr((kind, group.group_name, group.rank(), num_experts, max_tokens, chunks, fp8))
        _alive[next(_serial_numbers)] = self

    @abstractmethod
    def plan(self, ops: ModuleType, ids: Tensor, weights: Tensor, signature: Signature) -> Plan:
        """Make sure that the ranks have one `signature`, and tell each its share of `ids` and `weights [T, K]`."""

    @abstractmethod
    def dispatch(self, ops: ModuleType, plan: Plan, rows: Tensor, keep: bool) -> Pending[Tensor]:
        """Start to send `rows [T, width]`, of any dtype, to the ranks of their experts. `[R, width]` will arrive.

        Unless `keep`, the result may be a buffer that the next dispatch overwrites.
        """

    @abstractmethod
    def combine(self, ops: ModuleType, plan: Plan, terms: Terms) -> Pending[Tensor]:
        """Start to send back `ops.sum_rows(*terms)`, `[R, width]`. The sum for each token will arrive, `[T, width]`."""

    def empty_plan(self, ids: Tensor, weights: Tensor) -> Plan:
        """For `torch.compile`: a plan of empty tensors, shaped as `plan` would return them."""
        raise NotImplementedError(f"{type(self).__name__} needs an empty_plan method for torch.compile")

    def choose_slots(self, ops: ModuleType, ids: Tensor, signature: Signature) -> Tensor:
        """The slot that serves each of a call's `ids`. With replicas, all ranks' counts decide that."""
        if self.placed is None:
            return ids
        tables = self.placed.tables(ids.device).split
        if not self.has_replicas:
            return ops.choose_slots(tables, ids, None, None)
        if self.placed.counting_on is None:  # a rank with another placement might not expect the counts
            self.agree(signature, ids.device)
            self.placed.counting_on = ids.device
        _, positions, offsets, _ = ops.group_by_key(ids, self.num_experts, strict=False)
        return ops.choose_slots(tables, ids, positions, ops.cut_groups(tables, self.gather(offsets), self.placed.rank))

    def gather(self, words: Tensor) -> Tensor:
        """Every rank's few int32 `words`, `[ranks, len(words)]`, valid until the next plan."""
        self._sent.bytes += words.nbytes * (self.group.size() - 1)
        return start_all_to_all(self.group, words.expand(self.group.size(), -1)).wait()

    def sum_replicas(self, gradient: Tensor) -> None:
        """Give each replica in `gradient [local slots, ...]` the sum over all replicas of its expert."""
        if self.placed and self.has_replicas:
            self._sent.bytes += self._sum_replicas(self.placed, self.group, gradient)

    def agree(self, signature: Signature, device: torch.device) -> None:
        """Raise ValueError on all ranks if their signatures differ, or if one calls `refuse`. Syncs with the host."""
        handshake.verify(handshake.exchange(self.group, handshake.header(signature, device)).tolist())

    def refuse(self, error: Exception | None, device: torch.device) -> None:
        """Stand in for `plan` in a call that has failed, here with `error` or else on another rank. All raise."""
        refusal = handshake.refusal(error, handshake.usable_device(self.group, device))
        handshake.verify(handshake.exchange(self.group, refusal).tolist(), error)

    @contextmanager
    def shared_errors(self, device: torch.device) -> Iterator[None]:
        """Wrap the work that precedes a plan, so that an error in it is raised on every rank."""
        try:
            yield
        except (TypeError, ValueError, RuntimeError) as error:
            if self.placed and self.placed.counting_on:  # the other ranks start with that
                self.gather(torch.zeros(self.num_experts + 1, dtype=torch.int32, device=self.placed.counting_on))
            self.refuse(error, device)
            raise

    def check(self, ids: Tensor, local_experts: int) -> None:
        """Raise unless a call with such `ids` and that many experts suits this transport."""
        if local_experts != len(self.local_experts):
            raise ValueError(
                f"this rank holds {len(self.local_experts)} of the {self.num_experts} experts, "
                f"but its weights have {local_experts}"
            )
        if self.group.name() == "nccl" and not ids.is_cuda:
            raise ValueError(f"the group uses NCCL, but x is on {ids.device}")
        if self.max_tokens is not None and len(ids) > self.max_tokens:
            raise ValueError(f"{len(ids)} tokens exceed the transport's max_tokens of {self.max_tokens}")

    @property
    def placement(self) -> Placement | None:
        """None for the default, in which rank r holds the r-th block of experts for good."""
        return None if self.placed is None else self.placed.placement

    @property
    def has_replicas(self) -> bool:
        return self.num_slots > self.num_experts

    @property
    def local_experts(self) -> Sequence[int]:
        return self.experts_on(self.group.rank())

    def experts_on(self, rank: int) -> Sequence[int]:
        return self.slots_on(rank) if self.placed is None else self.placed.placement.experts[rank]

    def slots_on(self, rank: int) -> range:
        return range(self._starts[rank], self._starts[rank + 1])

    def global_ids(self, local: Tensor) -> Tensor:
        """The experts at these indices of this rank's weights."""
        if self.placed is None or not self.local_experts:
            return local + self._starts[self.group.rank()]
        return self.placed.tables(local.device).experts[local]

    def homes(self, device: torch.device) -> Tensor:
        """`[2, slots]`: each slot's rank, and its index there."""
        return _homes(self._starts, device)

    @property
    def traffic(self) -> Traffic:
        return copy.copy(self._sent)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Share the group, which cannot be copied, so that a model can be."""
        twin = _alive[next(_serial_numbers)] = copy.copy(self)
        twin._sent = Traffic()
        if self.placed is not None:  # the copy's experts can move on their own
            twin.placed, twin.key = (
                Placed(self.placed.placement, self.placed.rank),
                f"{self.key}{next(_serial_numbers)}",
            )
        return twin


_serial_numbers = itertools.count()
_alive: "weakref.WeakValueDictionary[int, Transport]" = weakref.WeakValueDictionary()


def find_transport(key: str) -> Transport:
    """The newest with that `key`: an older one may belong to a destroyed group of the same name."""
    return next(transport for transport in reversed(list(_alive.values())) if transport.key == key)


@functools.cache
def _homes(starts: tuple[int, ...], device: torch.device) -> Tensor:
    places = [(rank, i) for rank, (start, end) in enumerate(itertools.pairwise(starts)) for i in range(end - start)]
    return handshake.constant(tuple(itertools.chain(*zip(*places, strict=True))), device).view(2, -1)
