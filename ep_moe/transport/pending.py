"""Transfers that have started."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

Result = TypeVar("Result", covariant=True)
Next = TypeVar("Next")


class Pending(Generic[Result]):
    """A result on its way. `finish` is called once, and then dropped with all the memory that it holds."""

    _result: Result

    def __init__(self, finish: Callable[[], Result]) -> None:
        self._finish: Callable[[], Result] | None = finish

    def wait(self) -> Result:
        """On a GPU it is the current stream that waits, not the host."""
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
        return self._result

    def then(self, step: Callable[[Result], Next]) -> "Pending[Next]":
        return Pending(lambda: step(self.wait()))


class Ready(Pending[Result]):
    def __init__(self, result: Result) -> None:
        self._result, self._finish = result, None


def start_all_to_all(
    group: ProcessGroup,
    items: Tensor,
    send: list[int] | None = None,
    receive: list[int] | None = None,
    out: Tensor | None = None,
    overlap: bool = True,
) -> Pending[Tensor]:
    """Send each rank its number of `items`, or an equal share.

    Unless later work is to `overlap` it, NCCL runs it on the current stream, which costs the host less.
    """
    length, *shape = items.shape
    received = items.new_empty(length if receive is None else sum(receive), *shape) if out is None else out
    work = dist.all_to_all_single(received, items.contiguous(), receive, send, group=group, async_op=overlap)

    def finish() -> Tensor:
        if work is not None:
            work.wait()
        return received

    return Pending(finish)
