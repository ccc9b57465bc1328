"""Reading a module of transformers' experts interface, by its flags, as the arguments of a runner."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ep_moe.experts.adapters import LoraWeight
from ep_moe.integrations.transformers.activations import Probe
from ep_moe.integrations.transformers.packing import matrix_names, packed_weight
from ep_moe.layer.packed import is_packed
from ep_moe.layer.shard import local_weight
from ep_moe.options import ExpertOptions


class Factors(NamedTuple):
    """What a PEFT wrapper passes to the experts' forward, as `NAME_lora` for the matrix `NAME`."""

    a: Tensor
    b: Tensor
    scale: float


def is_peft_imported() -> bool:
    """Whether the program has imported a PEFT that adapts parameters. Importing it ourselves would take seconds."""
    return hasattr(sys.modules.get("peft.tuners.lora"), "ParamWrapper")


def experts_per_row(experts: nn.Module, options: ExpertOptions) -> int:
    """The most experts that one row on the wire may serve.

    The choice of a transport asks only whether that exceeds 1, so a family with another name for its top-k gets 2.
    """
    if options.invariant:
        return 1
    return getattr(getattr(experts, "config", None), "num_experts_per_tok", None) or 2


def expert_modules(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "is_concatenated")}


def check_servable(module: Any, name: str) -> None:
    """Raise unless the module has just the parameters that its flags call for, and none of them is quantized."""
    up, down = matrix_names(module)
    expected = [up, down, f"{up}_bias", f"{down}_bias"] if module.has_bias else [up, down]
    names = [key for key, _ in module.named_parameters() if "." not in key]
    own = {key: getattr(module, key) for key in (*names, *getattr(module, "parametrizations", ()))}
    if sorted(own) != sorted(expected):
        raise NotImplementedError(
            f"ep_moe cannot run {name}: its flags call for the parameters {expected}, but it has {list(own)}"
        )
    quantized = [f"{key} is {p.dtype}" for key, p in own.items() if not p.is_floating_point() or p.itemsize < 2]
    if quantized:
        raise NotImplementedError(f"ep_moe cannot run {name}: it is quantized: {', '.join(quantized)}")


def runner_arguments(
    module: Any,
    probe: Probe | None,
    hidden: Tensor,
    ids: Tensor,
    weights: Tensor,
    num_experts: int | None,
    adapters: dict[str, Factors],
) -> tuple[Any, ...]:
    """The arguments of an `ExpertRunner` for one forward. `num_experts` is None if the module holds them all."""
    up, down = matrix_names(module)
    if is_packed(module):
        w13 = packed_weight(module, up)
        w2 = packed_weight(module, down)
    else:
        w13 = local_weight(module, up)
        w2 = local_weight(module, down)
        if module.is_transposed:
            w13 = w13.mT
            w2 = w2.mT
        if hidden.dtype != w2.dtype and not torch.is_autocast_enabled(hidden.device.type):
            hidden = hidden.to(w2.dtype)

    # transformers marks an assignment with no expert by the id `num_experts`, and ep_moe by -1.
    no_expert = w2.shape[0] if num_experts is None else num_experts
    ids = ids.masked_fill(ids == no_expert, -1)
    norm = None if probe is None or probe.norm is None else probe.norm.for_call(module, w2.shape[0])
    if adapters:
        w13 = _adapted(w13, adapters.get(f"{up}_lora"))
        w2 = _adapted(w2, adapters.get(f"{down}_lora"))
    b13 = local_weight(module, f"{up}_bias") if module.has_bias else None
    b2 = local_weight(module, f"{down}_bias") if module.has_bias else None
    return hidden, ids, weights, w13, w2, b13, b2, norm


def _adapted(base: Any, factors: Factors | None) -> Any:
    return base if factors is None else LoraWeight(base, *factors)
