"""Lending a model's experts transports with no host sync, so that a CUDA graph can hold them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn

from ep_moe.distributed.collective import uses_nccl
from ep_moe.layer.model import expert_shards
from ep_moe.layer.shard import ExpertShard
from ep_moe.transport.all_to_all import AllToAll
from ep_moe.transport.base import Transport
from ep_moe.transport.lone import LoneRank
from ep_moe.transport.peer_memory import PeerMemory
from ep_moe.transport.static import StaticAllToAll
from ep_moe.transport.streaming.transport import StreamedAllToAll
from ep_moe.transport.two_level import TwoLevelAllToAll
from ep_moe.transport.workspace import is_available


def capture_unsupported_reason(shards: Iterable[ExpertShard]) -> str | None:
    """Why `without_host_sync` cannot serve these experts on a GPU, or None if it can."""
    for transport in (shard.transport for shard in shards):
        if transport is None or _moves_nothing(transport):
            continue
        if type(transport) not in (AllToAll, StreamedAllToAll, TwoLevelAllToAll, StaticAllToAll, PeerMemory):
            return f"its transport, {type(transport).__name__}, may sync with the host"
        if not uses_nccl(transport.group, torch.device("cuda")):
            return "its ranks do not use NCCL; start them with torchrun"
    return None


def without_idle_transports(model: nn.Module) -> AbstractContextManager[str]:
    """On one rank, run the experts as on one device."""
    return _replaced(model, lambda transport: None if _moves_nothing(transport) else transport)


def without_host_sync(
    model: nn.Module, max_tokens: int, device: torch.device, timeout: float
) -> AbstractContextManager[str]:
    """Over `PeerMemory` where the ranks can have it, or else `StaticAllToAll`. A collective."""

    def stand_in(own: Transport) -> Transport:
        sizes = own.num_experts, own.group, max_tokens
        placement = own.layout.placement if own.layout.is_movable else None
        if type(own) is not StaticAllToAll and is_available(own.group, device):
            return PeerMemory(*sizes, fp8=own.fp8, placement=placement, timeout=timeout)
        return StaticAllToAll(*sizes, fp8=own.fp8, placement=placement)

    return _replaced(model, stand_in)


@contextmanager
def _replaced(model: nn.Module, replace: Callable[[Transport], Transport | None]) -> Iterator[str]:
    """Yields the name of the stand-ins. Their traffic is added to that of the model's own transports."""
    own = {shard: shard.transport for shard in expert_shards(model).values() if shard.transport is not None}
    stand_ins = {transport: replace(transport) for transport in dict.fromkeys(own.values())}
    try:
        for shard, transport in own.items():
            shard.transport = stand_ins[transport]
        yield next((type(stand_in).__name__ for stand_in in stand_ins.values() if stand_in), "no transport")
    finally:
        for shard, transport in own.items():
            shard.transport = transport
    for transport, stand_in in stand_ins.items():
        if stand_in is not None and stand_in is not transport:
            transport.counter.on_host += stand_in.traffic


def _moves_nothing(transport: Transport) -> bool:
    layout = transport.layout
    return type(transport) in (LoneRank, AllToAll) and not (layout.is_split or layout.is_movable or transport.fp8)
