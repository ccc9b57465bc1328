"""Gives each simulated rank its own `torch.distributed` state. That takes torch's private API."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from ep_moe.simulation.calls import COLLECTIVES, describe
from ep_moe.simulation.scheduler import Call, Scheduler

_BACKEND = "simulated"
_this_thread = threading.local()  # On a rank's thread, it has the world, the scheduler and the rank.
_names_per_thread = torch._C._distributed_c10d._set_thread_isolation_mode  # type: ignore[attr-defined]
_one_at_a_time = threading.Lock()
_enqueueing = threading.Lock()  # gloo enters each new group in the process's flight recorder with no lock of its own.


class _RankWorld(c10d._World):
    """torch's record of process groups, moved from module globals into the instance."""

    _TABLES = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "tags_to_pg", "pg_to_tag")
    pg_map = pg_names = pg_group_ranks = pg_backend_config = tags_to_pg = pg_to_tag = group_count = None  # type: ignore[assignment]

    def __init__(self) -> None:
        super().__init__()
        vars(self).update({table: {} for table in self._TABLES}, group_count=0)


class _WorldOfThisThread:
    """Stands in for torch's world. Threads that are not ranks still see the original."""

    def __init__(self, original: c10d._World) -> None:
        vars(self)["_original"] = original

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(_this_thread, "world", self._original), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(getattr(_this_thread, "world", self._original), name, value)


@contextmanager
def isolated_ranks(world_size: int) -> Iterator[None]:
    """Prepare the process for one simulation."""
    if is_simulated():
        raise RuntimeError("simulate cannot be called from a simulated rank")
    _reserve_descriptors(world_size)
    if torch.__version__ < "2.13" and not torch.cuda.is_available():
        # DTensor installs this for the process, but it is freed with the thread that asked first: not a rank, then.
        torch._C._ensureCUDADeviceGuardSet()
    with _one_at_a_time:
        # Never removed: a rank that outlives a failed run must not reach the real world.
        if not isinstance(c10d._world, _WorldOfThisThread):
            c10d._world = _WorldOfThisThread(c10d._world)  # type: ignore[assignment]
        excepthook = sys.excepthook  # `init_process_group` wraps it.
        dist.Backend.register_backend(_BACKEND, _CheckedGroup, extended_api=True, devices=["cpu", "cuda"])
        _names_per_thread(True)
        try:
            yield
        finally:
            _names_per_thread(False)
            del dist.Backend._plugins[_BACKEND.upper()]
            sys.excepthook = excepthook


def join_world(scheduler: Scheduler, store: dist.Store, rank: int, timeout: timedelta) -> ProcessGroup:
    """Make this thread a rank, and return its default group."""
    vars(_this_thread).update(world=_RankWorld(), scheduler=scheduler, rank=rank, groups=[])
    dist.init_process_group(_BACKEND, store=store, rank=rank, world_size=scheduler.world_size, timeout=timeout)
    return _this_thread.world.default_pg


def is_simulated() -> bool:
    return hasattr(_this_thread, "world")


def close_groups() -> None:
    """Close this rank's sockets now and in its own thread, whoever still holds its groups."""
    for group in getattr(_this_thread, "groups", ()):
        group.gloo = None


def _reserve_descriptors(world_size: int) -> None:
    """gloo aborts the whole process when it runs out."""
    if sys.platform == "win32":
        return
    import resource

    needed = world_size**2 + 4 * world_size + 128
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < needed:
        raise RuntimeError(
            f"{world_size} simulated ranks need about {needed} file descriptors, but the limit (ulimit -Hn) is {hard}"
        )
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


class _CheckedGroup(ProcessGroup):
    """Passes each collective to gloo once the scheduler has seen that all members agree on it."""

    def __init__(self, options: Any, _backend_options: object) -> None:
        super().__init__(options.group_rank, options.group_size)  # type: ignore[call-arg]
        self.scheduler: Scheduler = _this_thread.scheduler
        self.global_rank: int = _this_thread.rank
        self.identity = options.group_id, tuple(options.global_ranks_in_group or range(options.group_size))
        shape = options.store, options.group_rank, options.group_size
        gloo_options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        gloo_options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        gloo_options._timeout = options.timeout
        gloo_options._threads = 1
        with self.scheduler.blocking(self.global_rank, Call(*self.identity, "new_group")):
            backend = dist.ProcessGroupGloo(*shape, gloo_options)
        gloo = ProcessGroup(*shape)
        gloo._set_default_backend(ProcessGroup.BackendType.GLOO)
        for device in ("cpu", "cuda"):
            gloo._register_backend(torch.device(device), ProcessGroup.BackendType.GLOO, backend)
        self.gloo: ProcessGroup | None = gloo
        _this_thread.groups.append(self)

    def getBackendName(self) -> str:
        return _BACKEND  # Under gloo's name, DDP would look for a gloo backend inside.

    @property
    def group_name(self) -> Any:
        return self.identity[0]

    def getGroupName(self) -> str:
        return self.identity[0]

    def setGroupName(self, name: str) -> None:
        """The name came with the options."""

    def setGroupDesc(self, description: str) -> None:
        self.description = description

    def getGroupDesc(self) -> str:
        return self.description

    def open_gloo(self) -> ProcessGroup:
        if self.gloo is None:
            raise RuntimeError("this group belongs to a simulation that has ended")
        return self.gloo


class _Message(dist.Work):
    """A send or receive in flight. Other ranks run while this one waits for it."""

    def __init__(self, group: _CheckedGroup, work: dist.Work) -> None:
        super().__init__()
        self.group = group
        self.work = work

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        with self.group.scheduler.blocking(self.group.global_rank):
            return self.work.wait(timeout)

    def _source_rank(self) -> int:
        return self.work._source_rank()  # type: ignore[attr-defined]


def _collective(name: str) -> Callable[..., dist.Work]:
    def method(self: _CheckedGroup, *args: object, **kwargs: object) -> dist.Work:
        run = getattr(self.open_gloo(), name)
        summary, sends, receives = describe(name, [*args, *kwargs.values()], self.size())
        call = Call(*self.identity, summary, sends, receives)
        with self.scheduler.blocking(self.global_rank, call):
            with _enqueueing:
                work = run(*args, **kwargs)
            work.wait()
        return work

    return method


def _point_to_point(name: str) -> Callable[..., dist.Work]:
    def method(self: _CheckedGroup, *args: object) -> dist.Work:
        return _Message(self, getattr(self.open_gloo(), name)(*args))

    return method


for _name in COLLECTIVES:
    if hasattr(ProcessGroup, _name):
        setattr(_CheckedGroup, _name, _collective(_name))
for _name in ("send", "recv", "recv_anysource"):
    setattr(_CheckedGroup, _name, _point_to_point(_name))
