"""Noticing a host that takes every parameter to be equal on all ranks, and so would mix different experts silently.

This must also protect a user who has imported no integration. So it loads with the package, and imports no optional
dependency: it knows each host by the marks that the host leaves on a model. `private/` lists those marks.
"""

import inspect
import sys
from types import ModuleType
from typing import NoReturn

import torch
from torch.nn.parallel import DistributedDataParallel

from ep_moe.dtensors import is_dtensor
from ep_moe.layer import hosts
from ep_moe.layer.hosts import Host
from ep_moe.layer.ownership import expert_weights
from ep_moe.layer.shard import ExpertShard


def register_hosts() -> None:
    """Tell the core about the hosts. Importing the package calls this once."""
    hosts.known_hosts += [
        Host("DDP", model_wrapper=DistributedDataParallel),
        Host("FSDP2", manages=is_dtensor),
        Host("ZeroRedundancyOptimizer", manages=_is_zero_redundancy_optimizer),
        Host("DeepSpeed's ZeRO", manages=_is_in_deepspeed, empties=_is_in_zero_3),
        Host("PEFT", wrapped_experts_name="base_layer"),
    ]
    hosts.call_guards.append(_guard_call)
    # `deepspeed.initialize` calls this method on every module that has it. Prepared experts override it.
    ExpertShard.set_deepspeed_parallelism = _refuse_unprepared  # type: ignore[attr-defined]


def refuse_ddp() -> NoReturn:
    _refuse(
        "DDP",
        "use ep_moe.integrations.ddp.DistributedDataParallel, ep_moe.integrations.accelerate.Accelerator or "
        "ep_moe.integrations.transformers.Trainer",
    )


def _guard_call(shard: ExpertShard) -> None:
    """The checks share one function, since a Python call costs more host time than any of them."""
    may_train = shard.training or torch.is_grad_enabled()
    if may_train and not torch.compiler.is_compiling() and not shard.is_in_pipeline:
        stages = sys.modules.get("torch.distributed.pipelining.stage")
        if stages is not None and _is_called_by_stage(stages):
            shard.is_in_pipeline = True
    if not shard.layout.is_split:
        return

    ddp = getattr(DistributedDataParallel, "_active_ddp_module", None)
    if ddp is not None and not getattr(ddp, "knows_experts", False) and _averages(ddp, shard):
        refuse_ddp()
    if vars(shard).get("_is_fsdp_managed_module") and not all(map(is_dtensor, expert_weights(shard).values())):
        _refuse("FSDP", "call ep_moe.integrations.fsdp.shard_experts before fully_shard")
    for steps in getattr(shard._modules.get("parametrizations"), "_modules", {}).values():
        for step in steps:
            if type(step).__module__.startswith("peft."):
                raise NotImplementedError(
                    "PEFT takes this rank's experts for all; across ranks it serves only a LoraConfig on a model "
                    "from ep_moe.integrations.transformers. For an MoE, call its add_lora"
                )


def _is_called_by_stage(stages: ModuleType) -> bool:
    """A pipeline's stage leaves no mark on its module and calls no hook, so it can only be found among the callers."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals is stages.__dict__ and getattr(frame.f_locals.get("self"), "group_size", 1) > 1:
            return True
        frame = frame.f_back
    return False


def _averages(ddp: DistributedDataParallel, shard: ExpertShard) -> bool:
    if torch.compiler.is_compiling():  # A search would make every parameter of the model an input of the graph.
        return True
    return not set(expert_weights(shard).values()).isdisjoint(getattr(ddp, "_module_parameters", ()))


def _refuse_unprepared(shard: ExpertShard, *_: object) -> None:
    if shard.is_split:
        _refuse("DeepSpeed", "pass it ep_moe.integrations.deepspeed.prepare(model)")


def _refuse(host: str, remedy: str) -> NoReturn:
    raise RuntimeError(f"{host} overwrites a rank's experts with those of other ranks; {remedy}")


def _is_zero_redundancy_optimizer(optimizer: object) -> bool:
    """This goes by the class's name, since its module is slow to import."""
    return any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__)


def _is_in_deepspeed(weight: object) -> bool:
    return hasattr(weight, "group_name") or _is_in_zero_3(weight)


def _is_in_zero_3(weight: object) -> bool:
    return hasattr(weight, "ds_id")
