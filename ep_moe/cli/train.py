"""Train on a text file: a small transformer around a layer config, or a pretrained MoE model."""

import argparse
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ep_moe.cli import destinations, ranks
from ep_moe.cli.config_file import is_layer_config, load_config, named_configs
from ep_moe.cli.options import add_placement_arguments, add_rank_arguments, natural, positive
from ep_moe.cli.pretrained import require_model
from ep_moe.cli.train_loop import train
from ep_moe.files import read_text
from ep_moe.placement.layout import Placement
from ep_moe.training import folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def option(flag: str, kind: Callable[[str], Any], default: Any, meaning: str, metavar: str = "N") -> None:
        meaning += "" if default is None else f" (default: {default})"
        parser.add_argument(flag, type=kind, default=default, help=meaning, metavar=metavar)

    parser.add_argument(
        "config",
        metavar="CONFIG",
        help="a pretrained model's name or folder; or for random weights a TOML file, a model's config.json, "
        f"or one of: {', '.join(named_configs())}",
    )
    parser.add_argument("--text", type=Path, required=True, metavar="FILE", help="what to train on")
    option("--steps", positive, 100, "the step to stop after")
    option("--batch", positive, 16, "sequences a step, on all ranks together")
    option("--length", positive, 128, "tokens a sequence")
    option("--accumulate", positive, 1, "micro-batches a step")
    option("--lr", _rate, None, "AdamW's rate (default: 3e-3 from random weights, otherwise 2e-5)", "RATE")
    option("--warmup", positive, 10, "steps over which the rate rises")
    option("--clip", _rate, 1.0, "the largest gradient norm", "NORM")
    option("--seed", int, 0, "of the weights and the order of the text")
    option("--layers", positive, 2, "of a model with random weights")
    option("--train-last", positive, None, "freeze all but the last N layers")
    option("--ep", positive, None, "ranks that share one set of experts (default: all)")
    parser.add_argument("--fsdp", action="store_true", help="shard with FSDP2, not DDP")
    parser.add_argument("--recompute", action="store_true", help="checkpoint each layer's activations")
    option("--log-every", positive, 10, "steps between reports")
    option("--checkpoint", Path, None, "where to save", "FOLDER")
    option("--save-every", positive, None, "steps between checkpoints; the last step is always saved (default: 100)")
    parser.add_argument("--resume", action="store_true", help="go on from --checkpoint, at any number of ranks")
    option("--export", Path, None, "write a pretrained model back, for plain transformers", "FOLDER")
    balancing = add_placement_arguments(parser)
    balancing.add_argument(
        "--spare-slots",
        type=natural,
        default=0,
        metavar="N",
        help="for replicas, on the --ep ranks together (default: 0)",
    )
    balancing.add_argument(
        "--rebalance-every", type=positive, metavar="N", help="move experts to suit the load of the last N steps"
    )
    add_rank_arguments(parser)


def _rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def main(args: argparse.Namespace) -> int:
    config = load_config(args.config) if is_layer_config(args.config) else None
    if config is None:
        require_model(args.config)
    if args.dtype == "fp16":
        raise ValueError("fp16 training needs loss scaling, which this trainer lacks; use --dtype bf16")
    if args.export and config:
        raise ValueError("--export needs a pretrained model; use --checkpoint for random weights")
    if args.export and any(args.export.glob("model*.safetensors*")):
        raise FileExistsError(f"{args.export} already holds a model; --export to another folder")
    if (args.resume or args.save_every) and not args.checkpoint:
        raise ValueError(f"{'--resume' if args.resume else '--save-every'} needs --checkpoint")
    destinations.require_folder("--checkpoint", args.checkpoint)
    destinations.require_folder("--export", args.export)
    destinations.require_file("--record-load", args.record_load, args.placement, args.text)
    if args.checkpoint and not args.resume and (args.checkpoint / folder.MANIFEST).exists():
        raise FileExistsError(f"{args.checkpoint} holds a checkpoint; pass --resume, or name another folder")
    if args.placement and args.spare_slots:
        raise ValueError("--placement fixes the number of slots; leave out --spare-slots")
    if args.fsdp and (args.placement or args.spare_slots or args.rebalance_every):
        raise ValueError("FSDP2 keeps experts in contiguous blocks; leave out --fsdp to balance them")
    if not args.placement and (args.spare_slots or args.rebalance_every):
        args.placement = functools.partial(Placement.contiguous, spare_slots=args.spare_slots)
    args.lr, args.save_every = args.lr or (3e-3 if config else 2e-5), args.save_every or 100
    return ranks.run_on_ranks(functools.partial(train, config, read_text(args.text), args), args)
