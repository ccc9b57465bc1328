"""Building the transport that a user has asked for."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.distributed import ProcessGroup

from ep_moe.config import TransportConfig
from ep_moe.placement.choice import PlacementChoice, choose_placements
from ep_moe.placement.layout import Placement
from ep_moe.transport.all_to_all import AllToAll
from ep_moe.transport.base import Transport
from ep_moe.transport.peer_memory import PeerMemory
from ep_moe.transport.static import StaticAllToAll

TransportChoice = TransportConfig | Transport | Callable[..., Transport]


def make_transports(
    choice: TransportChoice, placement: PlacementChoice | None, layers: Mapping[str, int], group: ProcessGroup
) -> dict[str, Transport]:
    """One for each of `layers`, which maps names to numbers of experts."""
    placements = choose_placements(placement, layers, group.size()) if placement is not None else {}
    return {name: make_transport(choice, count, group, placements.get(name)) for name, count in layers.items()}


def make_transport(
    choice: TransportChoice, num_experts: int, group: ProcessGroup, placement: Placement | None = None
) -> Transport:
    """From a config, from a function of `(num_experts, group)`, or as it stands."""
    options: dict[str, Any] = {} if placement is None else {"placement": placement}
    if isinstance(choice, TransportConfig):
        options |= dict(chunks=choice.chunks, fp8=choice.fp8)
        if choice.kind == "all_to_all" or choice.max_tokens is None:
            return AllToAll(num_experts, group, **options)
        kind = StaticAllToAll if choice.kind == "static" else PeerMemory
        return kind(num_experts, group, choice.max_tokens, **options)
    if options and isinstance(choice, Transport):
        raise ValueError("the transport is built already; pass the placement to it instead")
    transport = choice(num_experts, group, **options) if callable(choice) else choice
    if not isinstance(transport, Transport):
        raise TypeError(
            f"transport must be a TransportConfig, a Transport or a function of (num_experts, group), not {choice!r}"
        )
    if transport.num_experts != num_experts:
        raise ValueError(f"the transport is for {transport.num_experts} experts, but the layer has {num_experts}")
    if transport.group is not group:
        raise ValueError("the transport is on another group than the layer")
    return transport


def require_default_placement(transport: Transport | None, host: str) -> None:
    if transport is not None and transport.placement is not None:
        raise NotImplementedError(f"{host} shards and saves experts in contiguous blocks, so it takes no placement")
