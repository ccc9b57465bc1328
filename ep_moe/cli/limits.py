"""Refusing sizes that no job could finish with, before anything is allocated."""

import argparse
import os

import torch

from ep_moe.cli import report
from ep_moe.cli.ranks import Rank
from ep_moe.config import FIXED_KINDS, MOST_CHUNKS, MoEConfig

_MOST_TOKENS_A_STEP = 2**28
_MOST = dict(
    ranks=1024,
    gpus=4096,
    spare_slots=2**14,
    chunks=MOST_CHUNKS,
    layers=1024,
    tokens=2**24,
    max_tokens=2**24,
    length=2**20,
    batch=2**20,
    batch_size=2**16,
    max_new_tokens=2**20,
    repeats=10**5,
    lora=4096,
    timeout=10**7,
    seed=2**63,
)


def require_limits(args: argparse.Namespace) -> None:
    most = _MOST | dict(ranks=4096) if args.verb == "balance" else _MOST  # That verb starts no ranks.
    for name, limit in most.items():
        if abs(value := getattr(args, name, None) or 0) > limit:
            raise ValueError(f"--{name.replace('_', '-')} is {value}, but needs to be within the limit of {limit}")


def require_step_size(args: argparse.Namespace) -> None:
    if args.batch * args.length > _MOST_TOKENS_A_STEP:
        raise ValueError(f"--batch times --length needs to be within the limit of {_MOST_TOKENS_A_STEP} tokens a step")


def weight_count(config: MoEConfig, shares: int) -> int:
    """Of a layer, on a rank that holds one of `shares` equal shares of the routed experts."""
    shared = config.shared_expert.intermediate_size if config.shared_expert else 0
    matrices = config.activation.parts + 1
    return matrices * config.hidden_size * (config.num_experts * config.intermediate_size // shares + shared)


def activation_count(config: MoEConfig, tokens: int, ep: int) -> int:
    """The least that a layer keeps for the backward of `tokens`, on one of `ep` ranks."""
    is_padded = config.transport.kind in FIXED_KINDS
    rows = ep * (config.transport.max_tokens or tokens) if is_padded else tokens
    shared = config.shared_expert.intermediate_size if config.shared_expert else 0
    assignments = rows * config.top_k
    if is_padded and config.transport.max_imbalance is not None:
        assignments = min(assignments, int(assignments * config.transport.max_imbalance / ep))
    parts = config.activation.parts
    routed = min(rows, assignments) * config.hidden_size + parts * assignments * config.intermediate_size
    return routed + tokens * (2 * config.hidden_size + config.num_experts + parts * shared)


def require_memory(weight_bytes: int, activation_bytes: int, rank: Rank, args: argparse.Namespace) -> None:
    """The sizes are one rank's, and several ranks may share a device."""
    on_gpu = rank.device.type == "cuda"
    neighbours = args.ranks or (1 if on_gpu and not args.share_gpu else int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    if on_gpu:
        present = torch.cuda.get_device_properties(rank.device).total_memory
    elif hasattr(os, "sysconf"):
        present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    if neighbours * (weight_bytes + activation_bytes) > present:
        raise ValueError(
            f"the experts and their gradients need {report.size(neighbours * weight_bytes)} and the tokens "
            f"{report.size(neighbours * activation_bytes)}, but the limit is the {report.size(present)} of "
            f"{rank.device}; use more devices, fewer tokens or a smaller config"
        )
