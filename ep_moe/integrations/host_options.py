"""The options that a user gives a host's adapter, and the runner that the adapter builds from them."""

from collections.abc import Mapping
from typing import Any, TypedDict

from torch.distributed import ProcessGroup

from ep_moe.config import Precision, TransportConfig
from ep_moe.kernels import Backend
from ep_moe.options import ExpertOptions
from ep_moe.pipeline.runner import ExpertRunner
from ep_moe.transport.base import Transport
from ep_moe.transport.choice import TransportChoice, make_transport, require_choice


class HostOptions(TypedDict, total=False):
    """The fields of `ExpertOptions` that the user chooses. The host's model decides the others."""

    precision: Precision
    invariant: bool
    backend: Backend


def checked_options(chosen: Mapping[str, Any], transport: TransportChoice) -> ExpertOptions:
    """Raise unless the `chosen` options are valid, and combine with each other and with the transport."""
    known = HostOptions.__annotations__
    for name in chosen:
        if name not in known:
            raise TypeError(f"{name} is no option; the options are transport, {', '.join(known)}")
    require_choice(transport)
    options = ExpertOptions(**chosen)
    # A function's transport does not exist yet, so its runner checks it.
    options.check(fp8_dispatch=isinstance(transport, (TransportConfig, Transport)) and transport.fp8)
    return options


def build_runner(
    host: str,
    options: ExpertOptions,
    transport: TransportChoice,
    num_experts: int,
    top_k: int,
    group: ProcessGroup | None,
) -> ExpertRunner:
    """One layer's runner, for a host that gives each rank of `group` a contiguous block of the experts."""
    if group is None:
        return ExpertRunner(options)
    experts_per_row = 1 if options.invariant else top_k
    built = make_transport(transport, num_experts, experts_per_row, group)
    built.layout.require_default_placement(host)
    return ExpertRunner(options, built, built.handshake.number_layer())
