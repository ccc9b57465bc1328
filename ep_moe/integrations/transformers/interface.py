"""Reading a module of transformers' experts interface, by its flags, as arguments for `fused_experts`."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ep_moe.activation import SwiGLU
from ep_moe.experts.adapters import LoraWeight
from ep_moe.integrations.recognition import recognize
from ep_moe.integrations.transformers.packing import is_packed, matrix_names, packed_weight
from ep_moe.layer.shard import local_weight

NAME = "ep_moe"  # as an `experts_implementation`
_RECOGNIZED = "_ep_moe_swiglu"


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


def arguments(
    module: Any, hidden: Tensor, ids: Tensor, weights: Tensor, num_experts: int, **adapters: Factors
) -> dict[str, Any]:
    """transformers marks an assignment with no expert by the id `num_experts`."""
    if not hasattr(module, _RECOGNIZED):
        check_servable(module, type(module).__name__)
        probe_activation(module)
    up, down = matrix_names(module)
    if is_packed(module):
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
        activation=getattr(module, _RECOGNIZED) or (module._apply_gate if module.has_gate else module.act_fn),
        interleaved=not module.is_concatenated,
        post_expert=module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None,
    )


@torch.compiler.disable
def probe_activation(module: Any) -> None:
    vars(module)[_RECOGNIZED] = _as_swiglu(module)


def _as_swiglu(module: Any) -> SwiGLU | None:
    act_fn = getattr(module, "act_fn", None)
    parts = list(act_fn.modules()) if isinstance(act_fn, nn.Module) else []
    has_state = any(part.state_dict() or isinstance(part, (nn.Dropout, nn.RReLU)) for part in parts)
    if not module.has_gate or has_state or next(module.buffers(recurse=False), None) is not None:
        return None
    width = module.gate_up_proj.shape[2 if module.is_transposed else 1]
    return recognize(module._apply_gate, width, not module.is_concatenated)
