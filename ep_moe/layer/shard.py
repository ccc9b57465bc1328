"""The kind of module that holds one rank's experts, by which training code and hosts find them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ep_moe.experts.fused import fused_experts
from ep_moe.kernels import Backend
from ep_moe.layer.parallel import start_expert_parallel
from ep_moe.transport.base import Transport

Kind = TypeVar("Kind", bound=nn.Module)


class ExpertShard(nn.Module):
    """Called as `shard(x, ids, weights)`. Its own parameters are this rank's experts, along their first dimension.

    Those of its submodules are whole on every rank. With no `transport`, it holds all experts.
    """

    transport: Transport | None = None
    backend: Backend = "auto"
    _cleared_ddp = 0

    @property
    def is_split(self) -> bool:
        return self.transport is not None and self.transport.group.size() > 1

    def run(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        w13: Any,
        w2: Any,
        meanwhile: Callable[[], Tensor] | None = None,
        **options: Any,
    ) -> Tensor:
        """Run weights that `local_weight` gave, with the options of `fused_experts`.

        `meanwhile` runs while the results travel back, and what it returns is added to them.
        """
        if self.transport is None:
            out = fused_experts(x, w13, w2, ids, weights, backend=self.backend, **options)
            return out if meanwhile is None else out + meanwhile()
        self._refuse_unaware_hosts()
        pending = start_expert_parallel(x, w13, w2, ids, weights, self.transport, backend=self.backend, **options)
        return pending.wait() if meanwhile is None else meanwhile() + pending.wait()

    # Each host below takes a parameter to be equal on all ranks, and would mix different experts without a word.

    def set_deepspeed_parallelism(self, *_: object) -> None:
        """`deepspeed.initialize` calls this on every module that has it."""
        if self.is_split:
            raise RuntimeError(_unaware("DeepSpeed", "pass it ep_moe.integrations.deepspeed.prepare(model)"))

    def _refuse_unaware_hosts(self) -> None:
        ddp = getattr(DistributedDataParallel, "_active_ddp_module", None)
        if ddp is not None and self.is_split and self._is_averaged_by(ddp):
            raise RuntimeError(_unaware("DDP", "use ep_moe.integrations.ddp.DistributedDataParallel"))
        under_fsdp = vars(self).get("_is_fsdp_managed_module")
        if under_fsdp and self.is_split and not hasattr(next(self.parameters(recurse=False)), "device_mesh"):
            raise RuntimeError(_unaware("FSDP", "call ep_moe.integrations.fsdp.shard_experts before fully_shard"))

    def _is_averaged_by(self, ddp: Any) -> bool:
        if torch.compiler.is_compiling():  # a search would make every parameter of the model an input of the graph
            return not getattr(ddp, "_knows_experts", False)
        if id(ddp) != self._cleared_ddp:
            if not set(self.parameters(recurse=False)).isdisjoint(getattr(ddp, "_module_parameters", ())):
                return True
            self._cleared_ddp = id(ddp)
        return False


def _unaware(host: str, remedy: str) -> str:
    return f"{host} overwrites a rank's experts with those of other ranks; {remedy}"


def local_weight(module: nn.Module, name: str) -> Any:
    """The module's tensor of that name, or None. Of a DTensor, this rank's part."""
    tensor = getattr(module, name, None)
    return cast(Any, tensor).to_local() if hasattr(type(tensor), "to_local") else tensor


def expert_shards(model: nn.Module) -> dict[str, ExpertShard]:
    return {name: module for name, module in model.named_modules() if isinstance(module, ExpertShard)}


def require_expert_shards(model: nn.Module) -> dict[str, ExpertShard]:
    if not (shards := expert_shards(model)):
        raise ValueError(f"{type(model).__name__} has no ep_moe experts; parallelize it first")
    return shards


def expert_parameters(model: nn.Module) -> dict[Tensor, Transport]:
    """The parameters that differ from rank to rank, each with the transport that says how."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"pass the model, which says where its experts are, not a {type(model).__name__}")
    return {
        parameter: shard.transport
        for shard in expert_shards(model).values()
        if shard.transport is not None
        for parameter in shard.parameters(recurse=False)
    }


def extend_class(module: nn.Module, kind: type[Kind], *behind: type) -> Kind:
    """Make another library's module a `kind` in place, so that its name, hooks and checkpoint keys stay."""
    bases: Any = kind, type(module), *behind
    module.__class__ = _subclass(*bases)
    return cast(Kind, module)


@functools.cache
def _subclass(kind: type, original: type, *behind: type) -> type:
    return type(original.__name__, (kind, original, *behind), {"__module__": original.__module__})
