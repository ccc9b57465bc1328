"""Steps that can fail on one rank, such as touching files, made to fail on all."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

Result = TypeVar("Result")
_KINDS = FileNotFoundError, FileExistsError, OSError, ValueError, TypeError, NotImplementedError, torch.OutOfMemoryError


class Ranks:
    """`group`; as in torch, None means the default group, or this process alone if there is none."""

    def __init__(self, group: ProcessGroup | None) -> None:
        self.group = dist.group.WORLD if group is None and dist.is_initialized() else group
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


def _portable(error: Exception) -> tuple[type[Exception], str]:
    return next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError), str(error)
