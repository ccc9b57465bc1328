"""TRL's metrics on a last batch that runs in pieces.

TRL's trainers gather values from all ranks within `compute_loss`, and record one entry for each call. The batch must
give one entry, from its real samples alone.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ep_moe.integrations.subclassing import overriding
from ep_moe.integrations.transformers.trainer.last_batch import Piece

_RECORDS = ("_metrics", "_total_train_tokens")


@contextmanager
def unrecorded(trainer: Any) -> Iterator[None]:
    before = {name: copy.deepcopy(vars(trainer)[name]) for name in _RECORDS if name in vars(trainer)}
    try:
        yield
    finally:
        vars(trainer).update(before)


class JoinedMetrics:
    """The last piece's gathers also return what the earlier pieces gathered, and only that piece is recorded."""

    def __init__(self, trainer: Any, pieces: list[Piece]) -> None:
        self._trainer = trainer
        self._last = pieces[-1]
        self._gathered: list[Any] = []  # In the order of the calls within `compute_loss`.

    @contextmanager
    def of(self, piece: Piece) -> Iterator[None]:
        """Wrap `compute_loss` on each piece in turn."""
        if "_metrics" not in vars(self._trainer):
            yield
            return
        accelerator = self._trainer.accelerator
        gather = self._gathering(accelerator.gather, piece.real_ranks / accelerator.num_processes)
        with (
            overriding(accelerator, gather=gather, gather_for_metrics=gather),
            nullcontext() if piece is self._last else unrecorded(self._trainer),
        ):
            yield

    def _gathering(self, stock: Callable[[Any], Any], real_fraction: float) -> Callable[..., Any]:
        earlier = iter(self._gathered)
        self._gathered = []

        def real_part(values: Tensor) -> Tensor:
            return values[: round(len(values) * real_fraction)]

        def gather(values: Any) -> Any:
            gathered = tree_map(real_part, stock(values))
            if (before := next(earlier, None)) is not None:
                gathered = tree_map(lambda first, second: torch.cat([first, second]), before, gathered)
            self._gathered.append(gathered)
            return gathered

        return gather
