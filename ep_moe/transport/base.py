"""What the pipeline needs from a transport."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.config import MOST_CHUNKS, MOST_EXPERTS, Borrow, WaveCount, require_at_most, require_borrow, require_waves
from ep_moe.distributed.collective import require_group, takes_cpu_tensors
from ep_moe.distributed.pending import Pending
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import Grouping, UnreducedRows
from ep_moe.layout.expert_layout import ExpertLayout
from ep_moe.layout.placement import Placement
from ep_moe.support import require_compatible
from ep_moe.transport import wave_count
from ep_moe.transport.borrowing.borrower import Borrower, make_borrower
from ep_moe.transport.exchange import Exchange
from ep_moe.transport.handshake import Handshake
from ep_moe.transport.header import Signature
from ep_moe.transport.nodes import launched_ranks_per_node, spans_launched_nodes
from ep_moe.transport.registry import Registry
from ep_moe.transport.traffic import Traffic, TrafficCounter

Extras = TypeVar("Extras", bound=tuple[Tensor | None, ...], covariant=True)
TRANSPORTS: Registry["Transport"] = Registry()


class Plan(NamedTuple, Generic[Extras]):
    """Where one chunk's tokens go, and what this rank's experts do with the `R` rows that arrive.

    Attributes:
        grouping: Those rows' assignments `[R, K]`, sorted by local expert.
        weights: Their routing weights, `[R, K]`.
        extras: The other tensors that the transport needs in order to move rows. They are kept for the backward.
    """

    grouping: Grouping
    weights: Tensor
    extras: Extras


class Transport(ABC):
    """Moves rows among the ranks of `group`. It keeps no per-call state, so layers may share one.

    A subclass implements `plan`, `dispatch` and `combine`, which all ranks call in the same order. They know nothing
    of autograd: `dispatch` and `combine` are each other's adjoint, so the backward calls the same two. Each takes
    `ops`, the backend's kernels. `TransportConfig` explains the options, which are fixed once it is built.

    The ids that `plan` gets are slot numbers: a slot is a place for an expert, and a rank's are `slots.on(rank)`.
    If its plans' `extras` are a named tuple, a subclass sets `extras_type` to that class.
    """

    extras_type: type[tuple[Any, ...]] = tuple
    handshake_type: Callable[[ExpertLayout, TrafficCounter], Handshake] = Handshake
    moves_rows = True  # False on one device, where rows and routing weights arrive as the very tensors that were sent.
    has_idle_rows = True  # A row may arrive that no local expert wants.
    headroom: float = 1  # This is the `headroom` of the plans' groupings.
    max_imbalance: float | None = None
    borrower: Borrower | None = None
    streams = False  # If so, it overlaps within one wave, and its `plan` also takes the rows that will be sent.
    wave_overhead_seconds = 200e-6  # Each extra wave leaves the GPU idle for this long.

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
        borrow: Borrow = "auto",
    ) -> None:
        require_at_most(MOST_EXPERTS, num_experts=num_experts)
        require_at_most(MOST_CHUNKS, chunks=chunks)
        require_waves(waves)
        require_borrow(borrow)
        require_group(group)
        self.num_experts = num_experts
        self.group = group
        self.max_tokens = max_tokens
        self.chunks = chunks
        self.fp8 = fp8
        self.waves = waves
        self.borrow = borrow

        self.layout = ExpertLayout(num_experts, group, placement)
        self.slots = self.layout.slots
        self.counter = TrafficCounter()
        self.handshake = self.handshake_type(self.layout, self.counter)

        self.has_empty_plan = type(self).empty_plan is not Transport.empty_plan
        self.has_own_transfers = _has_own_transfers(type(self))
        require_compatible(waves=waves not in ("auto", 1), own_transfers=self.has_own_transfers)
        self.most_waves = 1 if self.has_own_transfers else wave_count.most_waves(waves, self.slots)
        spans_nodes = spans_launched_nodes(group)
        self.crosses_network = spans_nodes or group.size() > wave_count.RANKS_PER_NODE
        self.borrower = borrower_for(self, launched_ranks_per_node(group) if spans_nodes else group.size())

        # Transports with equal settings share a key, and so compiled code. That excludes a user's subclass, whose
        # settings are unknown, and a placement, which changes layer by layer.
        has_equals = placement is None and type(self).__module__.startswith(__package__)
        settings = (
            type(self).__name__,
            group.group_name,
            group.rank(),
            num_experts,
            max_tokens,
            chunks,
            fp8,
            waves,
            borrow,
        )
        self.key = TRANSPORTS.enrol(self, repr(settings) if has_equals else None)

    @property
    def local_experts(self) -> list[int]:
        """The experts in this rank's weights, in order."""
        return self.layout.local_experts

    @property
    def traffic(self) -> Traffic:
        """What this rank has sent and computed. With a `max_tokens`, reading it may sync with the host."""
        return self.counter.total()

    # A subclass implements these three.

    @abstractmethod
    def plan(self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature) -> Plan[Any]:
        """First `agree` on the `signature`. Then tell each rank its share of `ids` and `weights [T, K]`."""

    @abstractmethod
    def dispatch(self, ops: Kernels, plan: Plan[Any], rows: Tensor, keep: bool) -> Pending[Tensor]:
        """Start to send `rows [T, width]`, of any dtype, to the ranks of their experts. `[R, width]` will arrive.

        Unless `keep`, the result may be a buffer that the next dispatch overwrites.
        """

    @abstractmethod
    def combine(self, ops: Kernels, plan: Plan[Any], outputs: UnreducedRows) -> Pending[Tensor]:
        """Start to send back `ops.sum_rows(*outputs)`, `[R, width]`. Each token's sum will arrive, `[T, width]`."""

    # A subclass may use or replace these.

    def agree(self, signature: Signature, device: torch.device) -> None:
        """Raise ValueError on all ranks if their signatures differ, or if one has bad input. Syncs with the host."""
        self.handshake.agree(signature, device)

    def check(self, ids: Tensor, invariant: bool) -> None:
        """Raise unless the transport has room for a call with `ids` of this shape, and can reach their device."""
        if not (ids.is_cuda or takes_cpu_tensors(self.group)):
            raise ValueError(f"the group uses NCCL, but x is on {ids.device}")
        if self.max_tokens is None:
            return
        if len(ids) > self.max_tokens:
            raise ValueError(f"{len(ids)} tokens exceed the transport's max_tokens of {self.max_tokens}")
        if invariant and ids.numel() > self.max_tokens:
            raise ValueError(
                f"with invariant=True each of the {ids.numel()} assignments travels as a token, which exceeds "
                f"{type(self).__name__}'s max_tokens of {self.max_tokens}; multiply that by top_k"
            )

    def combine_reduced(self, ops: Kernels, plan: Plan[Any], rows: Tensor) -> Pending[Tensor]:
        """`combine` for `rows [R, width]` that need no further sum on this rank."""
        positions = plan.grouping.positions
        own_row = torch.arange(rows.shape[0], dtype=positions.dtype, device=rows.device).unsqueeze(1)
        if self.has_idle_rows:
            own_row = own_row.masked_fill(positions.amax(1, keepdim=True) < 0, -1)
        return self.combine(ops, plan, UnreducedRows(rows, own_row))

    def empty_plan(self, ids: Tensor, weights: Tensor) -> Plan[Any]:
        """A plan of empty tensors, shaped as `plan` would return them. Without it, a compiled graph breaks here."""
        raise NotImplementedError(f"{type(self).__name__} needs an empty_plan method for torch.compile")

    # The transports of this package also overlap their transfers with the experts, in waves.

    def count_waves(self, sizes: wave_count.Sizes, device: torch.device) -> int:
        """The count that this rank proposes for a chunk of these sizes."""
        if self.waves != "auto" or self.most_waves == 1:
            return self.most_waves
        return wave_count.best_count(
            sizes,
            self.slots.world_size,
            self.slots.sections,
            self.spare_sms(device, wave_count.SMS),
            self.wave_overhead_seconds,
            wave_count.rate_of_link(self.handshake.speed.bytes_per_second, self.crosses_network),
        )

    def spare_sms(self, device: torch.device, sms: int) -> int:
        """How many of a GPU's `sms` the GEMMs must leave to the transfers."""
        return 0

    def start_waves(self, ops: Kernels, plan: Plan[Any], rows: Tensor, count: int) -> Exchange:
        """`dispatch` in `count > 1` waves. A transport without this method is never asked for more than one."""
        raise NotImplementedError(f"{type(self).__name__} runs as one wave")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy shares the group, which cannot be copied, so that a model can be."""
        twin = copy.copy(self)
        twin.layout = copy.deepcopy(self.layout, memo)
        twin.slots = twin.layout.slots
        twin.counter = TrafficCounter()
        twin.handshake = self.handshake.for_copy(twin.counter)
        twin.key = TRANSPORTS.enrol(twin, None if self.layout.is_movable else self.key)
        return twin


def borrower_for(transport: Transport, ranks_per_node: int | None) -> Borrower | None:
    """None if the transport never borrows. `ranks_per_node` is None if the nodes differ in size."""
    # Without a host sync, every rank sends experts for all scratch slots, which never pays. Nor does "auto" know the
    # link of a user's transport, or that of nodes whose sizes differ.
    may_pay = transport.max_tokens is None and not transport.has_own_transfers and ranks_per_node is not None
    if transport.borrow == "auto" and not may_pay:
        return None
    return make_borrower(transport.borrow, transport.slots, ranks_per_node or transport.group.size())


def with_scratch_slots(transport: Transport) -> Transport:
    """The same transport for a call that may borrow. It shares the handshake and the counters."""
    assert transport.borrower is not None
    twin = copy.copy(transport)
    twin.slots = transport.borrower.slots_with_scratch
    twin.most_waves = min(transport.most_waves, twin.slots.sections)
    return twin


def _has_own_transfers(kind: type[Transport]) -> bool:
    """Whether the class has a `plan`, `dispatch` or `combine` that its `start_waves` does not know of."""
    owner = next(base for base in kind.__mro__ if "start_waves" in vars(base))
    return any(getattr(kind, name) is not getattr(owner, name) for name in ("plan", "dispatch", "combine"))
