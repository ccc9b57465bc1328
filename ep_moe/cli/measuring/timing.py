"""Timing work on a CPU or a GPU: whole calls, the stages inside them, and the device's ceilings."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

_CACHE_FLUSH_BYTES = 256 * 2**20
Mark = Any  # It is a CUDA event, or on a CPU the seconds.
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Clock:
    """Marks points in the device's stream of work, without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.own_bytes = _CACHE_FLUSH_BYTES if device.type == "cuda" else 0
        self._flush = torch.empty(self.own_bytes, dtype=torch.uint8, device=device)

    def mark(self) -> Mark:
        if self.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def milliseconds(self, start: Mark, end: Mark) -> float:
        if self.device.type != "cuda":
            return 1e3 * (end - start)
        end.synchronize()
        return start.elapsed_time(end)

    def flush_cache(self, times: int = 1) -> None:
        for _ in range(times):
            self._flush.zero_()

    def median_milliseconds(self, work: Callable[[], object], repeats: int) -> float:
        """After one untimed call, and with a GPU's L2 cache flushed before each timed one."""
        work()
        spans = []
        for _ in range(repeats):
            self.flush_cache()
            start = self.mark()
            work()
            spans.append((start, self.mark()))
        return statistics.median(self.milliseconds(*span) for span in spans)

    def ceilings(self, dtype: torch.dtype) -> tuple[float, float]:
        """TFLOP/s of a large dense product, and TB/s of a large copy, reads and writes both counted."""
        side, length = (8192, 2**30) if self.device.type == "cuda" else (768, 2**26)
        a, b = torch.randn(2, side, side, device=self.device, dtype=dtype)
        source, target = torch.ones(2, length, device=self.device, dtype=torch.uint8)
        product_ms = self.median_milliseconds(lambda: a @ b.T, 10)
        copy_ms = self.median_milliseconds(lambda: target.copy_(source), 10)
        return 2 * side**3 / product_ms / 1e9, 2 * length / copy_ms / 1e9


class Stages:
    """Collects the time spent in wrapped functions, by name. A wrapped call's time is taken out of its caller's."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.spans: list[tuple[str, str, Mark, Mark]] = []
        self._running = [""]

    def timed(self, name: str, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            self._running.append(name)
            start = self.clock.mark()
            result = function(*args, **kwargs)
            self.spans.append((self._running.pop(), self._running[-1], start, self.clock.mark()))
            return result

        return wrapper

    def median_milliseconds(self, work: Callable[[], object], repeats: int) -> dict[str, float]:
        runs = []
        for _ in range(repeats):
            self.spans.clear()
            self.clock.flush_cache(30)  # This gives the host a head start, so that launch gaps do not count as work.
            work()
            totals: dict[str, float] = defaultdict(float)
            for name, caller, start, end in self.spans:
                totals[name] += (milliseconds := self.clock.milliseconds(start, end))
                totals[caller] -= milliseconds
            del totals[""]
            runs.append(totals)
        return {name: statistics.median(run[name] for run in runs) for name in runs[0]}
