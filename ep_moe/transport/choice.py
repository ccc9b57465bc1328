"""Building the transport that a user has asked for."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed import ProcessGroup

from ep_moe.config import TransportConfig
from ep_moe.distributed.collective import require_group, uses_nccl
from ep_moe.layout.choice import PlacementChoice, choose_placements
from ep_moe.layout.placement import Placement
from ep_moe.transport.all_to_all import AllToAll
from ep_moe.transport.base import Transport
from ep_moe.transport.lone import LoneRank, has_nothing_to_do
from ep_moe.transport.nodes import launched_ranks_per_node, spans_launched_nodes
from ep_moe.transport.peer_memory import PeerMemory
from ep_moe.transport.static import StaticAllToAll
from ep_moe.transport.streaming.transport import StreamedAllToAll
from ep_moe.transport.two_level import TwoLevelAllToAll, pays_off

TransportChoice = TransportConfig | Transport | Callable[..., Transport]


def make_transports(
    choice: TransportChoice,
    layers: Mapping[str, int],
    top_k: int,
    group: ProcessGroup,
    placement: PlacementChoice | None,
) -> dict[str, Transport]:
    """One transport for each of `layers`, which maps names to numbers of experts."""
    require_group(group)
    placements = {} if placement is None else choose_placements(placement, layers, group.size())
    transports = {}
    for name, num_experts in layers.items():
        if isinstance(choice, TransportConfig):
            transports[name] = _from_config(choice, num_experts, top_k, group, placements.get(name))
        else:
            transports[name] = _from_user(choice, num_experts, group, placements.get(name))
    return transports


def make_transport(
    choice: TransportChoice, num_experts: int, top_k: int, group: ProcessGroup, placement: PlacementChoice | None = None
) -> Transport:
    return make_transports(choice, {"": num_experts}, top_k, group, placement)[""]


def _from_config(
    config: TransportConfig, num_experts: int, top_k: int, group: ProcessGroup, placement: Placement | None
) -> Transport:
    options: dict[str, Any] = dict(
        chunks=config.chunks, fp8=config.fp8, placement=placement, waves=config.waves, borrow=config.borrow
    )
    if config.kind == "auto":
        if group.size() == 1 and placement is None and has_nothing_to_do(config):
            return LoneRank(num_experts, group)
        ranks_per_node = launched_ranks_per_node(group)
        if ranks_per_node and pays_off(group.size(), ranks_per_node, top_k, config.waves):
            return TwoLevelAllToAll(num_experts, group, ranks_per_node, **options)
        if _may_share_memory(group):
            return StreamedAllToAll(num_experts, group, **options)
    if config.kind in ("auto", "all_to_all"):
        return AllToAll(num_experts, group, **options)
    if config.kind == "two_level":
        return TwoLevelAllToAll(num_experts, group, **options)
    if config.max_tokens is None:
        raise ValueError(f"the {config.kind} transport needs max_tokens, the most tokens a rank passes in one call")
    options["max_imbalance"] = config.max_imbalance
    if config.kind == "static":
        return StaticAllToAll(num_experts, group, config.max_tokens, **options)
    return PeerMemory(num_experts, group, config.max_tokens, timeout=config.timeout, **options)


def _may_share_memory(group: ProcessGroup) -> bool:
    """All ranks find the same, with no collective. The group's first call finds out the rest."""
    return group.size() > 1 and uses_nccl(group, torch.device("cuda")) and not spans_launched_nodes(group)


def _from_user(
    choice: Transport | Callable[..., Transport], num_experts: int, group: ProcessGroup, placement: Placement | None
) -> Transport:
    """The user's transport as it stands, or the result of the user's function."""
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
