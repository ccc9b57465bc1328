"""Decides which simulated rank runs, and checks every collective before gloo sees it.

Ranks take turns from one collective to the next. That gives each its own random state, and keeps libraries that
patch globals, as model loading does, from tripping over each other.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor

_PATIENCE_SECONDS = 0.25
_IDLE_CPU_SECONDS = 0.004  # A rank that used less in that time is asleep or blocked, and loses its turn.


class Aborted(BaseException):
    """Unwinds a rank after another one failed. Not an Exception, so that user code lets it pass."""


class Call(NamedTuple):
    """One rank's part in a collective."""

    group: str
    members: tuple[int, ...]
    summary: str  # It must be equal on all members.
    sends: tuple[int, ...] = ()  # An all-to-all sends this many elements to each member.
    receives: tuple[int, ...] = ()

    def __str__(self) -> str:
        splits = f", sending {list(self.sends)} and expecting {list(self.receives)} elements" if self.sends else ""
        return f"{self.summary} on ranks {list(self.members)}{splits}"


class Scheduler:
    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self._lock = threading.Lock()
        self._wake = [threading.Condition(self._lock) for _ in range(world_size)]
        self._ended = threading.Event()
        self._failure: BaseException | None = None
        self._turn: int | None = None
        self._turn_is_taken = False  # Until the turn is taken, its rank is still waking up, and must not lose it.
        self._queue: deque[int] = deque()
        self._waiting: dict[int, Call] = {}
        self._finished: set[int] = set()
        self._threads: dict[int, int] = {}
        self._random_states: list[list[Tensor]] = []

    @contextmanager
    def own_random_states(self) -> Iterator[None]:
        """Start every rank from the caller's random state, and leave the caller's as it was."""
        start = _get_random_state()
        self._random_states = [start] * self.world_size
        try:
            yield
        finally:
            _set_random_state(start)

    def supervise(self) -> BaseException | None:
        """Wait until all ranks finish or one fails, and return the failure."""
        try:
            before: tuple[int | None, float] = (None, 0.0)
            while not self._ended.wait(_PATIENCE_SECONDS):
                with self._lock:
                    rank, used = now = self._progress()
                    if rank is not None and rank == before[0] and used - before[1] < _IDLE_CPU_SECONDS and self._queue:
                        self._give_up_turn(rank)
                    before = now
        except BaseException as interrupt:
            with self._lock:
                self._fail(interrupt)
        return self._failure

    @contextmanager
    def running(self, rank: int) -> Iterator[None]:
        """The life of a rank, in its own thread. An exception goes to `supervise`."""
        try:
            self._threads[rank] = threading.get_ident()
            with suppress(Aborted):  # The rank's first collective raises it again.
                self._take_turn(rank)
            yield
        except BaseException as error:
            with self._lock:
                if self._failure is None:
                    self._fail(_name_rank(error, rank))
        finally:
            with self._lock:
                self._finished.add(rank)
                self._give_up_turn(rank)
                self._check_for_deadlock()
                if len(self._finished) == self.world_size:
                    self._ended.set()
        self._ended.wait()  # Peers may still be reading this rank's last message.

    @contextmanager
    def blocking(self, rank: int, call: Call | None = None) -> Iterator[None]:
        """Let others run during the body. With a `call`, the body starts once all members have made a matching one."""
        with self._lock:
            self._give_up_turn(rank)
            if call is not None:
                self._arrive(rank, call)
            self._wake[rank].wait_for(lambda: rank not in self._waiting or self._failure is not None)
            if self._failure is not None:
                raise Aborted
        yield
        self._take_turn(rank)

    def _arrive(self, rank: int, call: Call) -> None:
        self._waiting[rank] = call
        waiting = [self._waiting.get(member) for member in call.members]
        calls = [other for other in waiting if other and other.group == call.group]
        if len(calls) < len(call.members):
            self._check_for_deadlock()
        elif _match(calls):
            for member in call.members:
                del self._waiting[member]
                self._wake[member].notify()
        else:
            self._fail(RuntimeError(f"the ranks disagree on a collective:\n{self._report()}"))

    def _check_for_deadlock(self) -> None:
        if self._waiting and len(self._waiting.keys() | self._finished) == self.world_size:
            self._fail(RuntimeError(f"a collective can never finish:\n{self._report()}"))

    def _report(self) -> str:
        deeds = dict.fromkeys(self._finished, "returned") | {r: f"called {call}" for r, call in self._waiting.items()}
        return "\n".join(f"  rank {rank} {deeds[rank]}" for rank in sorted(deeds))

    def _fail(self, error: BaseException) -> None:
        if self._failure is None:
            self._failure = error
        self._ended.set()
        for wake in self._wake:
            wake.notify()

    def _take_turn(self, rank: int) -> None:
        with self._lock:
            self._queue.append(rank)
            if self._turn is None:
                self._start_next_turn()
            self._wake[rank].wait_for(lambda: self._turn == rank or self._failure is not None)
            if self._failure is not None:
                raise Aborted
            self._turn_is_taken = True

    def _give_up_turn(self, rank: int) -> None:
        if self._turn == rank:
            self._random_states[rank] = _get_random_state()
            self._start_next_turn()

    def _start_next_turn(self) -> None:
        self._turn = self._queue.popleft() if self._queue and self._failure is None else None
        self._turn_is_taken = False
        if self._turn is not None:
            _set_random_state(self._random_states[self._turn])
            self._wake[self._turn].notify()

    def _progress(self) -> tuple[int | None, float]:
        """Whose turn it is, and the CPU time of that rank's thread, or where that is unknown, of the process."""
        rank = self._turn if self._turn_is_taken else None
        if rank is None or not hasattr(time, "pthread_getcpuclockid"):
            return rank, time.process_time()
        return rank, time.clock_gettime(time.pthread_getcpuclockid(self._threads[rank]))


def _match(calls: list[Call]) -> bool:
    sent_to_each = list(zip(*(call.sends for call in calls), strict=False))
    same_call = len({call.summary for call in calls}) == 1
    return same_call and sent_to_each == [call.receives for call in calls if call.receives]


def _name_rank(error: BaseException, rank: int) -> BaseException:
    """Keep the exception's type and traceback, so that callers can catch it as usual."""
    if len(error.args) == 1 and error.args[0] == str(error):
        error.args = (f"{error} (on simulated rank {rank})",)
    else:
        error.add_note(f"on simulated rank {rank}")
    return error


def _get_random_state() -> list[Tensor]:
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]


def _set_random_state(state: list[Tensor]) -> None:
    torch.set_rng_state(state[0])
    torch.cuda.set_rng_state_all(state[1:])
