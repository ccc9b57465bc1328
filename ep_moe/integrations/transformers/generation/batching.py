"""Which prompts may share a batch, so that each one's answer is what it would be alone."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils

_RESCALED_ROPES = ("dynamic", "longrope")


def plan_batches(lengths: Sequence[int], batch_size: int, longest_padded: float) -> list[list[int]]:
    """The prompts' numbers, by batch. A prompt longer than `longest_padded` joins only those of its own length.

    The longest go first, so that a lack of memory shows at once.
    """
    order = sorted(range(len(lengths)), key=lambda number: -lengths[number])
    batches = []
    for _, group in itertools.groupby(order, lambda number: lengths[number] if lengths[number] > longest_padded else 0):
        numbers = list(group)
        batches += [numbers[first : first + batch_size] for first in range(0, len(numbers), batch_size)]
    return batches


def left_padded(prompts: Sequence[Sequence[int]], device: torch.device) -> dict[str, Tensor]:
    """Each prompt is padded with its own first token, so that a repetition penalty sees no other."""
    longest = max(map(len, prompts))
    ids = [[prompt[0]] * (longest - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return dict(input_ids=torch.tensor(ids, device=device), attention_mask=torch.tensor(mask, device=device))


def padding_limit(model: Any, inputs: dict[str, Any]) -> float:
    """The most positions up to which neither left padding nor a longer neighbour changes the model's outputs.

    `inputs` are the arguments that `model.generate` has prepared.
    """
    config = model.config.get_text_config(decoder=True)
    if _has_own_cache_layers(inputs.values()) or _convolves_a_bias(model.get_decoder(), config.hidden_size):
        return 0
    return min(_scaling_thresholds(config), default=math.inf)


def _has_own_cache_layers(inputs: Iterable[Any]) -> bool:
    """transformers' common layers respect the mask. A family's own may count the padding into its blocks or windows."""
    layers = (layer for value in inputs if isinstance(value, cache_utils.Cache) for layer in value.layers)
    return any(type(layer).__module__ != cache_utils.__name__ for layer in layers)


def _convolves_a_bias(decoder: nn.Module, width: int) -> bool:
    """Convolutions and state-space layers zero the padding before their input projection, whose bias then leaks."""
    for mixer in decoder.modules():
        if any(isinstance(child, nn.Conv1d) for child in mixer.children()):
            projections = (part for part in mixer.modules() if isinstance(part, nn.Linear))
            if any(part.bias is not None and part.in_features == width for part in projections):
                return True
    return False


def _scaling_thresholds(config: Any) -> Iterator[float]:
    """Past one of these, attention is scaled by a position that counts the padding, or by the longest sequence."""
    if floor := getattr(config, "log_scaling_n_floor", None):
        yield floor
    settings = getattr(config, "rope_parameters", None) or {}
    for rope in (settings, *settings.values()):  # A config may have settings for each type of layer.
        if isinstance(rope, dict) and rope.get("rope_type") in _RESCALED_ROPES:
            yield min(rope.get("original_max_position_embeddings") or math.inf, config.max_position_embeddings)
