"""What packing a model's experts does to its perplexity on a text file."""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer

from ep_moe import simulate
from ep_moe.cli.run import DEFAULT_MODEL
from ep_moe.formats import FORMATS
from ep_moe.integrations.transformers import from_pretrained


@torch.no_grad()
def perplexity(
    name: str, sequences: torch.Tensor, quantize: str | None, group: torch.distributed.ProcessGroup
) -> float:
    # Many CPUs are very slow in bf16. fp32 holds the same weights.
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = from_pretrained(name, group, quantize=quantize, dtype=dtype).to(device)
    return float(
        torch.stack([model(tokens, labels=tokens).loss for tokens in sequences.to(device).split(1)]).mean().exp()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--sequences", type=int, default=4, help="of 1,024 tokens")
    args = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text(), verbose=False).input_ids
    sequences = torch.tensor(tokens[: args.sequences * 1024]).view(args.sequences, 1024)
    for quantize in (None, *FORMATS):
        (value,) = simulate(lambda group, quantize=quantize: perplexity(args.model, sequences, quantize, group), 1)
        print(f"{quantize or 'as stored'}: {value:.3f}", flush=True)


if __name__ == "__main__":
    main()
