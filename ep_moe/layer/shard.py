"""The kind of module that holds one rank's experts, by which training code and hosts find them."""

from collections.abc import Callable
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ep_moe.config import require_kind
from ep_moe.dtensors import is_dtensor
from ep_moe.experts.adapters import Projection
from ep_moe.experts.weights import GateUp
from ep_moe.kernels import Backend
from ep_moe.layer import hosts
from ep_moe.layer.ownership import expert_weights
from ep_moe.pipeline.checks import ExpertOptions, check_call
from ep_moe.pipeline.functions import fused_experts, shared_errors, start
from ep_moe.transport.base import Transport


class ExpertShard(nn.Module):
    """Called as `shard(x, ids, weights)`. With no `transport`, it holds all experts.

    `expert_weights` says which of its parameters are this rank's experts. `dense_parts` names the submodules and their
    parameters that are whole on every rank instead. `wrapper` is a module around it with more of them, as PEFT makes.
    """

    transport: Transport | None = None
    backend: Backend = "auto"
    invariant = False
    dense_parts: tuple[str, ...] = ()
    wrapper: nn.Module | None = None  # set through `vars`, since it is no submodule
    ranks_per_loss = 1  # under tensor parallelism, so many ranks' tokens make up one loss
    is_in_pipeline: bool | None = None  # known from the first forward that trains
    _number: int

    def __setattr__(self, name: str, value: Any) -> None:
        """Layers may share a transport, which numbers them and knows them all."""
        if name == "transport" and value is not None and self not in value.served_layers:
            value.served_layers.add(self)
            if "_number" not in vars(self):
                self._number, value.layers_numbered = value.layers_numbered, value.layers_numbered + 1
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.transport is not None:
            self.transport.served_layers.add(self)

    @property
    def is_split(self) -> bool:
        """Asks no group for its size, which torch 2.11 cannot trace for a simulated one."""
        return self.transport is not None and self.transport.slots.world_size > 1

    def run(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        w13: GateUp,
        w2: Projection,
        meanwhile: Callable[[], Tensor] | None = None,
        **options: Unpack[ExpertOptions],
    ) -> Tensor:
        """Run weights that `local_weight` gave, with the options of `fused_experts`.

        `meanwhile` runs while the results travel back, and what it returns is added to them.
        """
        if not torch.compiler.is_compiling() and self.is_in_pipeline is None and torch.is_grad_enabled():
            self.is_in_pipeline = hosts.runs_in_pipeline()
        if self.transport is None:
            out = fused_experts(x, w13, w2, ids, weights, backend=self.backend, invariant=self.invariant, **options)
            return out if meanwhile is None else out + meanwhile()
        if self.is_split:
            hosts.refuse_unaware_wrappers(self)
        with shared_errors(self.transport, x):
            call = check_call(x, w13, w2, ids, weights, backend=self.backend, invariant=self.invariant, **options)
        # Compiled code that read the number could serve only this layer.
        pending = start(call if torch.compiler.is_compiling() else call._replace(layer=self._number), self.transport)
        return pending.wait() if meanwhile is None else meanwhile() + pending.wait()

    def set_deepspeed_parallelism(self, *_: object) -> None:
        """`deepspeed.initialize` calls this on every module that has it."""
        if self.is_split:
            hosts.refuse_deepspeed()

    # Every rank's `state_dict` has the same keys and shapes, so torch would load one rank's into another.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata") and (experts := self._experts_in_state_dict()):
            destination._metadata[prefix[:-1]]["experts"] = experts

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any) -> None:
        mine, saved = self._experts_in_state_dict(), local_metadata.get("experts")
        if mine and saved and mine != saved and any(key.startswith(prefix) for key in state_dict):
            raise ValueError(
                f"this state_dict has the experts {saved} in {prefix[:-1]}, but this rank holds {mine}; "
                "use ep_moe.training.save_checkpoint and load_checkpoint"
            )
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)

    def _experts_in_state_dict(self) -> list[int] | None:
        """None under FSDP2 and DeepSpeed, which put the ranks' parts together themselves."""
        if self.transport is None or any(map(hosts.sharding_host, self.parameters())):
            return None
        return self.transport.local_experts


def local_weight(module: nn.Module, name: str) -> Any:
    """The module's tensor of that name, or None. Of a DTensor, this rank's part."""
    tensor: Any = getattr(module, name, None)
    return tensor.to_local() if is_dtensor(tensor) else tensor


def expert_shards(model: nn.Module) -> dict[str, ExpertShard]:
    return {name: module for name, module in model.named_modules() if isinstance(module, ExpertShard)}


def require_expert_shards(model: nn.Module) -> dict[str, ExpertShard]:
    if not (shards := expert_shards(model)):
        raise ValueError(f"{type(model).__name__} has no ep_moe experts; parallelize it first")
    return shards


def require_pipeline_group(model: nn.Module, group: object) -> None:
    if group is not None:
        require_kind("pipeline_group", group, ProcessGroup)
    elif any(shard.is_in_pipeline for shard in expert_shards(model).values()):
        raise ValueError("the model is one stage of a pipeline, so pass the stages' ranks as pipeline_group")


def expert_parameters(model: nn.Module) -> dict[Tensor, Transport]:
    """The parameters that differ from rank to rank, each with the transport that says how."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"pass the model, which says where its experts are, not a {type(model).__name__}")
    return {
        parameter: shard.transport
        for shard in expert_shards(model).values()
        if shard.transport is not None
        for parameter in expert_weights(shard).values()
    }
