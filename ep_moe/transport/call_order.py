"""Keeping the ranks of a group in step. Collectives pair up by their order alone, whichever layer they belong to."""

import contextlib
import weakref
from collections.abc import Callable

import torch
from torch.distributed import ProcessGroup

from ep_moe.transport.header import ANY, STEPS

# These primes spread small numbers over a digest's values, so that different orders seldom share one.
_CALL_STRIDE = 211
_LAYER_STRIDE = 97
_DIGEST_BASE = 31
_OUT_OF_STEP = (
    "an earlier call failed on this rank between two collectives, and not at the same point on all the others, so the "
    "ranks are out of step; restart the job"
)


class CallOrder:
    """What this rank has done on one group, as far as the others must have done the same."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = weakref.ref(group)  # The group owns this object, so the reverse would be a cycle.
        self.calls = 0
        # This is set for good once a CUDA graph or compiled code has made a call, since the host cannot follow those.
        self.order_check_disabled = False
        # This is set for good by compiled code alone, whose plans must have all their tensors, and which has no audits.
        self.is_compiled = False
        self._transports_built = 0  # This counts from the last call.
        self._backwards = 0  # This is a digest of the backwards since the last call.
        self._failures = 0
        self._failed_at = ""

    def number_transport(self) -> int:
        """Numbers restart at each call, so a transport that only one rank built shifts no number after that call."""
        self._transports_built += 1
        return _CALL_STRIDE * self.calls + self._transports_built

    def note_compiled_call(self) -> None:
        """Layers with equal settings share compiled code, so it cannot say which one is running."""
        self.order_check_disabled = True
        self.is_compiled = True

    def note_backward(self, call: int) -> None:
        """A backward has no header of its own, so the next call's header vouches for it."""
        self._backwards = (_DIGEST_BASE * self._backwards + self.calls - call + 1) % STEPS

    def next_call(self, transport: int, layer: int, device: torch.device) -> int:
        """The `step` of the call's signature, from the numbers of its transport and of its layer.

        Every rank comes here once per call, even a rank that refuses it.
        """
        if self._failed_at:
            self._require_equal_failures()
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            self.order_check_disabled = True
        step = ANY if self.order_check_disabled else (transport + _LAYER_STRIDE * layer + self._backwards) % STEPS
        self.calls += 1
        self._transports_built = 0
        self._backwards = 0
        return step

    def abandon_call(self, error: BaseException, progress: Callable[[], object]) -> None:
        """Tell the others, through the group's store, how many collectives this rank had started when it failed.

        If all failed at the same point, as when all run out of memory, they can go on. If not, this rank's next
        collective would meet one of another size, and gloo would abort the process.
        """
        group = self._group()
        if group is None or group.size() == 1 or group.name() == "simulated" or self._failed_at:
            return  # A simulation compares its ranks' collectives itself.
        error.add_note("Unless the other ranks failed too, they wait for this one until the process group's timeout.")
        self._failures += 1
        self._failed_at = "an unknown point"
        with contextlib.suppress(RuntimeError, AttributeError):  # Neither may hide `error`.
            self._failed_at = repr(progress())
            group.get_group_store().set(self._key(group.rank()), self._failed_at)

    def _require_equal_failures(self) -> None:
        group = self._group()
        assert group is not None
        try:
            points = {group.get_group_store().get(self._key(rank)).decode() for rank in range(group.size())}
        except RuntimeError as error:  # The store has timed out.
            raise RuntimeError(_OUT_OF_STEP) from error
        if points != {self._failed_at}:
            raise RuntimeError(_OUT_OF_STEP)
        self._failed_at = ""
        self._backwards = 0

    def _key(self, rank: int) -> str:
        return f"ep_moe/failure/{self._failures}/{rank}"


_orders: "weakref.WeakKeyDictionary[ProcessGroup, CallOrder]" = weakref.WeakKeyDictionary()


def order_of(group: ProcessGroup) -> CallOrder:
    if group not in _orders:
        _orders[group] = CallOrder(group)
    return _orders[group]
