"""Finding out whether a module of experts has an activation that the kernels fuse, and noticing when it changes."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import Tensor, nn

from ep_moe.activation import FusedActivation
from ep_moe.integrations.recognition import recognize
from ep_moe.integrations.transformers.norms import FusedNorm, recognize_norm

Constants = tuple[tuple[str, float | None], ...]


@dataclass(frozen=True)
class Probe:
    """What a module's activation was found to be, and the parts of the module that it was then made of."""

    fused: FusedActivation | None
    norm: FusedNorm | None  # This follows each expert. It is fused only if the activation is.
    gate_function: Callable[..., Tensor]
    act_fn: Callable[[Tensor], Tensor] | None
    constants: Constants  # These are the module's own, such as the limit of a clamp.
    act_fn_constants: Constants
    inner_constants: tuple[tuple[str, Constants], ...]  # These are of the modules within `act_fn`, by their paths.

    def holds_for(self, module: Any) -> bool:
        """torch.compile turns these comparisons into guards."""
        if _gate_function(module) is not self.gate_function or _act_fn(module) is not self.act_fn:
            return False
        if self.norm is not None and not self.norm.holds_for(module):
            return False
        for path, constants in self.inner_constants:
            if not _are_unchanged(module.act_fn.get_submodule(path), constants):
                return False
        return _are_unchanged(module, self.constants) and _are_unchanged(self.act_fn, self.act_fn_constants)


def probe_activation(module: Any, width: int) -> Probe:
    """`width` is that of the first projection's output."""
    act_fn = _act_fn(module)
    parts = act_fn.named_modules() if isinstance(act_fn, nn.Module) else ()
    inner = tuple((path, _constants(part)) for path, part in parts if path)
    fused = _as_fused(module, width)
    norm = recognize_norm(module) if fused is not None and has_norm(module) else None
    return Probe(fused, norm, _gate_function(module), act_fn, _constants(module), _constants(act_fn), inner)


def has_norm(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)


def _as_fused(module: Any, width: int) -> FusedActivation | None:
    act_fn = _act_fn(module)
    parts = list(act_fn.modules()) if isinstance(act_fn, nn.Module) else []
    has_state = any(part.state_dict() or isinstance(part, (nn.Dropout, nn.RReLU)) for part in parts)
    if has_state or next(module.buffers(recurse=False), None) is not None:
        return None
    function = module._apply_gate if module.has_gate else act_fn
    return recognize(function, width, not module.is_concatenated, module.has_gate)


def _act_fn(module: Any) -> Any:
    """Avoids `nn.Module.__getattr__`, which is slow, and slower still for a name that is missing."""
    act_fn = module._modules.get("act_fn")
    return module.__dict__.get("act_fn") if act_fn is None else act_fn


def _gate_function(module: Any) -> Any:
    """A bound method is a new object each time, so its function stands for it."""
    gate = module._apply_gate
    return gate.__func__ if isinstance(gate, MethodType) else gate


def _constants(owner: object) -> Constants:
    attributes = vars(owner) if isinstance(owner, nn.Module) else {}
    return tuple(
        (name, value)
        for name, value in attributes.items()
        if not name.startswith("_") and (value is None or type(value) in (int, float))
    )


def _are_unchanged(owner: object, constants: Constants) -> bool:
    for name, value in constants:  # noqa: SIM110  (a generator takes twice the time)
        if getattr(owner, name) != value:
            return False
    return True
