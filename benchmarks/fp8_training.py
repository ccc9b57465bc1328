"""`precision="fp8"` beside bf16: one rank's experts by device time, and the held-out loss of a small language model.

The model reads the bytes of Python's own standard library, so it needs no download. A last run leaves the
experts untrained, which shows how much of the loss depends on their gradients.
"""

import argparse
import functools
import statistics
import sysconfig
from pathlib import Path

import torch
from measure import SHAPES as WHOLE_LAYERS
from measure import Shape, device_ms, random_inputs
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from ep_moe import MoE, MoEConfig, fused_experts
from ep_moe.config import Precision

SHAPES = {
    # One rank of eight with 8,192 tokens a rank: its 65,536 assignments, on about as many rows as reach it.
    "qwen3-235b": Shape(32768, 4096, 1536, 16, 2),
    "deepseek-v3": Shape(32768, 7168, 2048, 32, 2),
    **{name: WHOLE_LAYERS[name] for name in ("mixtral", "granite", "qwen3-30b")},
    "qwen3-30b, 4,096 tokens": WHOLE_LAYERS["qwen3-30b"]._replace(tokens=4096),
}
PRECISIONS: tuple[Precision, ...] = "full", "fp8"
LENGTH, CONTEXT, HEAD, REPORTS = 256, 4, 64, 10


def report_speed(name: str) -> None:
    inputs, _ = random_inputs(SHAPES[name])
    leaves, grad = [tensor for tensor in inputs if tensor.requires_grad], inputs.x.detach().flip(0)
    kept, peaks = [], []

    def step(precision: Precision) -> object:
        return torch.autograd.grad(fused_experts(*inputs, precision=precision), leaves, grad)

    for precision in PRECISIONS:
        step(precision)
        before, x = torch.cuda.memory_allocated(), inputs.x.clone()  # which only the backward may keep alive
        out = fused_experts(x, *inputs[1:], precision=precision)
        del x
        kept.append((torch.cuda.memory_allocated() - before - out.nbytes) >> 20)
        del out
        torch.cuda.reset_peak_memory_stats()
        step(precision)
        peaks.append((torch.cuda.max_memory_allocated() - before) >> 20)
    rounds = [[device_ms(functools.partial(step, precision), rounds=1) for precision in PRECISIONS] for _ in range(7)]
    full, fp8 = map(statistics.median, zip(*rounds, strict=True))
    memory = f"keeping {kept[1]} / {kept[0]} MiB, with a peak of {peaks[1]} / {peaks[0]}"
    print(f"{name}: {full / fp8:.3f} times as fast ({fp8:.2f} / {full:.2f} ms), {memory}")


class Block(nn.Module):
    def __init__(self, width: int, precision: Precision) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.moe = MoE(MoEConfig(width, width, num_experts=8, top_k=2, precision=precision))
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(2, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        x = x + self.out(scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        out, routing = self.moe(self.norms[1](x), return_routing=True)
        return x + out, 0.01 * routing.balance_loss()


class Model(nn.Module):
    def __init__(self, width: int, layers: int, precision: Precision) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        # With position embeddings instead, a short run learns only pairs of bytes, for which it needs no experts.
        self.context = nn.Conv1d(width, width, CONTEXT, padding=CONTEXT - 1, groups=width)
        self.blocks = nn.ModuleList(Block(width, precision) for _ in range(layers))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 256))

    def forward(self, text: Tensor) -> tuple[Tensor, Tensor]:
        """The loss of predicting each next byte, and the routers' own."""
        x, balance = self.context(self.embedding(text).mT).mT[:, :LENGTH], []
        with torch.autocast(text.device.type, torch.bfloat16, enabled=text.is_cuda):
            for block in self.blocks:
                x, loss = block(x)
                balance.append(loss)
            return cross_entropy(self.head(x).flatten(0, 1).float(), text[:, 1:].flatten()), sum(balance)


def held_out_losses(
    sequences: Tensor, precision: Precision, seed: int, args: argparse.Namespace, trains_experts: bool = True
) -> list[float]:
    torch.manual_seed(seed)
    model, curve = Model(args.width, args.layers, precision).to(sequences.device), []
    for block in model.blocks:
        block.moe.experts.requires_grad_(trains_experts)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, args.steps, pct_start=0.1)
    is_held_out = torch.arange(len(sequences)) % 200 == 0
    held_out, training = sequences[is_held_out], sequences[~is_held_out]
    for step, batch in enumerate(torch.randint(len(training), (args.steps, args.batch)), 1):
        sum(model(training[batch].long())).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % (args.steps // REPORTS) == 0:
            curve.append(float(torch.no_grad()(model)(held_out.long())[0]))
    return curve


def report_training(args: argparse.Namespace) -> None:
    text = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    sequences = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, LENGTH + 1, LENGTH + 1).to(args.device)
    ends = {precision: [] for precision in PRECISIONS}
    for seed in range(3):
        for precision in PRECISIONS:
            curve = held_out_losses(sequences, precision, seed, args)
            ends[precision].append(curve[-1])
            print(f"seed {seed}, {precision}:", *(f"{loss:.4f}" for loss in curve), flush=True)
    print(f"fp8 ends at {sum(ends['fp8']) / sum(ends['full']) - 1:+.2%} of the held-out loss")
    control = held_out_losses(sequences, "full", 0, args, trains_experts=False)
    print("seed 0, untrained experts:", *(f"{loss:.4f}" for loss in control))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["speed", "training"], default=["speed", "training"])
    parser.add_argument("--device", default="cuda", help="for the training; on a CPU, the baseline is fp32")
    for flag, default in (("--steps", 400), ("--batch", 64), ("--width", 512), ("--layers", 4)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--lr", type=float, default=1e-3, help="at its peak")
    args = parser.parse_args()
    for name in SHAPES if "speed" in args.parts else ():
        report_speed(name)
    if "training" in args.parts:
        report_training(args)
