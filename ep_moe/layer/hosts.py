"""Noticing a host that takes every parameter to be equal on all ranks, and so would mix different experts silently."""

import inspect
import sys
from typing import NoReturn

import torch
from torch.nn.parallel import DistributedDataParallel

from ep_moe.dtensors import is_dtensor
from ep_moe.layer.ownership import ExpertHolder, expert_weights


def sharding_host(weight: object) -> str | None:
    """The host that has taken over how `weight` and its optimizer state are cut and stored, if one has."""
    if is_dtensor(weight):
        return "FSDP2"
    return "DeepSpeed's ZeRO" if hasattr(weight, "group_name") or hasattr(weight, "ds_id") else None


def runs_in_pipeline() -> bool:
    """A stage leaves no mark on its module, so this looks for one among the callers, if stages can exist at all."""
    stages = sys.modules.get("torch.distributed.pipelining.stage")
    if stages is None:
        return False
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals is stages.__dict__ and getattr(frame.f_locals.get("self"), "group_size", 1) > 1:
            return True
        frame = frame.f_back
    return False


def refuse_deepspeed() -> NoReturn:
    _refuse("DeepSpeed", "pass it ep_moe.integrations.deepspeed.prepare(model)")


def refuse_ddp() -> NoReturn:
    _refuse(
        "DDP",
        "use ep_moe.integrations.ddp.DistributedDataParallel and keep the model from accelerator.prepare, or train "
        "with ep_moe.integrations.transformers.Trainer",
    )


def refuse_unaware_wrappers(shard: ExpertHolder) -> None:
    """Call this during the forward of a module whose parameters differ from rank to rank."""
    ddp = getattr(DistributedDataParallel, "_active_ddp_module", None)
    if ddp is not None and _averages(ddp, shard):
        refuse_ddp()
    if vars(shard).get("_is_fsdp_managed_module") and not all(map(is_dtensor, expert_weights(shard).values())):
        _refuse("FSDP", "call ep_moe.integrations.fsdp.shard_experts before fully_shard")
    for steps in getattr(shard._modules.get("parametrizations"), "_modules", {}).values():
        if any(type(step).__module__.startswith("peft.") for step in steps):
            raise NotImplementedError(
                "PEFT takes this rank's experts for all; across ranks it serves only a LoraConfig on a model from "
                "ep_moe.integrations.transformers. For an MoE, call its add_lora"
            )


def _averages(ddp: DistributedDataParallel, shard: ExpertHolder) -> bool:
    if getattr(ddp, "_knows_experts", False):
        return False
    if torch.compiler.is_compiling():  # a search would make every parameter of the model an input of the graph
        return True
    return not set(expert_weights(shard).values()).isdisjoint(getattr(ddp, "_module_parameters", ()))


def _refuse(host: str, remedy: str) -> NoReturn:
    raise RuntimeError(f"{host} overwrites a rank's experts with those of other ranks; {remedy}")
