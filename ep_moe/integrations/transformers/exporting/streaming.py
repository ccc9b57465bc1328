"""A sharded model's whole weights, a layer at a time, to refresh an inference engine with no files."""

from collections.abc import Iterator

from torch import Tensor, nn

from ep_moe.integrations.transformers.exporting.checkpoint import peft_part, require_plain_weights
from ep_moe.integrations.transformers.exporting.plain import Source, layer_of, outline_of, plain_sources
from ep_moe.integrations.transformers.records import origin_of


def whole_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each weight under its key in the model's checkpoint, with all experts, on every rank.

    A collective: every rank runs it to the end. A rank holds one whole layer at a time, on the model's device. Tensors
    may share the model's memory, so copy what must outlast the next optimizer step.
    """
    if peft_part(model) is not None:
        raise NotImplementedError("these would be the weights without the adapter; merge it with merge_and_unload")
    pretrained = require_plain_weights(model)
    outline = outline_of(pretrained)
    layers: dict[str, dict[str, Source]] = {}
    for name, source in plain_sources(pretrained, outline).items():
        layers.setdefault(layer_of(name), {})[name] = source
    layout = origin_of(pretrained).layout
    for sources in layers.values():
        yield from layout.arrange(outline, {name: _whole(source) for name, source in sources.items()}).items()


def _whole(source: Source) -> Tensor:
    part = source.read()
    return part if source.layout is None else source.layout.gather_whole(part)
