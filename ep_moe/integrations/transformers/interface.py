"""Reading a module of transformers' experts interface, by its flags, as arguments for `fused_experts`."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ep_moe.experts.adapters import LoraWeight
from ep_moe.integrations.transformers.activations import Probe, probe_activation
from ep_moe.integrations.transformers.packing import matrix_names, matrix_shape, packed_weight
from ep_moe.integrations.transformers.records import experts_record
from ep_moe.layer.shard import local_weight

NAME = "ep_moe"  # as an `experts_implementation`


class Factors(NamedTuple):
    """What a PEFT wrapper passes to the experts' forward, as `NAME_lora` for the matrix `NAME`."""

    a: Tensor
    b: Tensor
    scale: float


def is_peft_imported() -> bool:
    """In a release that adapts parameters. Importing it ourselves would take seconds."""
    return hasattr(sys.modules.get("peft.tuners.lora"), "ParamWrapper")


def top_k_of(experts: nn.Module) -> int:
    """For choosing a transport, which asks only whether it exceeds 1. A family with another name for it gets 2."""
    return getattr(getattr(experts, "config", None), "num_experts_per_tok", None) or 2


def expert_modules(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "is_concatenated")}


def check_servable(module: Any, name: str) -> None:
    up, _ = matrix_names(module)
    expected = [up, "down_proj", *((f"{up}_bias", "down_proj_bias") if module.has_bias else ())]
    names = [name for name, _ in module.named_parameters() if "." not in name]
    own = {key: getattr(module, key) for key in (*names, *getattr(module, "parametrizations", ()))}
    if sorted(own) != sorted(expected):
        reason = f"its flags call for the parameters {expected}, but it has {list(own)}"
    elif odd := [f"{key} is {p.dtype}" for key, p in own.items() if not p.is_floating_point() or p.itemsize < 2]:
        reason = f"it is quantized: {', '.join(odd)}"
    else:
        return
    raise NotImplementedError(f"ep_moe cannot run {name}: {reason}")


@torch.compiler.disable
def note_activation(module: Any) -> Probe:
    up, _ = matrix_names(module)
    probe = probe_activation(module, matrix_shape(module, up)[1 if module.is_transposed else 0])
    experts_record(module).probe = probe
    return probe


def arguments(
    module: Any, hidden: Tensor, ids: Tensor, weights: Tensor, num_experts: int, **adapters: Factors
) -> dict[str, Any]:
    """transformers marks an assignment with no expert by the id `num_experts`."""
    record = experts_record(module)
    probe = record.probe
    if probe is None and not record.packed_parts:
        check_servable(module, type(module).__name__)
    if probe is None or not probe.holds_for(module):
        probe = note_activation(module)
    up, down = matrix_names(module)
    if record.packed_parts:
        w13, w2 = packed_weight(module, up), packed_weight(module, down)
    else:
        w13, w2 = (local_weight(module, name) for name in (up, down))
        w13, w2 = (w13.mT, w2.mT) if module.is_transposed else (w13, w2)
        hidden = hidden if torch.is_autocast_enabled(hidden.device.type) else hidden.to(w2.dtype)
    if adapters:
        w13, w2 = (
            LoraWeight(w, *adapters[key]) if key in adapters else w
            for key, w in ((f"{up}_lora", w13), (f"{down}_lora", w2))
        )
    return dict(
        x=hidden,
        ids=ids.masked_fill(ids == num_experts, -1),
        weights=weights,
        w13=w13,
        w2=w2,
        b13=local_weight(module, f"{up}_bias") if module.has_bias else None,
        b2=local_weight(module, "down_proj_bias") if module.has_bias else None,
        activation=probe.swiglu or (module._apply_gate if module.has_gate else module.act_fn),
        interleaved=not module.is_concatenated,
        post_expert=module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None,
    )
