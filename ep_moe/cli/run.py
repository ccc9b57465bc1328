"""Generate text with a pretrained MoE model whose experts are spread over the ranks."""

import argparse
import functools
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from ep_moe.cli import destinations, ranks, report
from ep_moe.cli.options import (
    add_expert_arguments,
    add_placement_arguments,
    add_rank_arguments,
    choose_transport,
    expert_options,
    positive,
)
from ep_moe.cli.pretrained import load_tokenizer, require_base
from ep_moe.cli.ranks import Rank
from ep_moe.config import EXACT_KINDS, TransportConfig
from ep_moe.files import read_text
from ep_moe.formats import FORMATS
from ep_moe.layer.model import expert_parameters, expert_shards
from ep_moe.training.load import LoadMeter, write_record
from ep_moe.transport.traffic import Traffic

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_DEFAULT_PROMPTS = ["What is the capital of France?", "Explain a mixture-of-experts model in one sentence."]


class _Outcome(NamedTuple):
    answers: list[str]
    new_tokens: int
    slots: range  # These are the first layer's.
    expert_bytes: int
    traffic: Traffic


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?",
        default=DEFAULT_MODEL,
        help=f"a Hugging Face name, or a model's or an adapter's folder (default: {DEFAULT_MODEL})",
    )
    parser.add_argument(
        "--prompt",
        type=_typed_text,
        action="append",
        default=[],
        help="repeat it for several; the ranks take them in turn",
    )
    parser.add_argument(
        "--prompts", type=Path, action="append", default=[], metavar="FILE", help="a text file with one prompt a line"
    )
    parser.add_argument(
        "--max-new-tokens", type=positive, default=64, metavar="N", help="for each prompt (default: 64)"
    )
    parser.add_argument(
        "--batch-size", type=positive, default=32, metavar="N", help="prompts that a rank runs at once (default: 32)"
    )
    parser.add_argument(
        "--raw", action="store_true", help="continue the prompts as they are, without the chat template"
    )
    parser.add_argument(
        "--quantize", type=str.lower, choices=list(FORMATS), help="pack the experts of a model that is not quantized"
    )
    add_expert_arguments(parser)
    add_placement_arguments(parser)
    add_rank_arguments(parser)


def main(args: argparse.Namespace) -> int:
    if not all(prompt.strip() for prompt in args.prompt):
        raise ValueError("a --prompt is empty")
    prompts = args.prompt + [prompt for path in args.prompts for prompt in _read_prompts(path)]
    destinations.require_file("--record-load", args.record_load, args.placement, *args.prompts)
    base = require_base(args.model)
    # An adapter may have learned a chat template of its own.
    tokenizer = load_tokenizer(args.model if Path(args.model, "tokenizer_config.json").is_file() else base)
    return ranks.run_on_ranks(functools.partial(_run, prompts or _DEFAULT_PROMPTS, tokenizer, args), args)


def _typed_text(argument: str) -> str:
    """Under an ASCII locale, Python keeps the bytes of other letters as surrogates."""
    return argument.encode(errors="surrogateescape").decode(errors="replace")


def _read_prompts(path: Path) -> list[str]:
    prompts = [line.strip() for line in read_text(path).split("\n") if line.strip()]
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    return prompts


def _run(prompts: list[str], tokenizer: Any, args: argparse.Namespace, rank: Rank) -> int:
    from ep_moe.integrations.transformers import from_pretrained

    if rank.is_first:
        print(f"Loading {args.model} on {rank.setting}", file=sys.stderr, flush=True)
    mine = _tokenize(tokenizer, prompts[rank.group.rank() :: rank.group.size()], args.raw)
    most_tokens = min(len(mine), args.batch_size) * max(map(len, mine), default=0)
    transport = choose_transport(args, None, max(1, *rank.gather(most_tokens)))
    model = from_pretrained(
        args.model,
        rank.group,
        transport=transport,
        placement=args.placement,
        quantize=args.quantize,
        backend=args.backend,
        dtype=rank.dtype,
        **expert_options(args),
    ).to(rank.device)
    if rank.device.type == "cuda":
        _warm_up(model, mine, args, rank)
    meter = LoadMeter(model) if args.record_load else None
    sent_before = _traffic(model)
    dist.barrier(rank.group)

    start = time.perf_counter()
    answers = _generate(model, mine, args, "Generating" if rank.is_first else None)
    seconds = time.perf_counter() - start

    experts = expert_parameters(model)
    outcome = _Outcome(
        [tokenizer.decode(answer, skip_special_tokens=True) for answer in answers],
        sum(map(len, answers)),
        next(iter(experts.values())).slots.on(rank.group.rank()),
        sum(weight.nbytes for weight in experts),
        _traffic(model) - sent_before,
    )
    outcomes = rank.gather(outcome)
    loads = None if meter is None else meter.take(rank.group)
    if rank.is_first:
        _print_report(prompts, outcomes, seconds, placed=args.placement is not None)
        if loads:
            write_record(args.record_load, loads)
    return 0


def _tokenize(tokenizer: Any, prompts: list[str], raw: bool) -> list[list[int]]:
    if not prompts:
        return []
    chat = bool(tokenizer.chat_template and not raw)
    if chat:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    return tokenizer(prompts, add_special_tokens=not chat).input_ids


def _warm_up(model: Any, prompts: list[list[int]], args: argparse.Namespace, rank: Rank) -> None:
    """A few steps of the first batch, so that compiling and loading the kernels is not taken for generating."""
    start = time.perf_counter()
    longest = sorted(prompts, key=len)[-args.batch_size :]
    _generate(model, longest, args, "Warming up" if rank.is_first else None, max_time=0.0)
    if rank.is_first:
        print(f"Warmed up in {time.perf_counter() - start:.1f} s", file=sys.stderr, flush=True)


def _generate(
    model: Any, prompts: list[list[int]], args: argparse.Namespace, label: str | None, **options: Any
) -> list[list[int]]:
    """Greedily, with a progress bar if there is a `label` for it."""
    from tqdm import tqdm

    from ep_moe.integrations.transformers import generate

    steps = -(-len(prompts) // args.batch_size) * args.max_new_tokens
    with tqdm(desc=label, total=steps, unit=" steps", disable=label is None, leave=False) as progress:
        return generate(
            model,
            prompts,
            max_new_tokens=args.max_new_tokens,
            batch_size=args.batch_size,
            graph=args.kind not in EXACT_KINDS,
            timeout=args.timeout or TransportConfig.timeout,
            do_sample=False,
            on_step=progress.update,
            **options,
        )


def _traffic(model: Any) -> Traffic:
    transports = {shard.transport for shard in expert_shards(model).values()}
    return sum((transport.traffic for transport in transports if transport), Traffic())


def _print_report(prompts: list[str], outcomes: list[_Outcome], seconds: float, placed: bool) -> None:
    for number, prompt in enumerate(prompts):
        turn, owner = divmod(number, len(outcomes))
        print(f"\n[rank {owner}] {prompt}\n{outcomes[owner].answers[turn].strip()}")
    rows = [
        [
            number,
            f"{len(o.slots)} slots" if placed else f"{o.slots.start}:{o.slots.stop}",
            report.size(o.expert_bytes),
            o.new_tokens,
            o.traffic.assignments,
            o.traffic.rows,
            report.size(o.traffic.bytes),
        ]
        for number, o in enumerate(outcomes)
    ]
    header = ["rank", "experts", "expert memory", "new tokens", "assignments", "rows sent", "to other ranks"]
    shown = len(header) if len(outcomes) > 1 else 4  # One rank alone sends nothing.
    print("\n" + report.table(header[:shown], [row[:shown] for row in rows]))
    total = sum(outcome.new_tokens for outcome in outcomes)
    print(f"\n{total} tokens in {seconds:.1f} s, prompts included: {total / seconds:.1f} tokens/s", flush=True)
