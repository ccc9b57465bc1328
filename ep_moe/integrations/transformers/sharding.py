"""Cutting a model's expert modules down to one rank's share. The routers stay as they are."""

import functools
from typing import Any, NoReturn, TypeVar

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers.activations import SiLUActivation
from transformers.integrations.moe import _default_apply_gate

from ep_moe.kernels import Backend
from ep_moe.layer import expert_parallel
from ep_moe.transport.all_to_all import AllToAll

Model = TypeVar("Model", bound=nn.Module)
_WEIGHTS = ("gate_up_proj", "down_proj")
_DEFAULT_LAYOUT = {
    "has_gate": True,
    "has_bias": False,
    "is_transposed": False,
    "is_concatenated": True,
    "has_post_expert_norm": False,
}


def parallelize(model: Model, group: ProcessGroup, *, backend: Backend = "auto") -> Model:
    """Keep only this rank's experts of `model`, in place, and reach the others through `group`.

    Every rank must start from the same weights. From then on each forward and backward is a collective.
    Build the optimizer afterwards: the experts' parameters are replaced.
    """
    for module in servable_experts(model):
        transport = AllToAll(len(module.down_proj), group)
        mine = transport.local_experts
        for name in _WEIGHTS:
            whole = getattr(module, name)
            setattr(module, name, nn.Parameter(whole.detach()[mine.start : mine.stop].clone(), whole.requires_grad))
        module.transport = transport
        # On the module, not in the config: no later change of `experts_implementation` may run a shard as a whole.
        module.forward = functools.partial(_forward, module, backend)
    if group.size() > 1:
        vars(model)["save_pretrained"] = _refuse_to_save
    return model


def expert_modules(model: nn.Module) -> dict[str, Any]:
    """The modules that use transformers' experts interface, by name."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "is_concatenated")}


def servable_experts(model: nn.Module) -> list[Any]:
    """All of the model's expert modules. Raises before anything is changed if one cannot be sharded."""
    modules = expert_modules(model)
    if not modules:
        raise ValueError(
            f"{type(model).__name__} is not a Mixture-of-Experts model that uses transformers' experts interface"
        )
    for name, module in modules.items():
        if hasattr(module, "transport"):
            raise ValueError(f"{name} is already expert-parallel")
        if obstacles := _obstacles(module):
            raise NotImplementedError(
                f"{name} ({type(module).__name__}) is not in the default expert layout: {', '.join(obstacles)}"
            )
    return list(modules.values())


def _obstacles(module: Any) -> list[str]:
    found = [f"{flag}={not usual}" for flag, usual in _DEFAULT_LAYOUT.items() if getattr(module, flag, usual) != usual]
    if type(module)._apply_gate is not _default_apply_gate:
        found.append("its own _apply_gate")
    elif not isinstance(getattr(module, "act_fn", None), (nn.SiLU, SiLUActivation)):
        found.append(f"the activation {getattr(module, 'act_fn', None)}")
    if (parameters := sorted(dict(module.named_parameters()))) != sorted(_WEIGHTS):
        found.append(f"the parameters {parameters}")
    return found


def _forward(
    module: Any, backend: Backend, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    weights = module.gate_up_proj, module.down_proj
    out = expert_parallel(hidden_states, *weights, top_k_index, top_k_weights, module.transport, backend=backend)
    return out.to(hidden_states.dtype)


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "save_pretrained would write this rank's experts and lose the others; save each rank's state_dict()"
    )
