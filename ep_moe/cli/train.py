"""Train on text or chats: a small transformer around a layer config, or a pretrained MoE model or its adapter."""

import argparse
import dataclasses
import functools
import importlib.util
import logging
import math
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from ep_moe.cli import destinations, limits, ranks
from ep_moe.cli.configs.config_file import is_layer_config, load_config, named_configs
from ep_moe.cli.corpus import read_corpus
from ep_moe.cli.data.records import parse_columns
from ep_moe.cli.options import (
    add_expert_arguments,
    add_placement_arguments,
    add_rank_arguments,
    expert_options,
    natural,
    positive,
)
from ep_moe.cli.pretrained import load_tokenizer, require_model
from ep_moe.cli.train_loop import Job, train
from ep_moe.cli.training import resuming
from ep_moe.cli.training.batches import Examples, Windows
from ep_moe.cli.training.stopping import StopRequest
from ep_moe.config import MoEConfig
from ep_moe.formats import FORMATS
from ep_moe.layout.placement import Placement
from ep_moe.support import require_compatible


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def option(flag: str, kind: Callable[[str], object], default: object, meaning: str, metavar: str = "N") -> None:
        meaning += "" if default is None else f" (default: {default})"
        parser.add_argument(flag, type=kind, default=default, help=meaning, metavar=metavar)

    parser.add_argument(
        "config",
        metavar="CONFIG",
        help="a pretrained model's name or folder; or for random weights a TOML file, a model's config.json, "
        f"or one of: {', '.join(named_configs())}",
    )
    parser.add_argument(
        "--text",
        type=Path,
        action="append",
        required=True,
        metavar="PATH",
        help="plain text, JSON, JSONL, CSV, TSV or Parquet, or a folder of them; may be gzipped, and repeated",
    )
    option("--columns", parse_columns, None, "where the records' fields are, as in prompt=q,response=a", "FIELD=COLUMN")
    parser.add_argument("--learn-prompts", action="store_true", help="learn every token, and not only the replies")
    option("--steps", positive, 100, "the step to stop after")
    option("--batch", positive, 16, "sequences a step, on all ranks together")
    option("--length", positive, None, "tokens a sequence (default: 128, or at most 512 with --lora)")
    option("--accumulate", positive, 1, "micro-batches a step")
    option(
        "--lr",
        _rate,
        None,
        "AdamW's rate (default: 3e-3 from random weights, 2e-4 with --lora, otherwise 2e-5)",
        "RATE",
    )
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
    option(
        "--save-every",
        positive,
        None,
        "steps between checkpoints; also the last step, SIGTERM and Ctrl-C (default: 100)",
    )
    parser.add_argument(
        "--resume", action="store_true", help="go on from --checkpoint if it holds one, at any number of ranks"
    )
    option("--export", Path, None, "write a pretrained model or its adapter, for plain transformers", "FOLDER")
    adapter = parser.add_argument_group("LoRA")
    adapter.add_argument("--lora", type=positive, metavar="R", help="train only an adapter of this rank")
    adapter.add_argument("--quantize", type=str.lower, choices=list(FORMATS), help="pack the frozen experts")
    adapter.add_argument("--eval-every", type=positive, metavar="N", help="steps between held-out losses (default: 50)")
    add_expert_arguments(parser)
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
    config = load_config(args.config) if is_layer_config(args.config) else require_model(args.config)
    is_pretrained = not isinstance(config, MoEConfig)
    _require_agreeing_options(args, is_pretrained)
    _require_destinations(args)
    if isinstance(config, MoEConfig):
        config = dataclasses.replace(config, **expert_options(args))
    if not args.placement and (args.spare_slots or args.rebalance_every):
        args.placement = functools.partial(Placement.contiguous, spare_slots=args.spare_slots)
    args.lr = args.lr or (2e-4 if args.lora else 2e-5 if is_pretrained else 3e-3)
    args.length = args.length or (512 if args.lora else 128)
    args.save_every = args.save_every or 100
    args.eval_every = args.eval_every or 50
    limits.require_step_size(args)

    saved = resuming.require_start(args.checkpoint, args.resume) if args.checkpoint else None
    version = resuming.data_version(saved)
    if saved and isinstance(config, MoEConfig):
        config = resuming.with_saved_defaults(config, saved)
    if version == 1:
        _continue_version_1(args)
    tokenizer = load_tokenizer(args.config) if is_pretrained else None
    corpus = read_corpus(args.text, tokenizer, not args.learn_prompts, args.columns, version)
    batches = Examples(corpus, args) if args.lora else Windows(corpus, args)
    job = Job(config, tokenizer, corpus, batches, StopRequest())
    keeps_something = args.checkpoint or args.record_load or is_pretrained
    with job.stop.listening() if keeps_something else nullcontext():
        return ranks.run_on_ranks(functools.partial(train, job, args), args)


def _continue_version_1(args: argparse.Namespace) -> None:
    if args.columns:
        raise ValueError(f"--resume would alter the run in {args.checkpoint}: it was started without --columns")
    args.learn_prompts = args.learn_prompts or not args.lora
    logging.getLogger("ep_moe").warning(
        "%s has version 1 of the data, so this run goes on learning the tokens that it started with. "
        "Only a new run learns exactly the replies of chats.",
        args.checkpoint,
    )


def _require_agreeing_options(args: argparse.Namespace, is_pretrained: bool) -> None:
    if args.dtype == "fp16":
        raise ValueError("fp16 training needs loss scaling, which this trainer lacks; use --dtype bf16")
    if args.export and not is_pretrained:
        raise ValueError("--export needs a pretrained model; use --checkpoint for random weights")
    if (args.resume or args.save_every) and not args.checkpoint:
        raise ValueError(f"{'--resume' if args.resume else '--save-every'} needs --checkpoint")
    if args.lora and not is_pretrained:
        raise ValueError("--lora needs a pretrained model")
    require_compatible(
        fp8=args.precision == "fp8", lora=bool(args.lora), invariant=args.invariant, fp8_dispatch=args.fp8
    )
    if args.lora and not importlib.util.find_spec("peft"):
        raise ModuleNotFoundError("--lora needs PEFT: pip install peft", name="peft")
    if args.lora and args.train_last:
        raise ValueError("--lora trains an adapter in every layer; leave out --train-last")
    if (args.quantize or args.eval_every) and not args.lora:
        raise ValueError(f"{'--quantize' if args.quantize else '--eval-every'} needs --lora")
    if args.placement and args.spare_slots:
        raise ValueError("--placement fixes the number of slots; leave out --spare-slots")
    if args.fsdp and (args.placement or args.spare_slots or args.rebalance_every):
        raise ValueError("FSDP2 keeps experts in contiguous blocks; leave out --fsdp to balance them")


def _require_destinations(args: argparse.Namespace) -> None:
    destinations.require_folder("--checkpoint", args.checkpoint)
    destinations.require_folder("--export", args.export)
    destinations.require_file("--record-load", args.record_load, args.placement, *args.text)
    if args.export and not args.resume:  # A resumed run may find its own export there.
        from ep_moe.integrations.transformers.exporting.staging import require_no_model

        require_no_model(args.export)
