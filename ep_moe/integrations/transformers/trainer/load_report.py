"""The experts' load and the tokens a second, for the Trainer's logs."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ep_moe.training.load import LoadMeter, imbalance, reached_layers


class LoadReport:
    """Counts on the device during the steps, and reads the counts only when the Trainer logs its loss."""

    def __init__(self, model: nn.Module) -> None:
        self._meter = LoadMeter(model, needs_gradients=True)
        self._meter.pause()
        self._start = time.perf_counter()

    @contextmanager
    def counting(self, is_real: bool = True) -> Iterator[None]:
        """For a training step. The repeated samples that fill a last batch are not real."""
        self._meter.pause(not is_real)
        try:
            yield
        finally:
            self._meter.pause()

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """For evaluating and saving. A log within it starts the clock anew."""
        stop = time.perf_counter()
        try:
            yield
        finally:
            self._start += time.perf_counter() - max(stop, self._start)

    def log(self, stock_log: Callable[..., None], logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """A collective if `logs` has the training loss, which the Trainer has just gathered from all ranks."""
        if "loss" in logs:
            logs.update(self._take())
        stock_log(logs, *args, **kwargs)

    def close(self) -> None:
        self._meter.remove()

    def _take(self) -> dict[str, float]:
        loads = reached_layers(self._meter.take())
        tokens = self._meter.take_tokens()
        start = self._start
        self._start = time.perf_counter()
        metrics: dict[str, float] = {}
        if loads:
            metrics["expert_imbalance"] = imbalance(loads)
            metrics["unused_experts"] = sum(int((load == 0).sum()) for load in loads)
        if tokens:
            metrics["tokens_per_second"] = tokens / (self._start - start)
        return metrics
