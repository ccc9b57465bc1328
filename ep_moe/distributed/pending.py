"""Transfers that have started."""

from collections.abc import Callable
from typing import Generic, TypeVar

from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.distributed.collective import all_to_all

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
    """Send each rank its number of `items`, or an equal share."""
    length, *shape = items.shape
    received = items.new_empty(length if receive is None else sum(receive), *shape) if out is None else out
    if (work := all_to_all(group, received, items.contiguous(), receive, send, overlap)) is None:
        return Ready(received)
    return Pending(work.wait).then(lambda _: received)
