"""Time `swiglu` against a device copy, and `moe_experts_forward` against a loop over experts."""

from itertools import pairwise

import torch
from measure import median_ms
from torch import Tensor

from ep_moe import moe_experts_forward, swiglu
from ep_moe.reference import relative_error


def time_swiglu() -> None:
    source = torch.randn(65536, 2 * 2880, device="cuda", dtype=torch.bfloat16)
    target, one = torch.empty_like(source), torch.ones(1, device="cuda")
    copy_rate = 2 * source.nbytes / median_ms(lambda: target.copy_(source)) / 1e9
    print(f"copy: {copy_rate:.2f} TB/s")
    scales = dict(input_scale=one, expected_scale=one, actual_scale=one.clone(), saturate=True)
    for a, options in ((source, {}), (source.to(torch.float8_e4m3fn), scales)):
        rate = 1.5 * a.nbytes / median_ms(lambda a=a, options=options: swiglu(a, 1.702, 7.0, **options)) / 1e9
        print(f"swiglu, {a.dtype}: {rate:.2f} TB/s, {rate / copy_rate:.0%} of the copy")


def expert_loop(x: Tensor, w13: Tensor, w2: Tensor, tokens: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    out = torch.zeros_like(x)
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        if end > start:
            gate, up = (x[tokens[start:end]] @ w13[expert].T).chunk(2, dim=1)
            result = (torch.nn.functional.silu(gate) * up) @ w2[expert].T
            out.index_add_(0, tokens[start:end], result * weights[start:end, None])
    return out


def time_presorted_experts() -> None:
    experts, hidden, inter, top_k = 256, 2048, 128, 8  # Qwen3.5-35B-A3B at TP=4
    half = dict(device="cuda", dtype=torch.float16)
    w13 = torch.randn(experts, 2 * inter, hidden, **half) * hidden**-0.5
    w2 = torch.randn(experts, hidden, inter, **half) * inter**-0.5
    for tokens in (512, 8192):
        scores, ids = torch.randn(tokens, experts, device="cuda").topk(top_k)
        order = ids.flatten().argsort(stable=True)
        offsets = torch.bincount(ids.flatten() + 1, minlength=experts + 1).cumsum(0)
        args = (
            torch.randn(tokens, hidden, **half),
            w13,
            w2,
            order // top_k,
            scores.softmax(-1).flatten()[order].half(),
            offsets,
        )
        error = relative_error(moe_experts_forward(*args, top_k), expert_loop(*args))
        ours, loop = (
            median_ms(lambda a=args: moe_experts_forward(*a, top_k)),
            median_ms(lambda a=args: expert_loop(*a)),
        )
        print(
            f"moe_experts_forward, {tokens} tokens: {ours:.3f} ms, loop {loop:.1f} ms, "
            f"{loop / ours:.0f}x, differing by {error:.0e}"
        )


if __name__ == "__main__":
    torch.manual_seed(0)
    time_swiglu()
    time_presorted_experts()
