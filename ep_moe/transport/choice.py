"""Building the transport that a user has asked for."""

from collections.abc import Callable

from torch.distributed import ProcessGroup

from ep_moe.config import TransportConfig
from ep_moe.transport.all_to_all import AllToAll
from ep_moe.transport.base import Transport
from ep_moe.transport.peer_memory import PeerMemory
from ep_moe.transport.static import StaticAllToAll

TransportChoice = TransportConfig | Transport | Callable[[int, ProcessGroup], Transport]


def make_transport(choice: TransportChoice, num_experts: int, group: ProcessGroup) -> Transport:
    """From a config, from a function of `(num_experts, group)`, or as it stands."""
    if isinstance(choice, TransportConfig):
        if choice.kind == "all_to_all" or choice.max_tokens is None:
            return AllToAll(num_experts, group, chunks=choice.chunks, fp8=choice.fp8)
        kind = StaticAllToAll if choice.kind == "static" else PeerMemory
        return kind(num_experts, group, choice.max_tokens, chunks=choice.chunks, fp8=choice.fp8)
    transport = choice(num_experts, group) if callable(choice) else choice
    if not isinstance(transport, Transport):
        raise TypeError(
            f"transport must be a TransportConfig, a Transport or a function of (num_experts, group), not {choice!r}"
        )
    if transport.num_experts != num_experts:
        raise ValueError(f"the transport is for {transport.num_experts} experts, but the layer has {num_experts}")
    if transport.group is not group:
        raise ValueError("the transport is on another group than the layer")
    return transport
