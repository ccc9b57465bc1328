"""Steps that can fail on one rank, such as touching files, made to fail on all."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

Result = TypeVar("Result")
_KINDS = FileNotFoundError, FileExistsError, OSError, ValueError, TypeError, NotImplementedError, torch.OutOfMemoryError


class Ranks:
    """The ranks of `group`.

    As in torch, None means the default group. If there is none, or `default_to_world` is off, it means this process
    alone.
    """

    def __init__(self, group: ProcessGroup | None, *, default_to_world: bool = True) -> None:
        self.group = dist.group.WORLD if group is None and default_to_world and dist.is_initialized() else group
        self.is_first = self.group is None or self.group.rank() == 0
        self.first = 0 if self.group is None else dist.get_global_rank(self.group, 0)

    def share(self, items: list[Result]) -> list[Result]:
        """This rank's part of `items`."""
        return items if self.group is None else items[self.group.rank() :: self.group.size()]

    def on_each(self, step: Callable[[], Result]) -> list[Result]:
        """Every rank's result, on every rank."""
        if self.group is None:
            return [step()]
        result = failure = None
        try:
            result = step()
        except Exception as error:
            failure = error
        outcomes: list[Any] = [None] * self.group.size()
        dist.all_gather_object(outcomes, (result, failure and _portable(failure)), group=self.group)
        if failure is not None:
            raise failure
        for rank, (_, report) in enumerate(outcomes):
            if report:
                raise report[0](f"rank {rank}: {report[1]}")
        return [result for result, _ in outcomes]

    def on_first(self, step: Callable[[], Result]) -> Result:
        """The first rank's result, on every rank."""
        results: list[Any] = self.on_each(step if self.is_first else lambda: None)
        return results[0]

    def largest(self, number: Tensor) -> int:
        """The largest of the ranks' integers or flags, each a tensor of one element. It costs one small all-reduce."""
        if self.group is not None:
            number = number.to(torch.int64, copy=True)
            dist.all_reduce(number, dist.ReduceOp.MAX, group=self.group)
        return int(number)


def wait_for_arrivals(store: dist.Store, key: str, count: int, seconds: float) -> bool:
    """Whether the counter `key`, to which this rank has added one, reaches `count` in time. If not, it takes that back.

    This tells whether the other ranks are coming at all, where a collective would hang.
    """
    deadline = time.monotonic() + seconds
    pause = 0.001
    while store.add(key, 0) < count:
        if time.monotonic() > deadline:
            store.add(key, -1)
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.5)  # A simulated rank gives way to the others only when it is idle for long.
    return True


def _portable(error: Exception) -> tuple[type[Exception], str]:
    return next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError), str(error)
