"""Results that are on their way."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.distributed import Work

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
            self._result = self._finish()
            self._finish = None
        return self._result

    def then(self, step: Callable[[Result], Next]) -> "Pending[Next]":
        """The result of `step`, which runs when somebody waits for it."""
        return _Chained(self, step)


class Ready(Pending[Result]):
    """A result that is there already."""

    def __init__(self, result: Result) -> None:
        self._result = result
        self._finish = None


class Transfer(Pending[Tensor]):
    """The tensor that a collective is filling. With no `work`, the collective has ended or is on the current stream."""

    def __init__(self, received: Tensor, work: Work | None) -> None:
        self._result = received
        self._work = work

    def wait(self) -> Tensor:
        if self._work is not None:
            self._work.wait()
            self._work = None
        return self._result


class _Chained(Pending[Result]):
    def __init__(self, source: Pending[Any], step: Callable[[Any], Result]) -> None:
        self._chain: tuple[Pending[Any], Callable[[Any], Result]] | None = source, step

    def wait(self) -> Result:
        if self._chain is not None:
            source, step = self._chain
            self._result = step(source.wait())
            self._chain = None
        return self._result
