"""The speed of other families' experts, forward and backward, beside that of SwiGLU experts of the same widths."""

import argparse
import functools
import statistics

import torch
from measure import Shape, device_ms, random_inputs, wall_ms

from ep_moe import GeGLU, PostClampSwiGLU, ReLU2, SiTU, SwiGLU, fused_experts
from ep_moe.activation import FusedActivation

ROUNDS = 3
FAMILIES = {
    "gemma-4-26b": (Shape(16384, 2816, 704, 128, 8), GeGLU("tanh")),
    "nemotron-3-30b": (Shape(16384, 2688, 1856, 128, 6), ReLU2()),
    "situ": (Shape(16384, 2048, 768, 128, 8), SiTU()),
    "post-clamp": (Shape(16384, 2048, 768, 128, 8), PostClampSwiGLU(7.0)),
}


def training_step(shape: Shape, activation: FusedActivation) -> functools.partial:
    inputs, _ = random_inputs(shape)
    w13 = inputs.w13[:, : activation.parts * shape.intermediate].detach().contiguous().requires_grad_()
    inputs = inputs._replace(w13=w13)

    def step(grad: torch.Tensor) -> object:
        out = fused_experts(*inputs, activation=activation)
        return torch.autograd.grad(out, (inputs.x, inputs.w13, inputs.w2, inputs.weights), grad)

    return functools.partial(step, torch.randn_like(inputs.x))


def teraflops(shape: Shape, activation: FusedActivation, ms: float) -> float:
    """Each matrix takes part in three GEMMs."""
    multiplications = 3 * (activation.parts + 1) * shape.tokens * shape.top_k * shape.hidden * shape.intermediate
    return 2 * multiplications / ms / 1e9


def report(name: str) -> None:
    shape, activation = FAMILIES[name]
    steps = {each: training_step(shape, each) for each in (SwiGLU(), activation)}
    for clock in (wall_ms, device_ms):
        rounds = [[teraflops(shape, each, clock(step)) for each, step in steps.items()] for _ in range(ROUNDS)]
        swiglu, own = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}, by {clock.__name__}: {own:.0f} TFLOP/s, {own / swiglu:.1%} of SwiGLU's", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    for family in parser.parse_args().families:
        report(family)
