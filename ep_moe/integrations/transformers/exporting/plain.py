"""A model's tensors as plain transformers holds them, whatever has renamed, cut, offloaded or parametrized them."""

import copy
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard
from transformers.integrations.accelerate import load_offloaded_parameter

from ep_moe.dtensors import is_dtensor
from ep_moe.integrations.transformers.packing import decoded_matrix, matrix_names
from ep_moe.integrations.transformers.records import origin_of
from ep_moe.layer.model import expert_parameters
from ep_moe.layer.packed import is_packed, packed_keys
from ep_moe.layer.shard import ExpertShard
from ep_moe.layout.expert_layout import ExpertLayout
from ep_moe.training.state import named_tensors, plain_name

_PARAMETRIZED = re.compile(r"(.*)\.parametrizations\.(\w+)\..*")
_AUTOEP_NAMES = {".router.": ".", ".gate.e_score": ".e_score", ".shared_experts": ".shared_expert"}


class Source(NamedTuple):
    read: Callable[[], Tensor]  # It is a collective under FSDP2 and ZeRO 3.
    layout: ExpertLayout | None  # It is set if `read` gives only this rank's experts.


def layer_of(name: str) -> str:
    """A layer's tensors are converted together, since one of a checkpoint's may join several, even of two modules."""
    layer = re.match(r".*?\.\d+\.", name)
    return layer[0] if layer else name.rpartition(".")[0]


def outline_of(model: Any) -> Any:
    """The whole model on the meta device. A model of no class of transformers has to stand for itself."""
    names = (kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models."))
    if (name := next(names, "PreTrainedModel")).endswith("PreTrainedModel") or not hasattr(transformers, name):
        return model
    with torch.device("meta"):
        outline = getattr(transformers, name)(copy.deepcopy(model.config))
    outline._weight_conversions = getattr(model, "_weight_conversions", None)
    return outline


def plain_sources(
    model: Any, outline: nn.Module, merge: Callable[[dict[str, Source]], dict[str, Source]] = dict
) -> dict[str, Source]:
    """All that a checkpoint holds of the model, by its name in `outline`. `merge` folds any adapters in."""
    tensors = named_tensors(model)
    wanted = named_tensors(outline)
    experts = expert_parameters(model)
    sources: dict[str, Source] = {}
    for name, tensor in tensors.items():
        layout = experts.get(tensor)
        if name not in wanted and (match := _PARAMETRIZED.fullmatch(name)):
            name = f"{match[1]}.{match[2]}"
            layout = layout or (sources[name].layout if name in sources else None)
        sources[name] = Source(functools.partial(_read, model, name, layout is not None), layout)
    for prefix, layer in model.named_modules():
        if is_packed(layer):
            _unpack(sources, plain_name(prefix), layer, model.dtype)
        if getattr(layer, "_is_autoep_layer", False):
            _undo_autoep(sources, prefix, layer, wanted)
    sources = merge(sources)
    if (missing := wanted.keys() - sources.keys()) and (unknown := sources.keys() - wanted.keys()):
        raise ValueError(
            f"plain transformers needs {min(missing)}, but the model has other weights, such as {min(unknown)}; "
            "merge any adapters first"
        )
    stored = origin_of(model).layout.keys
    by_tensor = {tensor: sources[name] for name, tensor in wanted.items() if name in sources}
    for name, tensor in outline.state_dict(keep_vars=True).items():
        if name in stored and name not in sources:  # Some checkpoints have a tied weight under both its names.
            sources[name] = by_tensor.get(tensor) or Source(functools.partial(_read, model, name, False), None)
    return {name: source for name, source in sources.items() if name not in (model._keys_to_ignore_on_save or ())}


def trained_sources_around(whole: nn.Module, model: nn.Module) -> dict[str, Source]:
    """The parameters that `whole` trains and that are not part of `model`, which is within it."""
    while whole is not model and not whole._parameters and len(whole._modules) == 1:
        (whole,) = whole.children()  # This is a host's wrapper, such as DDP, which is no part of the names.
    inside = set(model.parameters())
    experts = expert_parameters(whole)
    return {
        plain_name(name): Source(functools.partial(_read, whole, name, weight in experts), experts.get(weight))
        for name, weight in whole.named_parameters()
        if weight.requires_grad and weight not in inside
    }


@torch.no_grad()
def _read(model: nn.Module, name: str, is_expert: bool) -> Tensor:
    tensor: Any = functools.reduce(getattr, name.split("."), model)
    if is_dtensor(tensor):
        tensor = own_experts(tensor) if is_expert else tensor.full_tensor()
    elif hasattr(tensor, "ds_id"):
        from deepspeed import zero

        with zero.GatheredParameters(tensor):
            tensor = tensor.data.clone()
    elif tensor.is_meta:
        tensor = load_offloaded_parameter(model, name)
    return tensor.detach()


def own_experts(tensor: Any) -> Tensor:
    """All of this rank's experts, which FSDP2 may have cut further over the data-parallel ranks."""
    if is_dtensor(tensor):
        tensor = tensor.redistribute(placements=[*[Replicate()] * (tensor.device_mesh.ndim - 1), Shard(0)]).to_local()
    return tensor.detach().as_subclass(Tensor)  # A `state_dict` gives a subclass that refuses to be sent or saved.


def _unpack(sources: dict[str, Source], prefix: str, experts: Any, dtype: torch.dtype) -> None:
    """Put each decoded matrix in place of its codes and scales."""

    def read(module: nn.Module, key: str) -> Tensor:
        return _read(module, key, is_expert=True)

    for name in matrix_names(experts):
        codes, *_ = [sources.pop(f"{prefix}.{key}") for key in packed_keys(experts, name)]
        sources[f"{prefix}.{name}"] = codes._replace(read=functools.partial(decoded_matrix, experts, name, dtype, read))


def _undo_autoep(sources: dict[str, Source], prefix: str, layer: Any, wanted: dict[str, Tensor]) -> None:
    """AutoEP holds gate and up apart, and has names of its own for the router and the shared expert."""
    if not isinstance(layer.experts, ExpertShard):
        raise ValueError("an AutoEP engine is exported only after ep_moe.integrations.deepspeed.accelerate(engine)")
    gate, down, up = (sources.pop(f"{prefix}.experts.w{number}") for number in (1, 2, 3))
    w2: Any = layer.experts.w2
    shape = layer.num_experts, *getattr(w2, "ds_shape", w2.shape)[1:]
    if getattr(wanted.get(f"{prefix}.experts.down_proj"), "shape", None) != shape:
        raise NotImplementedError(f"AutoEP has changed the layout of {prefix}; use engine.save_checkpoint")
    sources[f"{prefix}.experts.gate_up_proj"] = gate._replace(read=lambda: torch.cat([gate.read(), up.read()], 1))
    sources[f"{prefix}.experts.down_proj"] = down
    originals = {_neutral(name): name for name in wanted if name.startswith(f"{prefix}.")}
    for name in [name for name in sources if name.startswith(f"{prefix}.")]:
        if _neutral(name) not in originals:
            raise NotImplementedError(f"transformers has no place for AutoEP's {name}; use engine.save_checkpoint")
        sources[originals[_neutral(name)]] = sources.pop(name)


def _neutral(name: str) -> str:
    for old, new in _AUTOEP_NAMES.items():
        name = name.replace(old, new)
    return name
