"""Our entries in transformers' registries, where transformers keeps the parameters and decides the sharding."""

import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ep_moe.config import TransportConfig
from ep_moe.integrations.transformers.interface import NAME, Factors, arguments, is_peft_imported, top_k_of
from ep_moe.layer.shard import local_weight
from ep_moe.pipeline.functions import expert_parallel, fused_experts
from ep_moe.transport.choice import TransportChoice, make_transport, require_default_placement


def register(name: str = NAME, transport: TransportChoice = TransportConfig()) -> None:
    """Offer `name` as an `experts_implementation`, and as an `ep_implementation` that uses `transport`."""
    ALL_EXPERTS_FUNCTIONS.register(name, _experts_forward)
    try:
        parallel = importlib.import_module("transformers.distributed.expert_parallel")
        base, registry = parallel.EPImplementation, parallel.EPImplementationInterface
    except (ImportError, AttributeError):  # before 5.23
        return
    members = {"choice": staticmethod(lambda: transport)}  # a function of the user's must not become a method
    registry.register(name, type("EpMoeImplementation", (_AcrossRanks, base), members))


def notice_peft(module: nn.Module, name: str, child: nn.Module | None) -> None:
    """PEFT has no registry for what wraps a parameter, so this is a hook on every module that takes another in."""
    if name in ("model", "base_model") and child is not None and is_peft_imported():
        importlib.import_module(f"{__package__}.peft.layers").notice(module, child)


def _experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **adapters: Factors
) -> Tensor:
    call = arguments(
        module, hidden_states, top_k_index, top_k_weights, len(local_weight(module, "down_proj")), **adapters
    )
    return fused_experts(**call).to(hidden_states.dtype)


class _AcrossRanks:
    """`ep_implementation="ep_moe"`. The ranks of `tp_mesh` hold one batch, so each sends only a slice of it."""

    choice: Callable[[], TransportChoice]

    def __init__(self, experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)  # type: ignore[call-arg]
        self.experts, self.tp_mesh = experts, tp_mesh
        num_experts = experts.num_experts * ep_mesh.size()
        self.transport = make_transport(self.choice(), num_experts, top_k_of(experts), ep_mesh.get_group())
        require_default_placement(self.transport, "transformers' own expert parallelism")

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        inputs = hidden_states, top_k_index, top_k_weights
        if self.tp_mesh.size() == 1:
            return self._run(*inputs)
        mine = self._run(*(self._my_slice(tensor) for tensor in inputs))
        whole = hidden_states.shape, (hidden_states.shape[1], 1)
        return DTensor.from_local(mine, self.tp_mesh, [Shard(0)], shape=whole[0], stride=whole[1]).full_tensor()

    def _my_slice(self, shared: Tensor) -> Tensor:
        return DTensor.from_local(shared, self.tp_mesh, [Replicate()]).redistribute(placements=[Shard(0)]).to_local()

    def _run(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        call = arguments(self.experts, hidden, ids, weights, self.transport.num_experts)
        return expert_parallel(**call, transport=self.transport)
