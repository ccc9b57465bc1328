"""Building the transport that a user has asked for."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.distributed import ProcessGroup

from ep_moe.config import TransportConfig
from ep_moe.layout.choice import PlacementChoice, choose_placements
from ep_moe.layout.placement import Placement
from ep_moe.transport.all_to_all import AllToAll
from ep_moe.transport.base import Transport, require_group
from ep_moe.transport.nodes import launched_ranks_per_node
from ep_moe.transport.peer_memory import PeerMemory
from ep_moe.transport.static import StaticAllToAll
from ep_moe.transport.two_level import TwoLevelAllToAll, pays_off

TransportChoice = TransportConfig | Transport | Callable[..., Transport]


def make_transports(
    choice: TransportChoice, layers: Mapping[str, int], top_k: int, group: ProcessGroup,
    placement: PlacementChoice | None,
) -> dict[str, Transport]:  # fmt: skip
    """One for each of `layers`, which maps names to numbers of experts."""
    require_group(group)
    placements = {} if placement is None else choose_placements(placement, layers, group.size())
    return {name: _build(choice, count, top_k, group, placements.get(name)) for name, count in layers.items()}


def make_transport(
    choice: TransportChoice, num_experts: int, top_k: int, group: ProcessGroup, placement: PlacementChoice | None = None
) -> Transport:
    return make_transports(choice, {"": num_experts}, top_k, group, placement)[""]


def _build(
    choice: TransportChoice, num_experts: int, top_k: int, group: ProcessGroup, placement: Placement | None
) -> Transport:
    """From a config, from a function of `(num_experts, group)`, or as it stands."""
    if isinstance(choice, TransportConfig):
        kind, max_tokens, bound = choice.kind, choice.max_tokens, choice.max_imbalance
        common: dict[str, Any] = dict(chunks=choice.chunks, fp8=choice.fp8, placement=placement, waves=choice.waves)
        node = launched_ranks_per_node(group) if kind == "auto" else None
        if node and pays_off(group.size(), node, top_k, choice.waves):
            return TwoLevelAllToAll(num_experts, group, node, **common)
        if kind in ("auto", "all_to_all"):
            return AllToAll(num_experts, group, **common)
        if kind == "two_level":
            return TwoLevelAllToAll(num_experts, group, **common)
        if max_tokens is None:
            raise ValueError(f"the {kind} transport needs max_tokens, the most tokens a rank passes in one call")
        if kind == "static":
            return StaticAllToAll(num_experts, group, max_tokens, max_imbalance=bound, **common)
        return PeerMemory(num_experts, group, max_tokens, max_imbalance=bound, timeout=choice.timeout, **common)
    options = {} if placement is None else {"placement": placement}
    if options and isinstance(choice, Transport):
        raise ValueError("the transport is built already; pass the placement to it instead")
    transport = choice(num_experts, group, **options) if callable(choice) else choice
    if not isinstance(transport, Transport):
        raise _not_a_transport(transport)
    if transport.num_experts != num_experts:
        raise ValueError(f"the transport is for {transport.num_experts} experts, but the layer has {num_experts}")
    if transport.group is not group:
        raise ValueError("the transport is on another group than the layer")
    return transport


def require_choice(choice: object) -> None:
    """For a caller with no group, which builds nothing."""
    if not (isinstance(choice, (TransportConfig, Transport)) or callable(choice)):
        raise _not_a_transport(choice)


def _not_a_transport(value: object) -> TypeError:
    return TypeError(
        f"transport must be a TransportConfig, a Transport or a function of (num_experts, group), not {value!r}"
    )


def require_default_placement(transport: Transport | None, host: str) -> None:
    if transport is not None and transport.slots.movable:
        raise NotImplementedError(f"{host} shards and saves experts in contiguous blocks, so it takes no placement")
