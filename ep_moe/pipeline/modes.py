"""Finishing a call under the grad mode and the autocast with which it started."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ep_moe.distributed.pending import Pending


class Modes(NamedTuple):
    """The ranks agree at a call's start on whether it has a backward, so no later step may decide otherwise."""

    device_type: str
    inference: bool
    grad: bool
    autocast: bool
    autocast_dtype: torch.dtype

    @classmethod
    def current(cls, device_type: str) -> Self:
        return cls(
            device_type,
            torch.is_inference_mode_enabled(),
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(device_type),
            torch.get_autocast_dtype(device_type),
        )

    @contextmanager
    def restored(self) -> Iterator[None]:
        if self == self.current(self.device_type):  # Usually nothing has changed, and the contexts would cost time.
            yield
            return
        with (
            torch.inference_mode(self.inference),
            torch.set_grad_enabled(self.grad),
            torch.autocast(self.device_type, self.autocast_dtype, self.autocast),
        ):
            yield

    def finishing(self, pending: Pending[Tensor]) -> Pending[Tensor]:
        """The same result, whose `wait` runs under these modes."""

        def finish() -> Tensor:
            with self.restored():
                return pending.wait()

        return Pending(finish)
