"""What packing a model's experts does to its perplexity on each of some text files."""

import argparse
import functools
from pathlib import Path

import torch
from transformers import AutoTokenizer

from ep_moe import simulate
from ep_moe.cli.run import DEFAULT_MODEL
from ep_moe.formats import FORMATS
from ep_moe.integrations.transformers import from_pretrained


@torch.no_grad()
def perplexities(
    name: str, texts: list[torch.Tensor], quantize: str | None, group: torch.distributed.ProcessGroup
) -> list[float]:
    # Many CPUs are very slow in bf16. fp32 holds the same weights.
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = from_pretrained(name, group, quantize=quantize, dtype=dtype).to(device)
    values = []
    for sequences in texts:
        losses = [model(tokens, labels=tokens).loss for tokens in sequences.to(device).split(1)]
        values.append(float(torch.stack(losses).mean().exp()))
    return values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--sequences", type=int, default=4, help="of 1,024 tokens")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    texts = []
    for path in args.texts:
        tokens = tokenizer(path.read_text(), verbose=False).input_ids
        texts.append(torch.tensor(tokens[: args.sequences * 1024]).view(args.sequences, 1024))
    for quantize in (None, *FORMATS):
        (values,) = simulate(functools.partial(perplexities, args.model, texts, quantize), 1)
        print(f"{quantize or 'as stored'}:", *(f"{value:.3f}" for value in values), flush=True)


if __name__ == "__main__":
    main()
