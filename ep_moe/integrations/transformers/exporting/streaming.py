"""A sharded model's whole weights, a layer at a time, to refresh an inference engine with no files."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ep_moe.integrations.transformers.exporting.checkpoint import (
    peft_part,
    require_readable_weights,
    transformers_model_in,
)
from ep_moe.integrations.transformers.exporting.plain import Source, layer_of, outline_of, plain_sources
from ep_moe.integrations.transformers.records import origin_of


def whole_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each weight under its key in an unquantized checkpoint of the model, with all experts, on every rank.

    The active LoRA adapters are merged in and packed experts are decoded, while the model stays as it is.

    A collective: every rank runs it to the end. A rank holds one whole layer at a time, on the model's device. Tensors
    may share the model's memory, so copy what must outlast the next optimizer step.
    """
    pretrained = require_streamable(model)
    outline = outline_of(pretrained)
    layers: dict[str, dict[str, Source]] = {}
    for name, source in _sources(pretrained, peft_part(model) is not None, outline).items():
        layers.setdefault(layer_of(name), {})[name] = source
    layout = origin_of(pretrained).layout
    for sources in layers.values():
        yield from layout.arrange(outline, {name: _whole(source) for name, source in sources.items()}).items()


def require_streamable(whole: nn.Module) -> Any:
    """Raise if `whole_weights` would refuse `whole`, and return the transformers model in it. This is no collective."""
    model = transformers_model_in(whole)
    require_readable_weights(model)
    adapted = peft_part(whole)
    if adapted is not None:
        from ep_moe.integrations.transformers.peft.merging import require_mergeable

        require_mergeable(adapted)
    return model


def _sources(model: Any, has_adapters: bool, outline: nn.Module) -> dict[str, Source]:
    if not has_adapters:
        return plain_sources(model, outline)
    from ep_moe.integrations.transformers.peft.merging import with_adapters_merged

    return plain_sources(model, outline, functools.partial(with_adapters_merged, model))


def _whole(source: Source) -> Tensor:
    part = source.read()
    return part if source.layout is None else source.layout.gather_whole(part)
