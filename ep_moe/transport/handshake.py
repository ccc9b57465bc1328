"""How the ranks agree on each call before any row moves, and how one rank's error reaches the others."""

import copy
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.distributed.collective import start_all_to_all
from ep_moe.kernels.memory import lasting_copy
from ep_moe.layout.expert_layout import ExpertLayout
from ep_moe.transport import header
from ep_moe.transport.call_order import order_of
from ep_moe.transport.header import Refusal, Signature
from ep_moe.transport.speed import Speed
from ep_moe.transport.traffic import TrafficCounter

_COPY_OFFSET = 499  # This prime keeps a copy's serial number away from those of its neighbours.


class Flagged(Exception):
    """Some rank's header has the failure flag, and no text. Every rank must now call `header.explain`."""


class Handshake:
    """This one compares the ranks' headers on the host. A transport whose header travels otherwise has a subclass."""

    speed = Speed()  # A transport whose host never syncs cannot measure its link.

    def __init__(self, layout: ExpertLayout, counter: TrafficCounter) -> None:
        assert layout.group is not None
        self.group: ProcessGroup = layout.group
        self.num_experts = layout.num_experts
        self.counter = counter
        self.order = order_of(self.group)
        self.serial_number = self.order.number_transport()
        self._layers = 0
        self._counts_device: torch.device | None = None  # With replicas, the ranks share their counts on this device.
        self.loan_counts: Tensor | None = None  # While calls begin with counts for loans, a failing rank sends these.

    def number_layer(self) -> int:
        """Layers may share a transport, and each needs a number of its own in the order of calls."""
        self._layers += 1
        return self._layers - 1

    def agree(self, signature: Signature, device: torch.device) -> None:
        header.verify(header.exchange(self.group, header.whole(signature, device)).tolist())

    def is_settled(self) -> bool:
        """Whether all that decides the count of waves has been measured."""
        return self.speed.is_settled

    def agreed_waves(self, extras: Any, proposed: int) -> int:
        """The count of waves to run, given a plan's `extras` and the count in this rank's signature."""
        return proposed

    def finds_bad_ids(self, device: torch.device) -> bool:
        """Whether the transport's `plan` refuses an id that names no expert. If not, the host must look for one."""
        return False

    def sees_loads(self, signature: Signature, device: torch.device) -> bool:
        """Whether the transport's `plan` raises `CountsWanted` if the load passes the signature's `least_excess`."""
        return False

    # Errors

    def refuse(self, error: Exception, device: torch.device) -> None:
        """Take the place of `agree` on a rank whose call has failed. Raises `Refusal`, as the other ranks then do."""
        header.explain(self.group, error, device)

    def share_error(self, error: Exception, device: torch.device) -> None:
        """Tell the other ranks that this one failed before its plan.

        For bad input this raises the same error as they do. Otherwise it returns, and the caller raises its own.
        """
        self.order.next_call(self.serial_number, 0, device)
        if self._counts_device is not None:  # The others send their counts before their headers.
            self.gather(torch.zeros(self.num_experts + 1, dtype=torch.int32, device=self._counts_device))
        if self.loan_counts is not None:
            self.gather(self.loan_counts)
        is_bad_input = type(error) is RuntimeError or isinstance(error, (TypeError, ValueError))
        try:
            self.refuse(error, device)
        except Refusal:
            if is_bad_input:
                raise

    def abandon(self, error: BaseException) -> None:
        """Note that this rank failed between two collectives, where the others may still wait."""
        if not isinstance(error, Refusal):
            self.order.abandon_call(error, self.collectives_started)

    def collectives_started(self) -> tuple[int, ...]:
        """torch has no public count of a group's collectives."""
        return (self.group._get_sequence_number_for_group(),)  # type: ignore[attr-defined]

    # Counts that precede the header

    def gather(self, words: Tensor) -> Tensor:
        """Every rank's few int32 `words`, as `[ranks, len(words)]`. They are valid until the next plan."""
        ranks = self.group.size()
        self.counter.on_host.bytes += words.nbytes * (ranks - 1)
        return start_all_to_all(self.group, words.expand(ranks, -1)).wait()

    def gather_counts(self, signature: Signature, offsets: Tensor) -> Tensor:
        """`gather` for the counts that split a batch over replicas."""
        if self._counts_device is None:
            # A rank whose placement has no replicas sends no counts, so the ranks first agree on the placement.
            self.agree(signature, offsets.device)
            self._counts_device = offsets.device
        return self.gather(offsets)

    def gather_loan_counts(self, words: Tensor) -> Tensor:
        """`gather` for the counts from which loans are planned. All calls then begin so, while `loan_counts` is set."""
        if self.loan_counts is None or self.loan_counts.device != words.device:
            # Ones say that the rank has no assignments, and that it still expects counts in the next call.
            self.loan_counts = lasting_copy(torch.ones_like(words), words.device)
        return self.gather(words)

    def for_copy(self, counter: TrafficCounter) -> Self:
        """The handshake of a deep copy of the transport, whose calls must not pass for the original's."""
        twin = copy.copy(self)
        twin.counter = counter
        twin.serial_number += _COPY_OFFSET + self.order.calls
        twin._counts_device = None
        twin.loan_counts = None
        return twin
