"""What the core needs to know about the frameworks that train a model. It names none: `integrations` registers them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn


class Host(NamedTuple):
    """How to recognize one framework's work on a model. A host leaves out the fields that do not apply to it.

    Attributes:
        name: The host's name in an error message.
        manages: Whether the host has taken over how this weight, or this optimizer's state, is cut and stored.
        empties: Whether the host empties this weight between its uses, so that its shape says nothing.
        model_wrapper: A class that the host puts around a whole model, which it keeps as `module`.
        wrapped_experts_name: The name under which the host keeps a module of experts that it has wrapped.
    """

    name: str
    manages: Callable[[object], bool] | None = None
    empties: Callable[[object], bool] | None = None
    model_wrapper: type[nn.Module] | None = None
    wrapped_experts_name: str | None = None


known_hosts: list[Host] = []

# A module of experts passes itself to each guard before each of its calls. A guard raises if a host would mix the
# ranks' experts. It runs in every forward, so it must be cheap, and `torch.compile` must be able to trace it.
call_guards: list[Callable[[Any], None]] = []


def sharding_host(weight_or_optimizer: object) -> str | None:
    """The name of the host that has taken over how it is cut and stored, if one has."""
    for host in known_hosts:
        if host.manages is not None and host.manages(weight_or_optimizer):
            return host.name
    return None


def is_emptied(weight: object) -> bool:
    """Whether a host empties `weight` between its uses."""
    return any(host.empties is not None and host.empties(weight) for host in known_hosts)


def unwrap_model(model: nn.Module) -> nn.Module:
    """The model inside the hosts' wrappers."""
    wrappers = tuple(host.model_wrapper for host in known_hosts if host.model_wrapper is not None)
    while isinstance(model, wrappers):
        model = model.get_submodule("module")
    return model


def unwrap_experts_name(name: str) -> str:
    """The name that a module of experts had before a host wrapped it."""
    for host in known_hosts:
        if host.wrapped_experts_name is not None:
            name = name.replace(f".{host.wrapped_experts_name}", "")
    return name
