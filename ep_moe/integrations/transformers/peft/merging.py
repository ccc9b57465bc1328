"""A `PeftModel`'s weights with its adapters merged in, out of place.

Merging in place and undoing it would leave rounding errors in the frozen weights, and packed experts cannot take it.
"""

import functools
from contextlib import ExitStack
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from ep_moe.integrations.subclassing import overriding
from ep_moe.integrations.transformers.exporting.plain import Source
from ep_moe.training.state import plain_name


def require_mergeable(adapted: Any) -> None:
    model = adapted.get_base_model()
    embeddings = model.get_input_embeddings(), model.get_output_embeddings()
    adapts_embeddings = any(isinstance(module, (LoraLayer, ModulesToSaveWrapper)) for module in embeddings)
    adapts_tied = adapts_embeddings and getattr(model.config, "tie_word_embeddings", False)
    for name in adapted.active_adapters:
        config = adapted.peft_config[name]
        if not isinstance(config, LoraConfig):
            raise NotImplementedError(f"only LoRA is merged, and the adapter {name} has a {type(config).__name__}")
        for option in ("lora_bias", "trainable_token_indices", "layer_replication", "alora_invocation_tokens"):
            if getattr(config, option):
                raise NotImplementedError(f"the adapter {name} has {option}, which is not merged")
        if adapts_tied and not config.ensure_weight_tying:
            raise NotImplementedError(
                f"the adapter {name} unties the embeddings, which an engine holds as one; set ensure_weight_tying=True"
            )


def with_adapters_merged(model: nn.Module, live: dict[str, Source]) -> dict[str, Source]:
    """Takes the sources of the model within a `PeftModel` by their present names, and gives them their plain ones."""
    sources = dict(live)
    modules = {plain_name(name): module for name, module in model.named_modules()}
    for prefix, module in modules.items():
        if isinstance(module, LoraLayer):
            _merge_layer(sources, prefix, module)
    for prefix, module in modules.items():
        if isinstance(module, ModulesToSaveWrapper):
            _keep_active_copy(sources, prefix, module)
    return {name.replace(".base_layer", ""): source for name, source in sources.items()}


def _merge_layer(sources: dict[str, Source], prefix: str, layer: Any) -> None:
    own = [name for name in sources if name.startswith(f"{prefix}.") and not name.startswith(f"{prefix}.base_layer.")]
    factors = {name.removeprefix(f"{prefix}."): sources.pop(name) for name in own}
    attribute = layer.parameter_name if isinstance(layer, ParamWrapper) else "weight"
    inner = layer
    while hasattr(inner, "base_layer"):  # PEFT nests one wrapper for each parameter of a module.
        inner = inner.base_layer
        prefix += ".base_layer"
    name = f"{prefix}.{attribute}"
    if name in sources:  # A tied weight is there only under its first name.
        base = sources[name]
        sources[name] = base._replace(read=functools.partial(_merged, layer, attribute, base, factors))


@torch.no_grad()
def _merged(layer: Any, attribute: str, base: Source, factors: dict[str, Source]) -> Tensor:
    """PEFT's own arithmetic, on tensors that stand in for those that a host has cut, or that are packed."""
    weight = base.read()
    merged = weight
    with ExitStack() as stack:
        stack.enter_context(overriding(layer.get_base_layer(), **{attribute: weight}))
        for name, source in factors.items():
            owner, _, factor = name.rpartition(".")
            stack.enter_context(overriding(layer.get_submodule(owner), **{factor: source.read()}))
        for adapter in () if layer.disable_adapters else layer.active_adapters:
            if adapter in layer.merged_adapters:
                continue
            if adapter in layer.lora_variant:  # DoRA is one.
                merged = layer.lora_variant[adapter].merge_safe(layer, adapter, merged)
            elif adapter in layer.lora_A or adapter in layer.lora_embedding_A:
                merged = merged + layer.get_delta_weight(adapter)
    return merged.to(weight.dtype)


def _keep_active_copy(sources: dict[str, Source], prefix: str, wrapper: Any) -> None:
    """Of a module that PEFT has copied for each adapter, keep the copy that a forward would run."""
    copies = [adapter for adapter in wrapper.active_adapters if adapter in wrapper.modules_to_save]
    active = f"modules_to_save.{copies[0]}" if copies and not wrapper.disable_adapters else "original_module"
    for name in [name for name in sources if name.startswith(f"{prefix}.")]:
        source = sources.pop(name)
        if name.startswith(f"{prefix}.{active}."):
            sources[prefix + name.removeprefix(f"{prefix}.{active}")] = source
