"""Preparing the model of `ep-moe train` for its ranks: what is frozen, what is recomputed, and DDP or FSDP2."""

import argparse
import functools
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils.checkpoint import checkpoint

from ep_moe import integrations
from ep_moe.cli.ranks import Rank
from ep_moe.cli.training.models import Task


def make_mesh(args: argparse.Namespace, rank: Rank) -> DeviceMesh:
    size = rank.group.size()
    ep = args.ep or size
    if size % ep:
        raise ValueError(f"--ep {ep} must divide the {size} ranks")
    if args.batch % (size * args.accumulate):
        raise ValueError(f"--batch {args.batch} must be a multiple of {size} ranks x {args.accumulate} micro-batches")
    return init_device_mesh(rank.device.type, (size // ep, ep), mesh_dim_names=("dp", "ep"))


def distribute(task: Task, mesh: DeviceMesh, args: argparse.Namespace, rank: Rank) -> nn.Module:
    if args.train_last:
        if args.train_last > len(task.blocks):
            raise ValueError(f"--train-last {args.train_last} exceeds the model's {len(task.blocks)} layers")
        task.model.requires_grad_(False)
        for parameter in task.blocks[-args.train_last :].parameters():
            parameter.requires_grad_(parameter.is_floating_point())  # Packed experts stay frozen.
    # The byte-level model, which has no export, uses all of its parameters.
    has_unused = task.export is not None and _has_unused_parameters(task, rank)
    if args.recompute:
        for block in task.blocks:
            vars(block)["forward"] = functools.partial(checkpoint, block.forward, use_reentrant=False)
    if not args.fsdp:
        return integrations.ddp.DistributedDataParallel(task.model, mesh, find_unused_parameters=has_unused)
    from torch.distributed.fsdp import FSDPModule, fully_shard

    integrations.fsdp.shard_experts(task.model, mesh)
    all_ranks = init_device_mesh(mesh.device_type, (mesh.size(),))
    for part in (*task.blocks, task.model):
        fully_shard(part, mesh=all_ranks)
    if has_unused and args.lora:
        # The ranks' sequences differ in length, so a parameter may get a gradient on only some of them.
        if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            raise NotImplementedError("short texts skip some of this model's adapters; use torch 2.13, or no --fsdp")
        cast(FSDPModule, task.model).set_reduce_scatter_unused_params(True)
    return task.model


def _has_unused_parameters(task: Task, rank: Rank) -> bool:
    """Whether the shortest text leaves a trained parameter without a gradient, as it does a vision tower's.

    Such parameters are not frozen, since a longer text may reach some, such as those of compressed attention.
    """
    with torch.autocast(rank.device.type, torch.bfloat16, enabled=rank.dtype == torch.bfloat16):
        logits, _ = task.predict(task.model.eval(), torch.zeros(1, 1, dtype=torch.int64, device=rank.device))
    return bool({parameter for parameter in task.model.parameters() if parameter.requires_grad} - _leaves(logits))


def _leaves(output: Tensor) -> set[Tensor]:
    seen = set()
    pending = [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
