"""Say what each GPU will hold for inference, LoRA and full tuning, whether that fits, and with which command."""

import argparse
import math
from typing import TYPE_CHECKING, get_args

import torch

from ep_moe.cli import report
from ep_moe.cli.options import positive
from ep_moe.cli.planning.commands import command_line
from ep_moe.cli.planning.terms import Cluster, Job, Part, Plan, Workload
from ep_moe.cli.pretrained import require_base

if TYPE_CHECKING:
    from ep_moe.cli.planning.blueprint import Blueprint

_GIB = 2**30
_H100_BYTES = 79 * _GIB  # This is what torch sees of an H100 with 80 GB.
_GPUS_PER_NODE = 8
_MOST_TOKENS = 2**22
_PROMPTS_AT_ONCE = 8
_TITLES = {"inference": "Inference", "lora": "LoRA", "full": "Full tuning"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a folder; only its config.json is read")
    parser.add_argument("--gpus", type=positive, required=True, metavar="N", help="on all machines together")
    parser.add_argument("--nodes", type=positive, metavar="N", help="machines (default: one for every 8 GPUs)")
    parser.add_argument(
        "--memory", type=float, metavar="GIB", help="of one GPU (default: this machine's, or else an H100's 80 GB)"
    )
    parser.add_argument(
        "--job", type=str.lower, choices=get_args(Job), action="append", help="may be repeated (default: all three)"
    )
    parser.add_argument(
        "--length", type=positive, default=2048, metavar="N", help="tokens of a prompt or a sequence (default: 2048)"
    )
    parser.add_argument(
        "--batch-size",
        type=positive,
        metavar="N",
        help=f"sequences that a GPU runs at once (default: up to {_PROMPTS_AT_ONCE} for inference, 1 for training)",
    )
    parser.add_argument(
        "--max-new-tokens", type=positive, default=256, metavar="N", help="for each prompt (default: 256)"
    )
    parser.add_argument("--lora", type=positive, default=16, metavar="R", help="the adapter's rank (default: 16)")
    parser.add_argument(
        "--quantize",
        type=str.lower,
        metavar="FORMAT",
        help="pack the experts for inference and LoRA, as in run (default: only if nothing else fits)",
    )
    parser.add_argument(
        "--imbalance",
        type=float,
        default=1.5,
        metavar="RATIO",
        help="the busiest GPU's share of the experts' work, over the mean (default: 1.5)",
    )
    parser.add_argument(
        "--text", default="data.jsonl", metavar="PATH", help="the data, for the printed commands (default: data.jsonl)"
    )


def main(args: argparse.Namespace) -> int:
    cluster, card = describe_cluster(args)
    workloads = list_workloads(args)
    base = require_base(args.model)
    if base != args.model:
        raise ValueError(f"{args.model} is an adapter; plan for its base, {base}")
    # These import transformers, which is optional.
    from ep_moe.cli.planning.blueprint import Blueprint
    from ep_moe.cli.planning.search import choose

    blueprint = Blueprint(args.model)
    _require_packable(blueprint, args.quantize)
    print(_describe_model(blueprint))
    print(f"{cluster.gpus} x {card}. A plan may fill {report.size(cluster.room)} of each.", flush=True)
    plans = [choose(blueprint, cluster, workload, args.quantize) for workload in workloads]
    print(f"\n{_table(plans)}")
    print("Each row has the most that the busiest GPU holds. The peak is less than their sum, since they take turns.")
    for plan in plans:
        print(f"\n{_verdict(plan, cluster, is_format_chosen=args.quantize is None)}")
        if plan.fits:
            print(f"  {command_line(args.model, args.text, cluster, plan)}")
    if cluster.nodes > 1 and any(plan.fits for plan in plans):
        print(f"\nStart a command on each of the {cluster.nodes} machines, with HEAD set to the name of one of them.")
    return 0


def describe_cluster(args: argparse.Namespace) -> tuple[Cluster, str]:
    """Also the words for one of its GPUs."""
    nodes = args.nodes or math.ceil(args.gpus / _GPUS_PER_NODE)
    if args.gpus % nodes:
        raise ValueError(
            f"{nodes} machines cannot have equal shares of {args.gpus} GPUs; pass --nodes that divide them"
        )
    if args.memory is not None:
        if not 0 < args.memory < 2**20:
            raise ValueError(f"--memory must be a GPU's size in GiB, such as 80, not {args.memory:g}")
        memory = int(args.memory * _GIB)
        card = f"a GPU of {report.size(memory)}"
    elif torch.cuda.is_available():
        properties = torch.cuda.get_device_properties(0)
        memory = properties.total_memory
        card = f"{properties.name}, of {report.size(memory)}"
    else:
        memory = _H100_BYTES
        card = "an H100 of 80 GB, which is assumed because no GPU is here; --memory describes another"
    cluster = Cluster(args.gpus, nodes, memory, streams=nodes == 1)
    if cluster.room <= 0:
        raise ValueError(f"{card} has no room beside what CUDA itself takes")
    return cluster, card


def list_workloads(args: argparse.Namespace) -> list[Workload]:
    if not 1 <= args.imbalance < math.inf:
        raise ValueError(f"--imbalance is a load over the mean, so it must be at least 1, not {args.imbalance:g}")
    workloads = []
    for job in dict.fromkeys(args.job or get_args(Job)):
        is_inference = job == "inference"
        sequences = args.batch_size or (_PROMPTS_AT_ONCE if is_inference else 1)
        new_tokens = args.max_new_tokens if is_inference else 0
        if sequences * (args.length + new_tokens) > _MOST_TOKENS:
            raise ValueError(f"a GPU's sequences together need to be within the limit of {_MOST_TOKENS} tokens")
        may_shrink = args.batch_size is None
        workloads.append(Workload(job, sequences, args.length, new_tokens, args.lora, args.imbalance, may_shrink))
    return workloads


def _require_packable(blueprint: "Blueprint", quantize: str | None) -> None:
    if quantize is None:
        return
    if blueprint.stored_format:
        raise ValueError(f"{blueprint.name} is in {blueprint.stored_format} already; leave out --quantize")
    if quantize not in blueprint.packable_formats:
        raise ValueError(f"--quantize takes {' or '.join(blueprint.packable_formats)} for this model, not {quantize}")


def _describe_model(blueprint: "Blueprint") -> str:
    counts = blueprint.expert_counts
    stored = f", stored in {blueprint.stored_format}" if blueprint.stored_format else ""
    return (
        f"{blueprint.name} has {blueprint.parameters:,} parameters. {blueprint.expert_parameters:,} of them are in "
        f"{len(counts)} layers of {max(counts)} experts{stored}."
    )


def _table(plans: list[Plan]) -> str:
    rows: list[list[object]] = []
    for part in Part:
        sizes = [plan.footprint.parts[part] for plan in plans]
        rows.append([part, *(report.size(size) if size else "-" for size in sizes)])
    rows.append(["peak", *(report.size(plan.footprint.peak) for plan in plans)])
    rows.append(["fits", *("yes" if plan.fits else "no" for plan in plans)])
    return report.table(["", *(_TITLES[plan.workload.job] for plan in plans)], rows)


def _verdict(plan: Plan, cluster: Cluster, is_format_chosen: bool) -> str:
    workload = plan.workload
    settings = plan.settings
    subject = f"{_TITLES[workload.job]} on {workload.sequences} x {workload.length:,} tokens per GPU"
    means = []
    if settings.fsdp:
        means.append("FSDP")
    if settings.recompute:
        means.append("recomputation")
    if settings.quantize:
        means.append(f"experts in {settings.quantize}")
    with_means = f" with {' and '.join(means)}" if means else ""
    if plan.fits:
        caution = ", which changes the model's results" if settings.quantize and is_format_chosen else ""
        return f"{subject} fits{with_means}{caution}:"
    excess = report.size(plan.footprint.peak - cluster.room)
    return f"{subject} does not fit: it needs {excess} more{with_means}. Use more GPUs, or fewer tokens at once."
