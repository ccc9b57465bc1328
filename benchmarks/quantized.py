"""Time packed experts beside the same experts in bf16, and beside the peers that `fetch_peers.sh` installs.

The peer for NVFP4 and int4 is Marlin, which needs vLLM itself.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton.language as tl
from compare import in_fp32
from marlin import marlin
from measure import SHAPES, Inputs, Shape, graphed, median_ms, random_inputs
from peers import SITE, Call, fastest, halves_swiglu, vllm_kernel, vllm_sort
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ep_moe import Fp8Weight, Int4Weight, Mxfp4Weight, Nvfp4Weight, SwiGLU, fused_experts
from ep_moe.formats import PackedWeight
from ep_moe.reference import relative_error

GPT_OSS = SwiGLU(1.702, 7.0, 1.0)
ROUNDS = 5
QWEN = SHAPES["qwen3-30b"]._replace(tokens=8192)
KIMI = Shape(8192, 7168, 2048, 48, 1)  # One of eight ranks of Kimi-K2 gets one of a token's eight choices.


def vllm_fp8(i: Inputs, _: Tensor) -> Call:
    """The best of several tiles, with TMA and swapped operands as vLLM sets them. Its sort is not timed."""
    kernel = vllm_kernel()

    def rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
        blocks = rows.float().unflatten(1, (-1, 128))
        scales = blocks.abs().amax(2).clamp(min=1e-4) / 448
        return (blocks / scales[..., None]).to(torch.float8_e4m3fn).flatten(1), scales

    steps = rounded, lambda pre: rounded(halves_swiglu(pre)), lambda terms: terms.sum(1)
    quantize, activate, add_up = (torch.compile(step, dynamic=False) for step in steps)

    def with_tile(m: int, n: int, group: int, warps: int, stages: int, in_order: bool) -> Call:
        """If `in_order`, the activation is kept sorted, and TMA reads it too."""
        plan, count = vllm_sort(i.ids, len(i.w2), m), i.ids.numel()

        def product(a: Tensor, scales: Tensor, w: Fp8Weight, down: bool) -> Tensor:
            out = i.x.new_empty(len(plan[0]) if in_order and not down else count, w.shape[1])
            of_a = TensorDescriptor.from_tensor(a, [m, 128]) if in_order and down else None
            kernel[(len(plan[1]) * -(-w.shape[1] // n),)](
                a, w.data, TensorDescriptor.from_tensor(w.data, [1, n, 128]), out, None, scales, w.scale, i.weights,
                *plan, of_a, *w.shape[1:], len(plan[0]), count, *a.stride(), *w.data.mT.stride(), *out.stride(),
                *scales.stride(), *w.scale.mT.stride(), 0, 0, 128, 128, False, m, n, 128, group, 1, down,
                1 if down else i.ids.shape[1], tl.bfloat16, True, *[False] * 5, SWAP_AB=m < 64, USE_TMA_B=True,
                USE_TMA_A=of_a is not None, C_IS_SORTED=in_order and not down, num_warps=warps, num_stages=stages,
            )  # fmt: skip
            return out

        def call() -> Tensor:
            act = activate(product(*quantize(i.x), i.w13, down=False))
            return add_up(product(*act, i.w2, down=True).view(*i.ids.shape, -1))

        return call

    large = [(64, 128, 32, 4, 3), (64, 128, 32, 4, 4), (128, 128, 16, 8, 4), (128, 128, 16, 4, 3)]
    small = [(16, 128, 1, 4, 3), (16, 128, 1, 4, 4), (16, 64, 1, 4, 4), (16, 64, 1, 4, 5)]
    tiles = large if len(i.x) > 512 else small
    return fastest([with_tile(*tile, in_order) for tile in tiles for in_order in (False, True)])


def ogs_mxfp4(i: Inputs, logits: Tensor) -> Call:
    """triton_kernels on weights rearranged for Hopper beforehand, at the better of its two tiles, with its routing."""
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, PrecisionConfig, matmul_ogs
    from triton_kernels.routing import routing
    from triton_kernels.swiglu import swiglu_fn
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details.layout import HopperMXScaleLayout, HopperMXValueLayout

    fused = FusedActivation(FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), (GPT_OSS.alpha, GPT_OSS.limit), 2)
    w13, w2 = (
        convert_layout(wrap_torch_tensor(w.blocks.flatten(2).mT, FP4), HopperMXValueLayout, mx_axis=1)
        for w in (i.w13, i.w2)
    )

    def with_warps(warps: int) -> Call:
        options = dict(layout_cls=HopperMXScaleLayout, mx_axis=1, num_warps=warps)
        up, down = (
            PrecisionConfig(weight_scale=convert_layout(wrap_torch_tensor(w.scales.mT), **options))
            for w in (i.w13, i.w2)
        )

        def call() -> Tensor:
            plan, gather, scatter = routing(logits, i.ids.shape[1])
            act = matmul_ogs(i.x, w13, None, plan, gather, precision_config=up, fused_activation=fused)
            return matmul_ogs(act, w2, None, plan, None, scatter, down, gammas=plan.gate_scal)

        return call

    return fastest([with_warps(4), with_warps(8)])


class Contest(NamedTuple):
    shape: Shape
    format: type[PackedWeight]
    peer: Callable[[Inputs, Tensor], Call] | None = None
    gpt_oss: bool = False

    @property
    def form(self) -> dict[str, object]:
        return dict(activation=GPT_OSS, interleaved=True) if self.gpt_oss else {}

    def pack(self, plain: Inputs) -> Inputs:
        return plain._replace(w13=self.format.quantize(plain.w13), w2=self.format.quantize(plain.w2))


CONTESTS = {
    "dsv3-ep8": Contest(SHAPES["dsv3-ep8"], Fp8Weight, vllm_fp8),
    "gpt-oss-20b": Contest(Shape(8192, 2880, 2880, 32, 4), Mxfp4Weight, ogs_mxfp4, gpt_oss=True),
    "3072": Contest(Shape(8192, 3072, 3072, 32, 4), Mxfp4Weight, ogs_mxfp4, gpt_oss=True),
    "qwen3-30b-nvfp4": Contest(QWEN, Nvfp4Weight, marlin),
    "qwen3-30b-int4": Contest(QWEN, Int4Weight, marlin),
    "kimi-ep8-nvfp4": Contest(KIMI, Nvfp4Weight, marlin),
    "kimi-ep8-int4": Contest(KIMI, Int4Weight, marlin),
}


def checked_calls(contest: Contest, tokens: int, with_peer: bool) -> dict[str, tuple[Call, float]]:
    """Each way to run the layer, and its error against fp32 on the values that its weights stand for."""
    plain, logits = random_inputs(contest.shape._replace(tokens=tokens))
    packed = contest.pack(plain)
    form = contest.form
    activation = (lambda pre: GPT_OSS(pre[:, ::2], pre[:, 1::2])) if contest.gpt_oss else halves_swiglu
    decoded = packed._replace(**{name: Decoded(getattr(packed, name)) for name in ("w13", "w2")})
    calls = {
        "bf16": (lambda: fused_experts(*plain, **form), plain),
        contest.format.__name__: (lambda: fused_experts(*packed, **form), decoded),
    }
    if contest.format is Mxfp4Weight:
        calls["precision=fp8"] = lambda: fused_experts(*packed, **form, precision="fp8"), decoded
    if with_peer and contest.peer:
        calls[contest.peer.__name__] = contest.peer(packed, logits), decoded
    return {name: (call, relative_error(call(), in_fp32(inputs, activation))) for name, (call, inputs) in calls.items()}


class Decoded:
    def __init__(self, weight: PackedWeight) -> None:
        self.weight = weight

    def __getitem__(self, expert: int) -> Tensor:
        return self.weight[expert : expert + 1].decode()[0]


@torch.no_grad()
def report(name: str, tokens: int, with_peer: bool) -> None:
    calls = checked_calls(CONTESTS[name], tokens, with_peer)
    runs = {way: call if tokens > 512 else graphed(call) for way, (call, _) in calls.items()}
    rounds = [{way: median_ms(run, 100 if tokens > 512 else 20) for way, run in runs.items()} for _ in range(ROUNDS)]
    times = {way: sorted(found[way] for found in rounds)[ROUNDS // 2] for way in runs}
    for way, ms in times.items():
        print(f"{name}, {tokens} tokens, {way}: {ms:.4f} ms, {times['bf16'] / ms:.3f} x, error {calls[way][1]:.4f}")


def report_input_gradient(name: str) -> None:
    """The backward alone, through frozen weights."""
    contest = CONTESTS[name]
    plain, _ = random_inputs(contest.shape)
    plain = plain._replace(w13=plain.w13.detach(), w2=plain.w2.detach())

    def backward(inputs: Inputs) -> Callable[[], object]:
        out = fused_experts(*inputs, **contest.form)
        return lambda: torch.autograd.grad(out, inputs.x, out, retain_graph=True)

    runs = backward(plain), backward(contest.pack(plain))
    rounds = [[median_ms(run, 100) for run in runs] for _ in range(ROUNDS)]
    bf16, packed = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name}, the input's gradient: {packed:.3f} ms, {packed / bf16:.3f} of bf16's time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=CONTESTS, default=CONTESTS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 128, 512, 2048], help="and each shape's own")
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    sys.path.append(str(SITE))
    for name in args.shapes:
        for tokens in (*args.tokens, CONTESTS[name].shape.tokens):
            report(name, tokens, not args.no_peers)
        report_input_gradient(name)
