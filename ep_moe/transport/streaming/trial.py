"""Choosing between peer memory and NCCL for a group, by trying both.

The trial runs the real protocol on the form of the group's first call. It compares the results with NCCL's bit for bit,
and times a round trip of each. Its waits give up instead of failing, so a link that loses writes cannot hang it.
"""

import functools
import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.distributed.collective import gather_objects
from ep_moe.distributed.pending import Pending
from ep_moe.kernels.types import UnreducedRows
from ep_moe.kernels.types.streams import MOST_PEERS
from ep_moe.layout.slots import Slots
from ep_moe.transport import peer_access
from ep_moe.transport.all_to_all import AllToAll
from ep_moe.transport.base import Plan
from ep_moe.transport.header import ANY, Signature
from ep_moe.transport.peer_access import NoPeerAccess
from ep_moe.transport.streaming.exchange import InlineExchange, OverlappedExchange, StreamedExchange, StreamedRoutes
from ep_moe.transport.streaming.link import Link
from ep_moe.transport.streaming.planning import plan_streams, room_for
from ep_moe.transport.traffic import Traffic

# Each round has other rows and other routing, so that a stale buffer shows.
_CHECKS: tuple[type[StreamedExchange], ...] = OverlappedExchange, InlineExchange, OverlappedExchange
_TIMINGS = 3
_SM_SHARES = 1 / 32, 1 / 16, 1 / 8, 3 / 16, 1 / 4
_SECONDS_FOR_TIMINGS = 0.8  # A slow link gets fewer timings, so that the whole trial stays short.
_NEAR_THE_BEST = 1.15  # More SMs must save this much of the transfer, since the GEMMs lose them.
_TIMEOUT = 30.0  # Ranks compile the kernels during the trial, and may be this far apart.


@dataclass
class LinkChoice:
    """All ranks of a group have the same.

    Attributes:
        link: The group's link, or None for NCCL.
        reason: Why, in words.
        seconds_by_sms: The time of a streamed round trip, on the slowest rank, for each count of SMs.
        nccl_seconds: The same over NCCL.
    """

    is_made: bool = False
    link: Link | None = None
    reason: str = "no call has run on a GPU yet"
    seconds_by_sms: dict[int, float] = field(default_factory=dict)
    nccl_seconds: float | None = None

    def __str__(self) -> str:
        if self.link is None:
            return f"rows move by all-to-alls, because {self.reason}"
        return f"rows stream through peer memory on {self.link.sms} SMs, because {self.reason}"


_choices: "weakref.WeakKeyDictionary[ProcessGroup, LinkChoice]" = weakref.WeakKeyDictionary()


def choice_of(group: ProcessGroup) -> LinkChoice:
    return _choices.setdefault(group, LinkChoice())


def choose_link(
    choice: LinkChoice, kind: type[Link], group: ProcessGroup, slots: Slots, signature: Signature, device: torch.device
) -> None:
    """A collective, which fills in the `choice`."""
    try:
        with torch.no_grad():
            choice.link = _Trial(choice, kind, group, slots, signature, device).run()
    except NoPeerAccess as error:
        choice.reason = error.reason
    choice.is_made = True
    if group.rank() == 0:
        level = logging.WARNING if choice.link is None else logging.INFO
        logging.getLogger("ep_moe").log(level, "Between these %d ranks, %s", group.size(), choice)


class _Round(NamedTuple):
    """One rank's made-up call."""

    ids: Tensor
    weights: Tensor
    x: Tensor


class _Trial:
    def __init__(
        self,
        choice: LinkChoice,
        kind: type[Link],
        group: ProcessGroup,
        slots: Slots,
        signature: Signature,
        device: torch.device,
    ) -> None:
        for reason in gather_objects(_unsupported_reason(kind, group, device), group, device):
            if reason is not None:
                raise NoPeerAccess(reason)
        self.choice = choice
        self.slots = slots
        self.signature = signature._replace(waves=1, output_requires_grad=False, step=ANY)
        self.link = kind(group, device)
        self.nccl = AllToAll(slots.placement.num_experts, group, placement=slots.placement, waves=1)
        # A generator of its own leaves the user's random numbers as they are.
        self.generator = torch.Generator(device).manual_seed(group.rank())

    def run(self) -> Link:
        """Raises `NoPeerAccess` on all ranks if NCCL is the choice."""
        link = self.link
        own_timeout = link.timeout
        link.timeout = min(own_timeout, _TIMEOUT)
        link.must_arrive = False
        rounds = [self._make_round() for _ in _CHECKS]
        direct_plans = [self.nccl.plan_directly(link.ops, ids, weights, self.signature) for ids, weights, _ in rounds]
        self._make_room(rounds, direct_plans)
        self._probe_writes()

        for kind, call, direct_plan in zip(_CHECKS, rounds, direct_plans, strict=True):
            expected = self._over_nccl(direct_plan, call.x)
            plan = peer_access.on_every_rank(link.gather, functools.partial(self._check, kind, call, expected))
        self._time(direct_plan, plan, call.x)
        link.timeout = own_timeout
        link.must_arrive = True
        return link

    def _make_round(self) -> _Round:
        """Even routing, with enough rows to fill the link, and a count of tokens that differs from rank to rank."""
        signature = self.signature
        link = self.link
        top_k = 1 if signature.invariant else signature.top_k
        row_bytes = signature.hidden_size * signature.dtype.itemsize
        tokens = min(link.trial_bytes // (row_bytes * top_k), 2**15) + 1 + link.rank
        ids = torch.randint(self.slots.count, (tokens, top_k), generator=self.generator, device=link.device)
        weights = torch.rand(tokens, top_k, generator=self.generator, device=link.device, dtype=torch.float32)
        x = torch.rand(
            tokens, signature.hidden_size, generator=self.generator, device=link.device, dtype=signature.dtype
        )
        return _Round(ids, weights, x)

    def _make_room(self, rounds: list[_Round], direct_plans: list[Plan]) -> None:
        """The checks must not grow the buffers, since a rank that has failed would not join that collective."""
        most_rows = torch.stack([plan.extras.splits[0] for plan in direct_plans]).amax(0).tolist()
        ids = rounds[0].ids
        by_sender, assignments = zip(*self.link.gather((most_rows, ids.numel())), strict=True)
        row_counts = list(zip(*by_sender, strict=True))
        if not self.link.grow(room_for(self.signature, ids.shape[1], row_counts, max(assignments))):
            raise NoPeerAccess("a GPU has no memory left for the buffers")

    def _probe_writes(self) -> None:
        """A driver may offer peer access on a board that drops the writes. This shows that with no kernel's wait."""
        link = self.link
        for target in link.peers.targets:
            target.message.fill_(link.rank + 1)  # This is a kernel's write. A copy engine may take another route.
        self._meet()
        arrived = link.memory.messages[:, 0, 0].tolist()
        lost = [writer for writer, word in enumerate(arrived) if word != writer + 1]
        for reader, writers in enumerate(link.gather(lost)):
            if writers:
                raise NoPeerAccess(peer_access.lost_write_reason(writers[0], reader))

    def _over_nccl(self, plan: Plan, x: Tensor) -> list[Tensor]:
        """The rows that arrive, the tokens' sums, and the sums of the routing weights."""
        ops = self.link.ops
        arrived = self.nccl.dispatch(ops, plan, x, keep=True).wait()
        outputs = self._outputs(plan, arrived)
        sums = self.nccl.combine(ops, plan, outputs).wait()
        return [arrived, sums, self.nccl.combine_reduced(ops, plan, _defined_weights(plan)).wait()]

    def _check(self, kind: type[StreamedExchange], call: _Round, expected: list[Tensor]) -> Plan[StreamedRoutes]:
        link = self.link
        ids, weights, x = call
        try:
            plan = plan_streams(link, self.slots, ids, weights, self.signature, Traffic())
            assert plan is not None
            exchange = kind(link, plan, x, self.slots, Traffic())
            arrived = exchange.lasting(exchange.arrivals[0].wait())
            returned = exchange.combine_gradients(self._outputs(plan, arrived), _defined_weights(plan), _unused)
            found = [arrived, *(pending.wait() for pending in returned if pending is not None)]
        except Exception as error:  # Triton's front end, its passes, ptxas and its launcher each raise their own kinds.
            last_line = str(error).strip().rpartition("\n")[2]
            raise NoPeerAccess(f"the trial failed on rank {link.rank}: {last_line}") from error
        if not all(map(torch.equal, found, expected)):
            raise NoPeerAccess(f"the rows that rank {link.rank} got through peer memory differ from NCCL's")
        return plan

    def _time(self, direct_plan: Plan, plan: Plan[StreamedRoutes], x: Tensor) -> None:
        link = self.link
        ops = link.ops
        choice = self.choice
        outputs = self._outputs(plan, x.new_ones(len(plan.weights), x.shape[1]))

        def over_nccl() -> None:
            self.nccl.dispatch(ops, direct_plan, x, keep=True).wait()
            self.nccl.combine(ops, direct_plan, outputs).wait()

        def streamed() -> None:
            exchange = OverlappedExchange(link, plan, x, self.slots, Traffic())
            exchange.arrivals[0].wait()
            exchange.combine(outputs).wait()

        choice.nccl_seconds = self._seconds(over_nccl)
        all_sms = ops.count_sms(link.device)
        spent = 0.0
        # The likeliest counts come first.
        for share in sorted(_SM_SHARES, key=lambda share: abs(share - 1 / 8)):
            link.sms = max(int(share * all_sms), 1)
            if link.sms not in choice.seconds_by_sms and spent < _SECONDS_FOR_TIMINGS / 2:
                choice.seconds_by_sms[link.sms] = self._seconds(streamed)
                spent += (_TIMINGS + 1) * choice.seconds_by_sms[link.sms]
        link.sms = fewest_sms(choice.seconds_by_sms)
        seconds = choice.seconds_by_sms[link.sms]
        times = f"a trial's round trip took {1e3 * seconds:.2f} ms through peer memory"
        times += f" and {1e3 * choice.nccl_seconds:.2f} ms over NCCL"
        if seconds > link.slowest_over_nccl * choice.nccl_seconds:
            raise NoPeerAccess(times)
        choice.reason = f"the results had NCCL's bits, and {times}"

    def _seconds(self, round_trip: Callable[[], None]) -> float:
        """On the slowest rank."""
        return max(self.link.gather(self.link.time(round_trip, _TIMINGS)))

    def _outputs(self, plan: Plan, arrived: Tensor) -> UnreducedRows:
        """Those of experts that return their input."""
        grouping = plan.grouping
        rows = self.link.ops.spread_rows(arrived, grouping.positions, len(grouping.assignments))
        return UnreducedRows(rows, grouping.positions, plan.weights)

    def _meet(self) -> None:
        self.link.current_stream().synchronize()
        self.link.gather(None)


def fewest_sms(seconds_by_sms: dict[int, float]) -> int:
    best = min(seconds_by_sms.values())
    return min(sms for sms, seconds in seconds_by_sms.items() if seconds <= _NEAR_THE_BEST * best)


def _unsupported_reason(kind: type[Link], group: ProcessGroup, device: torch.device) -> str | None:
    if group.size() > MOST_PEERS:
        return f"the group has over {MOST_PEERS} ranks"
    return kind.unsupported_reason(group, device)


def _defined_weights(plan: Plan) -> Tensor:
    return plan.weights.masked_fill(plan.grouping.positions < 0, 0)


def _unused(rows: Tensor) -> Pending[Tensor]:
    raise AssertionError("the routing weights ride with the rows")
