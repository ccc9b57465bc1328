"""The flags that several verbs share."""

import argparse
from pathlib import Path
from typing import Any, get_args

import torch

from ep_moe.config import EXACT_KINDS, FIXED_KINDS, Borrow, MoEConfig, Precision, TransportConfig, WaveCount

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_BORROW: dict[str, Borrow] = {"auto": "auto", "true": True, "false": False}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def wave_count(text: str) -> WaveCount:
    return "auto" if text.lower() == "auto" else positive(text)


def add_expert_arguments(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("experts")
    flags.add_argument(
        "--precision",
        type=str.lower,
        choices=get_args(Precision),
        help="fp8 runs the experts' GEMMs in fp8 (default: full, which is --dtype)",
    )
    flags.add_argument(
        "--invariant",
        action="store_true",
        help="give the experts' outputs the same bits in any batch and on any number of ranks",
    )


def expert_options(args: argparse.Namespace) -> dict[str, Any]:
    """The flags of `add_expert_arguments` that were given, as keywords of `from_pretrained` and of `MoEConfig`."""
    options = {"precision": args.precision, "invariant": args.invariant}
    return {name: value for name, value in options.items() if value}


def add_placement_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    flags = parser.add_argument_group("load balancing")
    flags.add_argument("--record-load", type=Path, metavar="FILE", help="write each expert's load, for ep-moe balance")
    flags.add_argument("--placement", type=Path, metavar="FILE", help="where the experts go, from ep-moe balance")
    return flags


def add_rank_arguments(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("ranks and devices")
    flags.add_argument(
        "--ranks", type=positive, metavar="N", help="simulate N ranks in this process (default: torchrun's, or 1)"
    )
    flags.add_argument("--device", type=str.lower, choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    flags.add_argument("--dtype", type=str.lower, choices=list(DTYPES), help="default: bf16 on a GPU, fp32 on a CPU")
    flags.add_argument(
        "--backend", type=str.lower, choices=["auto", "torch", "triton"], default="auto", help="the kernels to use"
    )
    flags.add_argument(
        "--share-gpu", action="store_true", help="let several NCCL ranks use one GPU; for debugging, not speed"
    )
    flags.add_argument(
        "--timeout",
        type=positive,
        metavar="SECONDS",
        help="how long a rank waits for the others (default: 600)",
    )
    _add_transport_arguments(parser)


def _add_transport_arguments(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("transport", "These override a config's [transport] table.")
    flags.add_argument(
        "--transport",
        dest="kind",
        type=lambda text: text.lower().replace("-", "_"),
        choices=[*EXACT_KINDS, *FIXED_KINDS],
        help="how tokens travel between ranks (default: auto; run decodes with one that has no host sync)",
    )
    flags.add_argument(
        "--max-tokens",
        type=positive,
        metavar="N",
        help="the most tokens a rank passes at once (default: what it needs)",
    )
    flags.add_argument(
        "--chunks", type=positive, metavar="N", help="run each call in N parts, to bound memory (default: 1)"
    )
    flags.add_argument(
        "--waves", type=wave_count, metavar="N", help="overlap the transfers with N groups of experts (default: auto)"
    )
    flags.add_argument(
        "--max-imbalance",
        type=float,
        metavar="RATIO",
        help="static and peer_memory keep room for this multiple of an even load (default: for the worst routing)",
    )
    flags.add_argument(
        "--borrow",
        nargs="?",
        const="true",
        type=str.lower,
        choices=list(_BORROW),
        help="let idle ranks run the busiest experts: where it pays, whenever it evens the load, never (default: auto)",
    )
    flags.add_argument("--fp8-dispatch", dest="fp8", action="store_true", help="send tokens in fp8")


def choose_transport(args: argparse.Namespace, config: MoEConfig | None, tokens: int) -> TransportConfig:
    """The flags, or else the config's settings. `tokens` is the most that a rank of this job will pass at once."""
    base = TransportConfig() if config is None else config.transport
    return TransportConfig(
        kind=args.kind or base.kind,
        max_tokens=args.max_tokens or base.max_tokens or tokens,
        chunks=args.chunks or base.chunks,
        fp8=args.fp8 or base.fp8,
        timeout=args.timeout or base.timeout,
        waves=args.waves or base.waves,
        max_imbalance=base.max_imbalance if args.max_imbalance is None else args.max_imbalance,
        borrow=_BORROW.get(args.borrow, base.borrow),
    )
