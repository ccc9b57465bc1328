"""The kind of module that holds one rank's experts, by which training code and hosts find them."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self, Unpack

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ep_moe.config import require_kind
from ep_moe.dtensors import is_dtensor
from ep_moe.experts.adapters import Projection
from ep_moe.experts.weights import GateUp
from ep_moe.kernels import Backend
from ep_moe.layer import hosts
from ep_moe.layer.guards.audit import Audit, is_capturing, is_due
from ep_moe.layer.guards.optimizers import watch_optimizers_of
from ep_moe.layer.guards.shares import ExpertShare, Holding, experts_in, own_part
from ep_moe.layer.ownership import expert_tensors, expert_weights, local_tensors
from ep_moe.pipeline.checks import ExpertOptions, check_call
from ep_moe.pipeline.functions import fused_experts, shared_errors, start
from ep_moe.transport.base import Transport

_FIRST_AUDITED_CALLS = 3  # The third is the first that can follow a whole optimizer step.


class DataParallel(NamedTuple):
    """The ranks that hold the same experts as this one, once a host has named them."""

    groups: tuple[ProcessGroup, ...] = ()

    def __deepcopy__(self, memo: object) -> "DataParallel":
        return self  # A group cannot be copied.


class ExpertShard(nn.Module):
    """Called as `shard(x, ids, weights)`. With no `transport`, it holds all experts.

    Its parameters and buffers, and those below it, have this rank's experts along their first dimension. `dense_parts`
    names the submodules and tensors that are whole on every rank instead. `wrapper` is a module around it with more
    parameters, as PEFT makes. Setting `is_audited` to False, on every rank, turns off the checks on other tools.
    """

    transport: Transport | None = None
    backend: Backend = "auto"
    invariant = False
    dense_parts: tuple[str, ...] = ()
    wrapper: nn.Module | None = None  # set through `vars`, since it is no submodule
    ranks_per_loss = 1  # under tensor parallelism, so many ranks' tokens make up one loss
    data_parallel = DataParallel()
    is_in_pipeline = False  # known from the first forward in one
    is_audited = True
    marks_shares = True  # False under a host that saves each rank's experts itself.
    _number: int

    def __setattr__(self, name: str, value: Any) -> None:
        """Layers may share a transport, which numbers them and knows them all."""
        super().__setattr__(name, value)
        if name == "transport" and value is not None and self not in value.served_layers:
            if "_number" not in vars(self):
                self._number = value.layers_numbered
                value.layers_numbered += 1
            self._enrol(value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.transport is not None:
            self._enrol(self.transport)

    def _enrol(self, transport: Transport) -> None:
        transport.served_layers.add(self)
        if self.is_split:
            watch_optimizers_of(self)
        if transport.slots.movable:
            self.copies.add(self)

    @functools.cached_property
    def audit(self) -> Audit:
        return Audit()

    @functools.cached_property
    def copies(self) -> "Copies":
        return Copies()

    @property
    def holding(self) -> Holding:
        assert self.transport is not None
        return Holding(tuple(self.transport.local_experts), self.transport.num_experts, self.transport.group)

    def trust_weights(self) -> None:
        """Call this once the right experts have been written, so that an audit can tell what changes them later."""
        if self.is_split:
            self.audit.trust(local_tensors(self))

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
        is_compiling = torch.compiler.is_compiling()
        may_train = self.training or torch.is_grad_enabled()
        if may_train and not is_compiling and not self.is_in_pipeline and hosts.runs_in_pipeline():
            self.is_in_pipeline = True
        if self.transport is None:
            out = fused_experts(x, w13, w2, ids, weights, backend=self.backend, invariant=self.invariant, **options)
            return out if meanwhile is None else out + meanwhile()
        if self.is_split:
            hosts.refuse_unaware_wrappers(self)
        with shared_errors(self.transport, x):
            call = check_call(x, w13, w2, ids, weights, backend=self.backend, invariant=self.invariant, **options)
        # Compiled code that read the number could serve only this layer.
        pending = start(call if is_compiling else call._replace(layer=self._number), self.transport)
        out = pending.wait() if meanwhile is None else meanwhile() + pending.wait()
        # The call has shown that all ranks are here. A transport with a `max_tokens` promises not to sync.
        if not is_compiling and self.transport.max_tokens is None and self.is_split and self.is_audited:
            audit = self.audit
            audit.calls += 1
            if is_due(audit.calls, _FIRST_AUDITED_CALLS) and not is_capturing(x.device):
                audit.run(self, x.device)
        return out

    def set_deepspeed_parallelism(self, *_: object) -> None:
        """`deepspeed.initialize` calls this on every module that has it."""
        if self.is_split:
            hosts.refuse_deepspeed()

    # Every rank's `state_dict` has the same keys and shapes, so its tensors have to say whose experts they are.

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        if self.is_split and not kwargs.get("keep_vars"):
            self.mark_shares(state, kwargs.get("prefix", ""), expert_tensors(self))
        return state

    def mark_shares(self, state: dict[str, Any], prefix: str, names: Iterable[str]) -> None:
        """Turn these entries of a `state_dict` into `ExpertShare`s. FSDP2's DTensors say as much already."""
        for key in (prefix + name for name in names):
            if self.marks_shares and type(state.get(key)) is Tensor:
                state[key] = ExpertShare.of(state[key], self.holding)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The metadata serves where the tensors are not marked."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata") and (experts := self._experts_in_state_dict()):
            destination._metadata[prefix[:-1]]["experts"] = experts

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any) -> None:
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        mine = self._experts_in_state_dict()
        saved = local_metadata.get("experts")
        if given and mine and saved and mine != saved and all(experts_in(value) is None for value in given.values()):
            raise ValueError(
                f"this state_dict has the experts {saved} in {prefix[:-1]}, but this rank holds {mine}; "
                "use ep_moe.training.save_checkpoint and load_checkpoint"
            )
        if self.transport is not None:
            for name in given.keys() & expert_tensors(self).keys():
                state_dict[prefix + name] = self._loaded_part(prefix, name, given[name], saved is not None)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)

    def _loaded_part(self, prefix: str, name: str, given: Any, is_vouched_for: bool) -> Any:
        if not isinstance(given, Tensor) or is_dtensor(given):
            return given
        part = own_part(prefix[:-1], given, self.holding)
        if part is not given or is_vouched_for:
            self.audit.trust({name: part})
        else:  # Nothing says whose experts these are, so the next audit checks that the ranks got different ones.
            self.audit.may_be_set_by_hand = False
        return part

    def _experts_in_state_dict(self) -> list[int] | None:
        """None under FSDP2 and DeepSpeed, which put the ranks' parts together themselves."""
        if self.transport is None or any(map(hosts.sharding_host, self.parameters())):
            return None
        return self.transport.local_experts


class Copies:
    """A module of experts and its deep copies, such as an EMA, which must all keep one placement."""

    def __init__(self) -> None:
        self._members: weakref.WeakKeyDictionary[ExpertShard, None] = weakref.WeakKeyDictionary()

    def add(self, shard: ExpertShard) -> None:
        self._members[shard] = None

    def __iter__(self) -> Iterator[ExpertShard]:
        """In the order in which they were made, which is the same on all ranks."""
        return iter(list(self._members))

    def __deepcopy__(self, memo: object) -> Self:
        return self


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
    """The parameters and buffers that differ from rank to rank, each with the transport that says how."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"pass the model, which says where its experts are, not a {type(model).__name__}")
    return {
        tensor: shard.transport
        for shard in expert_shards(model).values()
        if shard.transport is not None
        for tensor in expert_tensors(shard).values()
    }


def parameters_elsewhere(model: nn.Module, only_trainable: bool = False) -> int:
    """What a sum over this rank's parameters lacks of the whole model's count. Replicas count against it."""
    return sum(
        (shard.transport.num_experts - len(weight)) * weight.shape[1:].numel()
        for shard in expert_shards(model).values()
        if shard.transport is not None
        for weight in expert_weights(shard).values()
        if not is_dtensor(weight) and (weight.requires_grad or not only_trainable)
    )


def audit_experts(model: nn.Module, only_weights: bool = False) -> None:
    """Audit every layer now. A collective over the experts' ranks."""
    for shard in expert_shards(model).values():
        if shard.is_split and shard.is_audited:
            shard.audit.run(shard, next(shard.parameters()).device, only_weights)
