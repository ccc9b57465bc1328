"""Sparing the experts the padding of a training batch, wherever that cannot change the loss."""

import contextlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import transformers
from torch import Tensor

from ep_moe.integrations.transformers.exporting.checkpoint import peft_part
from ep_moe.integrations.transformers.interface import expert_modules
from ep_moe.integrations.transformers.routing.padding import SkipPositions
from ep_moe.integrations.transformers.trainer.stock import is_stock

IGNORED_LABEL = -100


class UnusedPadding:
    """For one run of a `trainer`."""

    def __init__(self, trainer: transformers.Trainer) -> None:
        self._skipping = SkipPositions(trainer.model) if _has_known_loss(trainer) else None
        self._device = trainer.args.device

    def skipped(self, inputs: Any) -> AbstractContextManager[None]:
        """Within it, the padding at the end of each sequence gets no expert."""
        if self._skipping is None or not isinstance(inputs, Mapping) or "shift_labels" in inputs:
            return contextlib.nullcontext()
        mask = inputs.get("attention_mask")
        labels = inputs.get("labels")
        if not (isinstance(mask, Tensor) and isinstance(labels, Tensor)) or mask.shape != labels.shape:
            return contextlib.nullcontext()
        # A position may reach the loss through any later one, since some layers carry a state that no mask stops.
        is_used = (mask != 0) | (labels != IGNORED_LABEL)
        is_skipped = is_used.flip(-1).cumsum(-1).flip(-1) == 0
        return self._skipping.of(is_skipped.to(self._device))


def _has_known_loss(trainer: transformers.Trainer) -> bool:
    """Whether the loss is a causal language model's, which reads only the positions before a label.

    A loss of the user's own might read the padding's outputs. In a compiled model, the hooks would break the graph.
    """
    model: Any = trainer.model
    is_language_model = isinstance(model, transformers.PreTrainedModel) or peft_part(model) is model
    return (
        is_language_model
        and model.can_generate()
        and not model.config.is_encoder_decoder
        and bool(expert_modules(model))
        and is_stock(type(trainer).compute_loss)
        and trainer.compute_loss_func is None
        and not trainer.args.torch_compile
    )
