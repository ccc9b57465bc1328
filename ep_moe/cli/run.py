"""Generate text with a pretrained MoE model whose experts are spread over the ranks."""

import argparse
import functools
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ep_moe.cli import ranks, report
from ep_moe.cli.options import add_placement_arguments, add_rank_arguments, choose_transport, positive
from ep_moe.cli.pretrained import require_model
from ep_moe.cli.ranks import Rank
from ep_moe.files import read_text
from ep_moe.layer.shard import expert_parameters
from ep_moe.training.load import LoadMeter, write_record
from ep_moe.transport.base import Traffic

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_DEFAULT_PROMPTS = ["What is the capital of France?", "Explain a mixture-of-experts model in one sentence."]


class _Outcome(NamedTuple):
    answers: list[str]
    new_tokens: int
    slots: range  # of the first layer
    expert_bytes: int
    traffic: Traffic


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?",
        default=DEFAULT_MODEL,
        help=f"a Hugging Face name or a folder (default: {DEFAULT_MODEL})",
    )
    parser.add_argument(
        "--prompt",
        type=_typed_text,
        action="append",
        default=[],
        help="repeat it for several; the ranks take them in turn",
    )
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="a text file with one prompt a line")
    parser.add_argument(
        "--max-new-tokens", type=positive, default=64, metavar="N", help="for each prompt (default: 64)"
    )
    parser.add_argument(
        "--raw", action="store_true", help="continue the prompts as they are, without the chat template"
    )
    parser.add_argument(
        "--quantize", type=str.lower, choices=["fp8", "mxfp4"], help="pack the experts of a model that is not quantized"
    )
    add_placement_arguments(parser)
    add_rank_arguments(parser)


def main(args: argparse.Namespace) -> int:
    if not all(prompt.strip() for prompt in args.prompt):
        raise ValueError("a --prompt is empty")
    prompts = args.prompt + (_read_prompts(args.prompts) if args.prompts else [])
    require_model(args.model)
    return ranks.run_on_ranks(functools.partial(_run, prompts or _DEFAULT_PROMPTS, args), args)


def _typed_text(argument: str) -> str:
    """Under an ASCII locale, Python keeps the bytes of other letters as surrogates."""
    return argument.encode(errors="surrogateescape").decode(errors="replace")


def _read_prompts(path: Path) -> list[str]:
    prompts = [line.strip() for line in read_text(path).split("\n") if line.strip()]
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    return prompts


def _run(prompts: list[str], args: argparse.Namespace, rank: Rank) -> int:
    import transformers

    from ep_moe.integrations.transformers import from_pretrained

    if rank.is_first:
        print(f"Loading {args.model} on {rank.setting}", file=sys.stderr, flush=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="left", trust_remote_code=False)
    mine = prompts[rank.group.rank() :: rank.group.size()]
    batch = _tokenize(tokenizer, mine, args.raw)
    transport = choose_transport(args, None, max(rank.gather(batch["input_ids"].numel())))
    model = from_pretrained(
        args.model, rank.group, transport=transport, placement=args.placement, quantize=args.quantize,
        backend=args.backend, dtype=rank.dtype,
    ).to(rank.device)  # fmt: skip
    meter = LoadMeter(model) if args.record_load else None
    dist.barrier(rank.group)

    start = time.perf_counter()
    answers, new_tokens = _generate(model, tokenizer, batch, len(mine), args, rank)
    seconds = time.perf_counter() - start

    experts = expert_parameters(model)
    transports, expert_bytes = list(dict.fromkeys(experts.values())), sum(weight.nbytes for weight in experts)
    traffic = sum((transport.traffic for transport in transports), Traffic())
    slots = transports[0].slots.on(rank.group.rank())
    outcomes = rank.gather(_Outcome(answers, new_tokens, slots, expert_bytes, traffic))
    loads = meter and meter.take(rank.group)
    if rank.is_first:
        _print_report(prompts, outcomes, seconds, placed=args.placement is not None)
        if loads:
            write_record(args.record_load, loads)
    return 0


def _tokenize(tokenizer: Any, prompts: list[str], raw: bool) -> Any:
    chat = bool(prompts and tokenizer.chat_template and not raw)
    if chat:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # A rank with no prompt, like one that has finished, keeps stepping so that its experts serve the others.
    return tokenizer(
        prompts or ["idle"], padding=True, add_special_tokens=not chat, return_token_type_ids=False, return_tensors="pt"
    )


def _generate(
    model: Any, tokenizer: Any, batch: Any, prompts: int, args: argparse.Namespace, rank: Rank
) -> tuple[list[str], int]:
    """The greedy answers to this rank's prompts, and how many tokens they have."""
    from tqdm import tqdm

    with tqdm(
        desc="Generating", total=args.max_new_tokens, unit=" steps", disable=not rank.is_first, leave=False
    ) as progress:
        model.register_forward_hook(lambda *_: progress.update() and None)
        sequences = model.generate(
            **batch.to(rank.device), max_new_tokens=args.max_new_tokens if prompts else 1, do_sample=False,
            synced_gpus=True, pad_token_id=tokenizer.pad_token_id,
        )  # fmt: skip
    new = sequences[:prompts, batch["input_ids"].shape[1] :].cpu()
    stops = model.generation_config.eos_token_id
    is_stop = torch.isin(new, torch.tensor([] if stops is None else stops))
    is_padding = is_stop.cumsum(1) > is_stop
    answers = [
        tokenizer.decode(row[~padding], skip_special_tokens=True) for row, padding in zip(new, is_padding, strict=True)
    ]
    return answers, int((~is_padding).sum())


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
    print(
        "\n"
        + report.table(
            ["rank", "experts", "expert memory", "new tokens", "assignments", "rows sent", "to other ranks"], rows
        )
    )
    total = sum(outcome.new_tokens for outcome in outcomes)
    print(f"\n{total} tokens in {seconds:.1f} s, prompts included: {total / seconds:.1f} tokens/s", flush=True)
