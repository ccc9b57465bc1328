"""Time the forward and backward of qwen3-30b's experts under a LoRA adapter, beside Unsloth and Axolotl.

All get the same weights. Each runs in a process of its own, since the peers patch transformers and PEFT.
"""

import argparse
import functools
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from lora_peers import CONTENDERS, RANK, SCALE, Layer, Projection
from measure import SHAPES, Shape, kernel_spans, peak_mib, wall_ms
from torch import Tensor, nn

from ep_moe.cli import report
from ep_moe.formats import FORMATS
from ep_moe.reference import relative_error

TOLERANCE = 0.03  # A contender whose error is larger has computed something else.
_TINY = Shape(32, 128, 64, 4, 2)
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Figures(NamedTuple):
    error: float  # The largest among the output's and the gradients'.
    wall_ms: float = float("nan")
    device_ms: float = float("nan")
    peak_mib: float = float("nan")


def random_projection(base: str, experts: int, rows: int, columns: int) -> Projection:
    normal = functools.partial(torch.randn, device=_DEVICE, dtype=torch.bfloat16)
    weight = normal(experts, rows, columns) * columns**-0.5
    a = nn.Parameter(0.02 * normal(experts * RANK, columns))
    b = nn.Parameter(0.02 * normal(rows, RANK * experts))
    return Projection(weight if base == "bf16" else FORMATS[base].quantize(weight), a, b)


def in_fp32(projections: Sequence[Projection], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """A loop over the experts, with each adapter merged into its decoded base."""

    def matrix(projection: Projection, expert: int) -> Tensor:
        base = projection.base[expert : expert + 1]
        a, b = (factor[expert].float() for factor in projection.factors())
        return (base.float() if isinstance(base, Tensor) else base.decode())[0] + SCALE * b @ a

    rows = x.float()
    out = torch.zeros_like(rows)
    for expert in range(len(projections[0].base)):
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        gate, up = (rows[tokens] @ matrix(projections[0], expert).T).chunk(2, 1)
        result = (nn.functional.silu(gate) * up) @ matrix(projections[1], expert).T
        out.index_add_(0, tokens, result * weights[tokens, choices, None])
    return out


def measure(layer: Layer, projections: Sequence[Projection], shape: Shape) -> Figures:
    x, grad = torch.randn(2, shape.tokens, shape.hidden, device=_DEVICE, dtype=torch.bfloat16)
    scores, ids = torch.randn(shape.tokens, shape.experts, device=_DEVICE).topk(shape.top_k)
    weights = scores.softmax(-1).bfloat16()
    factors = [factor for projection in projections for factor in (projection.a, projection.b)]
    leaves = [x.requires_grad_(), weights.requires_grad_(), *factors]

    def step(forward: Layer = layer) -> tuple[Tensor, ...]:
        out = forward(x, ids, weights)
        return out.detach(), *torch.autograd.grad(out, leaves, grad.to(out.dtype))

    error = max(map(relative_error, step(), step(functools.partial(in_fp32, projections))))
    if _DEVICE == "cpu":
        return Figures(error)
    return Figures(error, wall_ms(step, calls=5), sum(kernel_spans(step)), peak_mib(step))


def run_contender(name: str, base: str, shapes: Sequence[Shape]) -> list[Figures]:
    _, hidden, intermediate, experts, top_k = shapes[0]
    torch.manual_seed(0)
    sides = (2 * intermediate, hidden), (hidden, intermediate)
    projections = [random_projection(base, experts, *each) for each in sides]
    layer = CONTENDERS[name].build(projections, top_k)
    return [measure(layer, projections, shape) for shape in shapes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--bases", nargs="+", choices=CONTENDERS["ep_moe"].bases, default=CONTENDERS["ep_moe"].bases)
    parser.add_argument("--tokens", nargs="+", type=int, default=[2048, 16384])
    parser.add_argument("--tiny", action="store_true", help="take small experts; a CPU only checks the results")
    args = parser.parse_args()
    shapes = [_TINY] if args.tiny else [SHAPES["qwen3-30b"]._replace(tokens=tokens) for tokens in args.tokens]
    entries = [(name, base) for base in args.bases for name in args.contenders if base in CONTENDERS[name].bases]
    rows = []
    for name, base in entries:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            outcome = process.submit(run_contender, name, base, shapes)
        if outcome.exception() is not None:
            print(f"{name} failed on {base}: {outcome.exception()!r}", flush=True)
            continue
        for shape, figures in zip(shapes, outcome.result(), strict=True):
            times = f"{figures.wall_ms:.2f}", f"{figures.device_ms:.2f}"
            error = f"{figures.error:.4f}" + ("" if figures.error < TOLERANCE else ", which is wrong")
            rows.append([name, base, shape.tokens, *times, f"{figures.peak_mib:.0f}", error])
    print(report.table(["", "base", "tokens", "wall ms", "device ms", "peak MiB", "error"], rows))


if __name__ == "__main__":
    main()
