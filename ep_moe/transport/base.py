"""What the pipeline needs from a transport."""

import copy
import functools
import operator
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import astuple, dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.config import MOST_CHUNKS, MOST_EXPERTS, WaveCount, require_at_most, require_waves
from ep_moe.distributed.collective import takes_cpu_tensors
from ep_moe.distributed.pending import Pending, start_all_to_all
from ep_moe.kernels import Kernels
from ep_moe.kernels.checks import check_ids
from ep_moe.kernels.types import Grouping, UnreducedRows, accumulator_dtype
from ep_moe.layout import replicas
from ep_moe.layout.choice import require_fit
from ep_moe.layout.placement import Placement
from ep_moe.layout.slots import Slots
from ep_moe.transport import handshake, registry, wave_count
from ep_moe.transport.call_order import order_of
from ep_moe.transport.handshake import Refusal, Signature
from ep_moe.transport.nodes import spans_launched_nodes
from ep_moe.transport.waves import Waves


class Plan(NamedTuple):
    """Where one chunk's tokens go, and what this rank's experts do with the `R` rows that arrive."""

    grouping: Grouping  # their assignments `[R, K]`, by local expert
    weights: Tensor  # [R, K]
    extras: tuple[Tensor, ...]  # whatever else the transport needs in order to move rows; kept for the backward


@dataclass
class Traffic:
    """Running totals of what this rank has sent."""

    assignments: int = 0  # (token, expert) pairs dispatched
    rows: int = 0  # the rows that carried them, those that stayed on this rank included
    bytes: int = 0  # to other ranks: rows and records, in dispatch, combine and their backward
    cross_node_rows: int = 0  # that `TwoLevelAllToAll` dispatched to another node

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*map(operator.add, astuple(self), astuple(other)))

    def __sub__(self, other: "Traffic") -> "Traffic":
        return Traffic(*map(operator.sub, astuple(self), astuple(other)))


class Transport(ABC):
    """Moves rows among the ranks of `group`. It keeps no per-call state, so layers may share one.

    A subclass implements `plan`, `dispatch` and `combine`, which all ranks call in the same order. They know nothing
    of autograd: `dispatch` and `combine` are each other's adjoint, so the backward calls the same two. Each takes
    `ops`, the backend's kernels. `TransportConfig` explains the options, which are fixed once it is built.

    The ids that `plan` gets are slot numbers: a slot is a place for an expert, and a rank's are `slots.on(rank)`.
    """

    headroom: float = 1  # of the plans' groupings
    max_imbalance: float | None = None
    seconds_a_wave = 200e-6  # for which each leaves the SMs idle
    has_idle_rows = True  # whether a row that no local expert wants may arrive

    def __init__(
        self,
        num_experts: int,
        group: ProcessGroup,
        max_tokens: int | None = None,
        *,
        chunks: int = 1,
        fp8: bool = False,
        placement: Placement | None = None,
        waves: WaveCount = "auto",
    ) -> None:
        require_at_most(MOST_EXPERTS, num_experts=num_experts)
        require_at_most(MOST_CHUNKS, chunks=chunks)
        require_waves(waves)
        require_group(group)
        if placement is not None:
            require_fit(placement, num_experts, group.size())
        self.num_experts, self.group = num_experts, group
        self.max_tokens, self.chunks, self.fp8 = max_tokens, chunks, fp8
        first = placement or Placement.contiguous(num_experts, group.size())
        self.slots = Slots(first, group.rank(), movable=placement is not None)
        self.waves, self.most_waves = waves, self._most_waves(waves)
        self.crosses_network = spans_launched_nodes(group) or group.size() > wave_count.RANKS_PER_NODE
        self.call_order = order_of(group)
        self.serial_number = self.call_order.number_transport()
        self.served_layers: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # the modules that use it
        self.layers_numbered = 0
        self._sent = Traffic()
        self._counting_on: torch.device | None = None  # with replicas, the counts' device, from the first call on
        self.has_empty_plan = type(self).empty_plan is not Transport.empty_plan
        # Transports with equal settings share a key, and so compiled code. That excludes a user's subclass, whose
        # settings are unknown, and a placement, which changes layer by layer.
        has_equals = placement is None and type(self).__module__.startswith(__package__)
        settings = type(self).__name__, group.group_name, group.rank(), num_experts, max_tokens, chunks, fp8, waves
        self.key = registry.enrol(self, repr(settings) if has_equals else None)

    @property
    def placement(self) -> Placement:
        return self.slots.placement

    @property
    def local_experts(self) -> list[int]:
        """The experts in this rank's weights, in order."""
        return list(self.placement.experts[self.slots.rank])

    @property
    def traffic(self) -> Traffic:
        return copy.copy(self._sent)

    def add_traffic(self, sent: Traffic) -> None:
        """Count what another transport has sent in this one's place."""
        self._sent += sent

    # What a subclass implements

    @abstractmethod
    def plan(self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature) -> Plan:
        """First `agree` on the `signature`. Then tell each rank its share of `ids` and `weights [T, K]`."""

    @abstractmethod
    def dispatch(self, ops: Kernels, plan: Plan, rows: Tensor, keep: bool) -> Pending[Tensor]:
        """Start to send `rows [T, width]`, of any dtype, to the ranks of their experts. `[R, width]` will arrive.

        Unless `keep`, the result may be a buffer that the next dispatch overwrites.
        """

    @abstractmethod
    def combine(self, ops: Kernels, plan: Plan, terms: UnreducedRows) -> Pending[Tensor]:
        """Start to send back `ops.sum_rows(*terms)`, `[R, width]`. The sum for each token will arrive, `[T, width]`."""

    def empty_plan(self, ids: Tensor, weights: Tensor) -> Plan:
        """Optional: a plan of empty tensors, shaped as `plan` would return them. Without it, the graph breaks here."""
        raise NotImplementedError(f"{type(self).__name__} needs an empty_plan method for torch.compile")

    def combine_reduced(self, ops: Kernels, plan: Plan, rows: Tensor) -> Pending[Tensor]:
        """`combine` for `rows [R, width]` that need no further sum here."""
        positions = plan.grouping.positions
        own = torch.arange(rows.shape[0], dtype=positions.dtype, device=rows.device).unsqueeze(1)
        if self.has_idle_rows:
            own = own.masked_fill(positions.amax(1, keepdim=True) < 0, -1)
        return self.combine(ops, plan, UnreducedRows(rows, own))

    # Waves, for the transports of this package

    def start_waves(self, ops: Kernels, plan: Plan, rows: Tensor, count: int) -> Waves:
        """`dispatch` in `count > 1` waves."""
        raise NotImplementedError

    def spare_sms(self, device: torch.device, sms: int) -> int:
        """How many of a GPU's `sms` the transfers need."""
        raise NotImplementedError

    def count_waves(self, sizes: wave_count.Sizes, device: torch.device) -> int:
        """For the signature of a call."""
        if self.waves != "auto":
            return self.most_waves
        costs = self.spare_sms(device, wave_count.SMS), self.seconds_a_wave
        return wave_count.best_count(sizes, self.slots.world_size, self.slots.sections, *costs, self.crosses_network)

    def early_waves(self, sizes: wave_count.Sizes, count: int) -> int:
        """How many of a backward's `count` waves hide its dispatch. The ranks must agree on it."""
        return wave_count.early_count(sizes, self.slots.world_size, self.slots.sections, count, self.crosses_network)

    def agreed_waves(self, plan: Plan, proposed: int) -> int:
        """The count to run, given the one in this rank's signature."""
        return proposed

    def needs_sections(self, signature: Signature) -> bool:
        """Whether a plan has `find_sections` among its extras. In training they must not depend on the sizes."""
        return signature.waves > 1 or (signature.output_requires_grad and self.most_waves > 1)

    def _most_waves(self, waves: WaveCount) -> int:
        """Waves would go around a subclass's own `plan`, `dispatch` or `combine`."""
        kind, methods = type(self), ("plan", "dispatch", "combine")
        owner = next(base for base in kind.__mro__ if "start_waves" in vars(base))
        if owner is Transport or any(getattr(kind, name) is not getattr(owner, name) for name in methods):
            if waves not in ("auto", 1):
                raise ValueError(f"{kind.__name__} has transfers of its own, which run as one wave; leave out waves")
            return 1
        if waves == "auto":
            return self.slots.sections if self.group.size() > 1 else 1
        return min(waves, self.slots.sections)

    # Opening a call

    def check(self, ids: Tensor, local_experts: int) -> None:
        """Raise unless a call with such `ids` and that many experts suits this transport."""
        if local_experts != self.slots.local_count:
            raise ValueError(
                f"this rank holds {self.slots.local_count} of the {self.num_experts} experts, "
                f"but its weights have {local_experts}"
            )
        if not (ids.is_cuda or takes_cpu_tensors(self.group)):
            raise ValueError(f"the group uses NCCL, but x is on {ids.device}")
        if self.max_tokens is not None and len(ids) > self.max_tokens:
            raise ValueError(f"{len(ids)} tokens exceed the transport's max_tokens of {self.max_tokens}")
        if not self.finds_bad_ids(ids.device):
            check_ids(ids, self.num_experts)

    def check_assignments(self, ids: Tensor) -> None:
        """Raise unless each of them can travel as a token of its own."""
        if self.max_tokens is not None and ids.numel() > self.max_tokens:
            raise ValueError(
                f"with invariant=True each of the {ids.numel()} assignments travels as a token, which exceeds "
                f"{type(self).__name__}'s max_tokens of {self.max_tokens}; multiply that by top_k"
            )

    def finds_bad_ids(self, device: torch.device) -> bool:
        """Whether `plan` refuses an id that names no expert. If not, `check` does, at the cost of a host sync."""
        return False

    def plan_chunks(self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature) -> list[Plan]:
        """Plan every chunk before the first is sent, since a host sync in between would leave the device idle."""
        weights = weights.detach().to(accumulator_dtype(signature.dtype))
        gather_counts = functools.partial(self._gather_counts, signature)
        plans = []
        for chunk_ids, chunk_weights in zip(in_chunks(ids, self.chunks), in_chunks(weights, self.chunks), strict=True):
            # Each chunk is split over the replicas by itself, because the ranks' room and time go by the chunk.
            slots = self.slots.choose(ops, chunk_ids, gather_counts)
            plans.append(self.plan(ops, slots, chunk_weights, signature))
        return plans

    def agree(self, signature: Signature, device: torch.device) -> None:
        """Raise ValueError on all ranks if their signatures differ, or if one calls `refuse`. Syncs with the host."""
        handshake.verify(handshake.exchange(self.group, handshake.header(signature, device)).tolist())

    def refuse(self, error: Exception, device: torch.device) -> None:
        """Call this in place of `agree` when the call has failed on this rank. Every rank then raises."""
        handshake.explain(self.group, error, device)

    def shared_errors(self, device: torch.device) -> AbstractContextManager[None]:
        """Wrap the work that precedes a plan, so that an error in it is raised on every rank."""
        return self._refusing(device)

    @contextmanager
    def _refusing(self, device: torch.device) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.call_order.next_call(self.serial_number, device)
            if self._counting_on is not None:  # the others send their counts before their headers
                self.gather(torch.zeros(self.num_experts + 1, dtype=torch.int32, device=self._counting_on))
            try:
                self.refuse(error, device)
            except Refusal:
                if type(error) is RuntimeError or isinstance(error, (TypeError, ValueError)):  # bad input
                    raise
            raise

    def collectives_started(self) -> tuple[int, ...]:
        """How many collectives this rank has started."""
        return (self.group._get_sequence_number_for_group(),)  # type: ignore[attr-defined]

    # Replicas

    def gather(self, words: Tensor) -> Tensor:
        """Every rank's few int32 `words`, `[ranks, len(words)]`, valid until the next plan."""
        self._sent.bytes += words.nbytes * (self.group.size() - 1)
        return start_all_to_all(self.group, words.expand(self.group.size(), -1)).wait()

    def sum_replicas(self, gradient: Tensor) -> None:
        """Give each replica in `gradient [local slots, ...]` the sum over all replicas of its expert."""
        self._sent.bytes += replicas.sum_among_holders(self.slots, self.group, gradient)

    def _gather_counts(self, signature: Signature, offsets: Tensor) -> Tensor:
        if self._counting_on is None:  # agree first: a rank whose placement has no replicas sends no counts
            self.agree(signature, offsets.device)
            self._counting_on = offsets.device
        return self.gather(offsets)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Share the group, which cannot be copied, so that a model can be."""
        twin, movable = copy.copy(self), self.slots.movable
        twin.slots, twin._sent, twin._counting_on = Slots(self.placement, self.slots.rank, movable), Traffic(), None
        twin.serial_number, twin.served_layers = self.serial_number + 499 + self.call_order.calls, weakref.WeakSet()
        twin.key = registry.enrol(twin, None if movable else self.key)
        return twin


def require_group(group: object) -> None:
    if not isinstance(group, ProcessGroup):
        raise TypeError(f"group must be a process group, such as torch.distributed.group.WORLD, not {group!r}")


def in_chunks(tensor: Tensor, count: int) -> Sequence[Tensor]:
    if count == 1:
        return [tensor]
    length = tensor.shape[0]
    return tensor.split([length * (i + 1) // count - length * i // count for i in range(count)])
