"""Does the speed hold away from the compared cases? Other token counts, routing and weight forms; host costs."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import numpy
import torch
from measure import SHAPES, Inputs, Shape, median_ms, random_inputs

from ep_moe import MoE, MoEConfig, SwiGLU, fused_experts

GPT_OSS = Shape(16384, 2880, 2880, 32, 4)
FORMS = ("plain", "fp16", "paired", "transposed", "gpt-oss")


def rates(shape: Shape, inputs: Inputs, **options: Any) -> str:
    """Forward and training rates. A pair of weights counts as two leaves."""
    tensors = [t for item in (*inputs, *options.values()) for t in (item if isinstance(item, tuple) else [item])]
    leaves, grad = [t for t in tensors if getattr(t, "requires_grad", False)], torch.randn_like(inputs.x)
    with torch.no_grad():
        forward = median_ms(lambda: fused_experts(*inputs, **options), 100)
    train = median_ms(lambda: torch.autograd.grad(fused_experts(*inputs, **options), leaves, grad), 200)
    rows, weight_bytes = shape.tokens * shape.top_k, 6 * shape.experts * shape.hidden * shape.intermediate
    gigaflop = 6 * rows * shape.hidden * shape.intermediate / 1e9
    return (
        f"forward {forward:.3f} ms, {1e6 * forward / rows:.1f} ns a row, {gigaflop / forward:.0f} TFLOP/s, "
        f"{weight_bytes / forward / 1e9:.2f} TB/s of weights; "
        f"train {train:.3f} ms, {1e6 * train / rows:.1f} ns a row, {3 * gigaflop / train:.0f} TFLOP/s"
    )


def token_count(name: str, tokens: int) -> str:
    shape = SHAPES[name]._replace(tokens=tokens)
    return rates(shape, random_inputs(shape)[0])


def skew(trace: str | None) -> str:
    """Granite's shape under the most lopsided layer of a trace, or with no trace under Zipf's law."""
    shape = SHAPES["granite"]
    inputs, logits = random_inputs(shape)
    if trace is None:
        ids = torch.multinomial(1 / torch.arange(1, shape.experts + 1).expand_as(logits).cuda(), shape.top_k)
    else:
        layers = torch.cat([torch.from_numpy(part) for part in numpy.load(trace).values()], dim=1).long().cuda()
        ids = max(layers, key=lambda ids: ids.flatten().bincount().max())[: shape.tokens]
    load = ids.flatten().bincount(minlength=shape.experts).float()
    return f"busiest expert {load.max() / load.mean():.1f} times the mean; {rates(shape, inputs._replace(ids=ids))}"


def form(name: str) -> str:
    shape = GPT_OSS if name == "gpt-oss" else SHAPES["qwen3-30b"]
    inputs, options = random_inputs(shape, torch.float16 if name == "fp16" else torch.bfloat16)[0], {}
    if name == "paired":
        inputs = inputs._replace(w13=tuple(part.detach().clone().requires_grad_() for part in inputs.w13.chunk(2, 1)))
    if name in ("transposed", "gpt-oss"):
        w13, w2 = (w.detach().mT.contiguous().mT.requires_grad_() for w in (inputs.w13, inputs.w2))
        inputs = inputs._replace(w13=w13, w2=w2)
    if name == "gpt-oss":
        b13, b2 = (w.detach()[:, :, 0].clone().requires_grad_() for w in (inputs.w13, inputs.w2))
        options = dict(activation=SwiGLU(1.702, 7.0, 1.0), interleaved=True, b13=b13, b2=b2)
    return rates(shape, inputs, **options)


@torch.no_grad()
def whole_layer() -> str:
    tokens, *sizes = SHAPES["qwen3-30b"]
    layer = MoE(MoEConfig(*sizes), device="cuda", dtype=torch.bfloat16)
    x = torch.randn(tokens, sizes[0], device="cuda", dtype=torch.bfloat16)
    inputs = x, layer.experts.w13, layer.experts.w2, *layer.router(x)[:2]
    rounds = [(median_ms(lambda: layer(x)), median_ms(lambda: fused_experts(*inputs))) for _ in range(3)]
    whole, alone = map(median, zip(*rounds, strict=True))
    return f"{whole:.3f} ms, its experts alone {alone:.3f} ms, {whole / alone - 1:+.1%}"


@torch.no_grad()
def host_time() -> str:
    inputs, spans = random_inputs(SHAPES["qwen3-30b"])[0], []
    for _ in range(100):  # too few to fill the launch queue, so that the host never waits
        start = time.perf_counter()
        fused_experts(*inputs)
        spans.append(time.perf_counter() - start)
    return f"{1e6 * median(spans):.0f} µs an eager forward"


def first_step() -> str:
    inputs, start = random_inputs(SHAPES["qwen3-30b"])[0], time.perf_counter()
    fused_experts(*inputs).sum().backward()
    torch.cuda.synchronize()
    return f"{time.perf_counter() - start:.1f} s"


def cases(trace: str | None) -> Iterator[tuple[str, Callable[[], str]]]:
    for name in ("granite", "qwen3-30b"):
        for tokens in (512, 2048, 16384, 163840):
            yield f"{name}, {tokens} tokens", lambda name=name, tokens=tokens: token_count(name, tokens)
    yield "granite, skewed", lambda: skew(trace)
    yield from ((f"{name} form", lambda name=name: form(name)) for name in FORMS)
    yield from (("whole layer", whole_layer), ("host time", host_time))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", help="an .npz of Granite's expert ids, as arrays [layers, tokens, 8]")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    args = parser.parse_args()
    everything = dict(cases(args.trace))
    if args.only:
        return print(f"{args.only}: {(everything | {'cold first step': first_step})[args.only]()}", flush=True)

    def apart(name: str, **options: Any) -> None:
        subprocess.run([sys.executable, __file__, "--only", name], check=True, **options)

    with tempfile.TemporaryDirectory() as empty:
        apart("cold first step", env=dict(os.environ, TRITON_CACHE_DIR=empty))
    with ThreadPoolExecutor(12) as pool:  # only to fill the compiler's cache
        distinct = [name for name in everything if not name.endswith(("163840 tokens", "skewed", "time", "plain form"))]
        list(pool.map(lambda name: apart(name, stdout=subprocess.DEVNULL), distinct))
    for name, run in everything.items():
        print(f"{name}: {run()}", flush=True)


if __name__ == "__main__":
    main()
