"""Where `ep-moe train --lora` puts its adapter: on the experts and on every layer's token mixer, in any family."""

import inspect
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn

from ep_moe.integrations.transformers.packing import matrix_names
from ep_moe.layer.model import expert_shards

# Attention, linear attention, convolutions and state-space layers have no name in common, but all take one of these.
_MIXER_ARGUMENTS = {"attention_mask", "cache", "past_key_values", "cache_params"}
_PROBE_LENGTH = 16
_STORED_FACTOR = re.compile(r"model\.base_model\.model\.(.+?)(\.base_layer)*\.lora_A\.default\.weight")


class Targets(NamedTuple):
    """The names of the modules that get an adapter."""

    linears: set[str]
    experts: set[str]


def add_adapter(model: Any, targets: Targets, rank: int) -> nn.Module:
    # Short names keep PEFT from shortening them further, to a `gate_proj` that it would later take for the experts'.
    suffixes = {re.sub(r"^.*?\.\d+\.", "", name) for name in targets.linears}
    matched = {name for name, _ in model.named_modules() if any(name.endswith(f".{suffix}") for suffix in suffixes)}
    all_experts = expert_shards(model)
    others = all_experts.keys() - targets.experts
    matrices = {
        f"{_distinct_suffix(name, others)}.{matrix}"
        for name in targets.experts
        for matrix in matrix_names(all_experts[name])
    }
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=sorted(suffixes),
        exclude_modules=sorted(matched - targets.linears) or None,
        target_parameters=sorted(matrices),
    )
    return get_peft_model(model, config)


def stored_targets(model: nn.Module, keys: Iterable[str]) -> Targets:
    """From a checkpoint's keys. A run goes on with the adapter that it began with."""
    matches = map(_STORED_FACTOR.fullmatch, keys)
    names = {match[1] for match in matches if match}
    experts = names & expert_shards(model).keys()
    return Targets(names - experts, experts)


def choose_targets(model: Any, blocks: Iterable[nn.Module], length: int) -> Targets:
    """A collective. A short forward and backward show which modules text trains.

    That leaves out an image's experts, and the indexer of a sparse attention, which gets no gradient.
    """
    linears = {linear for block in blocks for mixer in _token_mixers(block) for linear in _adaptable_linears(mixer)}
    experts = set(expert_shards(model).values())
    trained = _reached_by_gradients(model, linears | experts, min(length, _PROBE_LENGTH))
    names = {module: name for name, module in model.named_modules()}
    return Targets({names[module] for module in trained & linears}, {names[module] for module in trained & experts})


def _token_mixers(block: nn.Module) -> Iterator[nn.Module]:
    for child in block.children():
        if not expert_shards(child) and _MIXER_ARGUMENTS & inspect.signature(child.forward).parameters.keys():
            yield child
        else:
            yield from _token_mixers(child)


def _adaptable_linears(mixer: nn.Module) -> Iterator[nn.Module]:
    """A fused kernel, or a shortcut in decoding, that reads a weight itself would bypass the adapter.

    Such a path may run only on another machine, so it is looked for in the source.
    """
    for owner in mixer.modules():
        linears = {name: child for name, child in owner.named_children() if type(child) is nn.Linear}
        source = _source_of(type(owner)) if linears else ""
        for name, linear in linears.items():
            if not re.search(rf"self\.{name}\.weight\b(?!\.(dtype|device|shape))", source):
                yield linear


def _source_of(kind: type) -> str:
    functions = (inspect.unwrap(member) for name, member in vars(kind).items() if name != "__init__")
    try:
        return "".join(inspect.getsource(function) for function in functions if inspect.isfunction(function))
    except OSError:  # transformers was installed without its source.
        return ""


def _reached_by_gradients(model: Any, modules: Collection[nn.Module], length: int) -> set[nn.Module]:
    reached: set[nn.Module] = set()
    embeddings: list[Tensor] = []

    def start(_: nn.Module, __: object, output: Tensor) -> Tensor:
        embeddings.append(output.requires_grad_())
        return output.clone()  # Some models change their embeddings in place.

    def watch(module: nn.Module, _: object, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(lambda _: reached.add(module))

    model.requires_grad_(False)  # PEFT would do the same, and the probe then computes no weight's gradient.
    with ExitStack() as hooks:
        hooks.enter_context(model.get_input_embeddings().register_forward_hook(start))
        for module in modules:
            hooks.enter_context(module.register_forward_hook(watch))
        logits = model(torch.arange(length, device=model.device)[None], use_cache=False).logits
    torch.autograd.grad(logits.sum(), embeddings, allow_unused=True)
    return reached


def _distinct_suffix(name: str, others: Collection[str]) -> str:
    parts = name.split(".")
    suffixes = (".".join(parts[-count:]) for count in range(1, len(parts)))
    return next((suffix for suffix in suffixes if not any(other.endswith(f".{suffix}") for other in others)), name)
