"""TRL's reference model, spread like its policy."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from ep_moe.integrations.subclassing import overriding
from ep_moe.integrations.transformers.interface import expert_modules
from ep_moe.integrations.transformers.loading.pretrained import from_pretrained
from ep_moe.integrations.transformers.runners import keywords_of
from ep_moe.integrations.transformers.sharding import parallelize
from ep_moe.layer.model import expert_shards


def spread_like(reference: nn.Module, policy: nn.Module) -> None:
    """If the reference is whole and has the policy's layers of experts, keep only this rank's."""
    settings = _settings_of(policy)
    if settings and not expert_shards(reference) and expert_shards(policy).keys() == expert_modules(reference).keys():
        parallelize(reference, **settings)


@contextmanager
def keeping_references_spread(trainer_class: type, policy: nn.Module) -> Iterator[None]:
    """Within it, TRL loads only this rank's experts of a reference, and FSDP and DeepSpeed know them for experts."""
    modules = {sys.modules[kind.__module__] for kind in trainer_class.__mro__ if kind.__module__.startswith("trl.")}
    replacements: dict[str, Callable[..., nn.Module]] = {
        "create_model_from_path": _load,
        "prepare_fsdp": _prepare,
        "prepare_deepspeed": _prepare,
    }
    is_spread = bool(_settings_of(policy))
    with ExitStack() as stack:
        for module, (name, replacement) in itertools.product(modules, replacements.items()):
            if is_spread and hasattr(module, name):
                wrapped = functools.partial(replacement, getattr(module, name), policy)
                stack.enter_context(overriding(module, **{name: wrapped}))
        yield


def _prepare(stock: Callable[..., nn.Module], policy: nn.Module, model: nn.Module, accelerator: Any) -> nn.Module:
    spread_like(model, policy)
    if expert_shards(model):
        accelerator.prepare_reference(model)
    return stock(model, accelerator)


def _load(stock: Callable[..., nn.Module], policy: Any, name: str, *args: Any, **options: Any) -> nn.Module:
    if name != policy.name_or_path or args or options.keys() & {"architecture", "quantization_config"}:
        return stock(name, *args, **options)
    options.pop("device_map", None)
    options.setdefault("dtype", policy.dtype)
    return from_pretrained(name, quantization_config={"dequantize": True}, **_settings_of(policy), **options)


def _settings_of(policy: nn.Module) -> dict[str, Any]:
    """Its ranks, placement and options. With other options the two would differ, and that would enter the loss."""
    shards = {name: shard for name, shard in expert_shards(policy).items() if shard.layout.group is not None}
    if not shards:
        return {}
    placements = {name: shard.layout.placement for name, shard in shards.items() if shard.layout.is_movable}
    first = next(iter(shards.values()))
    return {"group": first.layout.group, "placement": placements or None, **keywords_of(first.runner.options)}
