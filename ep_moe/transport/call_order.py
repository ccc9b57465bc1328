"""Keeping the ranks of a group in step. Collectives pair up by their order alone, whichever layer they belong to."""

import contextlib
import weakref
from collections.abc import Callable

import torch
from torch.distributed import ProcessGroup

from ep_moe.transport.handshake import ANY, STEPS

_OUT_OF_STEP = (
    "an earlier call failed on this rank between two collectives, and not at the same point on all the others, so the "
    "ranks are out of step; restart the job"
)


class CallOrder:
    """What this rank has done on one group, as far as the others must have done the same."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = weakref.ref(group)  # the group owns this, so this must not own the group
        self.calls = 0
        self.is_hidden = False  # a CUDA graph or compiled code holds calls, and the host cannot tell which
        self._built = self._backwards = 0  # since the last call: the transports built, and a digest of the backwards
        self._failures, self._failed_at = 0, ""

    def number_transport(self) -> int:
        """Counted from the last call, so that a transport which only one rank built shifts no numbers after that."""
        self._built += 1
        return 211 * self.calls + self._built

    def note_backward(self, call: int) -> None:
        """A backward has no header of its own, so the next call's header vouches for it."""
        self._backwards = (31 * self._backwards + self.calls - call + 1) % STEPS

    def next_call(self, layer: int, device: torch.device) -> int:
        """The `step` of its signature. Every rank comes here once a call, even one that refuses it."""
        if self._failed_at:
            self._require_equal_failures()
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            self.is_hidden = True
        step = ANY if self.is_hidden else (layer + self._backwards) % STEPS
        self.calls, self._built, self._backwards = self.calls + 1, 0, 0
        return step

    def abandon_call(self, error: BaseException, progress: Callable[[], object]) -> None:
        """Tell the others, through the group's store, how many collectives this rank had started when it failed.

        If all failed at the same point, as when all run out of memory, they can go on. If not, this rank's next
        collective would meet one of another size, and gloo would abort the process.
        """
        group = self._group()
        if group is None or group.size() == 1 or group.name() == "simulated" or self._failed_at:
            return  # a simulation compares its ranks' collectives itself
        error.add_note("Unless the other ranks failed too, they wait for this one until the process group's timeout.")
        self._failures, self._failed_at = self._failures + 1, "an unknown point"
        with contextlib.suppress(RuntimeError, AttributeError):  # neither may hide `error`
            self._failed_at = repr(progress())
            group.get_group_store().set(self._key(group.rank()), self._failed_at)

    def _require_equal_failures(self) -> None:
        group = self._group()
        assert group is not None
        try:
            points = {group.get_group_store().get(self._key(rank)).decode() for rank in range(group.size())}
        except RuntimeError as error:  # the store has timed out
            raise RuntimeError(_OUT_OF_STEP) from error
        if points != {self._failed_at}:
            raise RuntimeError(_OUT_OF_STEP)
        self._failed_at, self._backwards = "", 0

    def _key(self, rank: int) -> str:
        return f"ep_moe/failure/{self._failures}/{rank}"


_orders: "weakref.WeakKeyDictionary[ProcessGroup, CallOrder]" = weakref.WeakKeyDictionary()


def order_of(group: ProcessGroup) -> CallOrder:
    if group not in _orders:
        _orders[group] = CallOrder(group)
    return _orders[group]
