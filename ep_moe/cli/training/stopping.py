"""Turning SIGTERM and Ctrl-C into a request to stop after the current step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ep_moe.cli.ranks import Rank


class StopRequest:
    """Shared by the ranks of one process."""

    def __init__(self) -> None:
        self.is_listening = False
        self.has_work = False  # Until the loop sets this, there is nothing to save, and a signal ends the process.
        self._signal = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.is_listening = True
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # No other thread may handle signals.
                for number in (signal.SIGTERM, signal.SIGINT):
                    stack.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    def on_any_rank(self, rank: Rank) -> signal.Signals | None:
        """The signal that some rank has received. A collective."""
        if not self.is_listening:
            return None
        number = rank.ranks.largest(torch.tensor(self._signal, device=rank.device))
        return signal.Signals(number) if number else None

    def _handle(self, number: int, _: object) -> None:
        # Under a launcher one Ctrl-C may arrive twice: directly, and passed on.
        is_repeated = number == self._signal == signal.SIGINT and "RANK" not in os.environ
        if number == signal.SIGINT and (is_repeated or not self.has_work):
            raise KeyboardInterrupt
        if not self.has_work:
            raise SystemExit(128 + number)
        self._signal = number
