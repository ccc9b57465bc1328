"""The libraries that `compare.py` times, each as a function of the same inputs. `fetch_peers.sh` installs them."""

import ast
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from measure import Inputs, graphed, median_ms
from torch import Tensor

SITE = Path(os.environ.get("PEERS", Path(__file__).with_name(".peers")))
Call = Callable[[], Tensor]


def halves_swiglu(pre: Tensor) -> Tensor:
    gate, up = pre.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


class Runner(NamedTuple):
    bind: Callable[[Inputs, Tensor], Call]  # takes the inputs and the router's logits; what it does is not timed
    modes: tuple[str, ...] = ("fwd", "train", "decode")
    activation: Callable[[Tensor], Tensor] = halves_swiglu
    syncs: bool = False  # with the host, which then cannot run ahead of the device


def ep_moe() -> Runner:
    from ep_moe import fused_experts

    return Runner(lambda inputs, _: lambda: fused_experts(*inputs))


def hf() -> Runner:
    """transformers' default, `grouped_mm`."""
    from transformers.integrations.moe import grouped_mm_experts_forward

    def bind(i: Inputs, _: Tensor) -> Call:
        flags = dict(has_gate=True, has_bias=False, is_transposed=False, _apply_gate=halves_swiglu)
        module = SimpleNamespace(num_experts=len(i.w2), gate_up_proj=i.w13, down_proj=i.w2, **flags)
        return lambda: grouped_mm_experts_forward(module, i.x, i.ids, i.weights.to(i.x.dtype))

    return Runner(bind)


def liger() -> Runner:
    """Liger-Kernel, tuning among its larger tiles. It syncs with the host, so no graph can hold it."""
    from liger_kernel.ops import fused_moe, fused_moe_kernels

    for kernel in vars(fused_moe_kernels).values():
        if not (configs := getattr(kernel, "configs", None)):
            continue
        if "BLOCK_H" in configs[0].kwargs:
            kernel.configs = [c for c in configs if (c.kwargs["BLOCK_H"], c.num_warps) == (512, 4)]
        else:
            deepest = max(c.kwargs["BLOCK_K"] for c in configs)
            shallow = [c for c in configs if c.kwargs["BLOCK_K"] == deepest and c.num_stages < 5]
            kernel.configs = [c for c in shallow if c.num_stages > 2 or "BLOCK_M" in c.kwargs]
    apply = fused_moe.LigerFusedMoEFunction.apply
    return Runner(lambda i, _: lambda: apply(i.x, i.w13, i.w2, i.ids.int(), i.weights), ("fwd", "train"), syncs=True)


def sonic() -> Runner:
    """SonicMoE's fixed-top-k path, tuning among five tiles."""
    from quack import gemm_config

    tiles = {(128, 256, False, 2), (256, 128, False, 1), (128, 192, True, 2), (192, 128, True, 1), (128, 128, True, 2)}
    all_configs = gemm_config.get_all_configs

    def few_configs(*args: Any, **kwargs: Any) -> list[Any]:
        hopper = [c for c in all_configs(*args, **kwargs) if c.device_capacity == 9 and not c.swap_ab]
        return [c for c in hopper if (c.tile_m, c.tile_n, c.pingpong, c.cluster_m) in tiles]

    gemm_config.get_all_configs = few_configs
    from sonicmoe import functional
    from sonicmoe.enums import ActivationType
    from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel as summing

    narrow = [c for c in summing.configs if c.num_warps == 4 and c.kwargs["BLOCK_H"] in (512, 1024)]
    summing.configs = [c for c in narrow if c.kwargs["BLOCK_K"] in (1, 2, 8)]

    def call(x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        (tokens, k), experts, swiglu = ids.shape, len(w2), ActivationType.SWIGLU
        lengths = experts, experts + 1, tokens * k, tokens * k, tokens * k
        counts, offsets, *maps = (torch.empty(n, dtype=torch.int32, device=x.device) for n in lengths)
        functional.TC_topk_router_metadata_triton(ids.int(), experts, counts, offsets, *maps)
        inference = not torch.is_grad_enabled()
        act, pre = functional._UpProjection.apply(
            x, w13.permute(1, 2, 0), None, offsets, tokens * k, k, *maps, None, False, swiglu, inference, True
        )
        return functional._DownProjection.apply(
            act, pre, w2.permute(1, 2, 0), None, weights, offsets, tokens, k, *maps, None, False, swiglu
        )

    return Runner(lambda inputs, _: lambda: call(*inputs))


def ogs() -> Runner:
    """triton_kernels' `matmul_ogs`, with its own routing and its interleaved SwiGLU."""
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
    from triton_kernels.routing import routing
    from triton_kernels.swiglu import swiglu_fn

    fused = FusedActivation(FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), (1.0, None), 2)

    def call(i: Inputs, logits: Tensor) -> Tensor:
        plan, gather, scatter = routing(logits, i.ids.shape[1])
        act = matmul_ogs(i.x, i.w13.mT, None, plan, gather_indx=gather, fused_activation=fused)
        return matmul_ogs(act, i.w2.mT, None, plan, scatter_indx=scatter, gammas=plan.gate_scal)

    def activation(pre: Tensor) -> Tensor:
        return torch.nn.functional.silu(pre[:, ::2]) * (pre[:, 1::2] + 1)

    return Runner(lambda inputs, logits: lambda: call(inputs, logits), ("fwd", "decode"), activation)


def vllm_kernel() -> Any:
    """Lifted out of its module, which needs a vLLM build."""
    definitions = ast.parse((SITE / "vllm_fused_moe.txt").read_text()).body
    needed = [d for d in definitions if getattr(d, "name", "") in ("write_zeros_to_output", "fused_moe_kernel")]
    source = SITE / f"vllm_kernel_{os.getpid()}.py"
    source.write_text("\n".join(["import triton", "import triton.language as tl", *map(ast.unparse, needed)]))
    importlib.invalidate_caches()
    torch._dynamo.config.recompile_limit = 64  # for the compiled stand-ins of its CUDA kernels
    return importlib.import_module(source.stem).fused_moe_kernel


def vllm_sort(ids: Tensor, experts: int, tile_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """The slots in padded groups, each row tile's expert, and the padded length."""
    flat = ids.flatten()
    counts, order = flat.bincount(minlength=experts), flat.argsort(stable=True)
    tiles = (counts + tile_rows - 1) // tile_rows
    padding_before = (tiles.cumsum(0) - tiles) * tile_rows - (counts.cumsum(0) - counts)
    slots = flat.new_full((int(tiles.sum()) * tile_rows,), len(flat))
    slots[torch.arange(len(flat), device=flat.device) + padding_before[flat[order]]] = order
    return slots.int(), torch.repeat_interleave(tiles).int(), slots.new_tensor([len(slots)]).int()


def fastest(calls: list[Call]) -> Call:
    return min(calls, key=lambda call: median_ms(graphed(call), 20))


def vllm() -> Runner:
    """vLLM's Triton kernel at the best of four tiles. Its sort needs a vLLM build and is not timed."""
    import triton.language as tl

    kernel = vllm_kernel()
    activate, add_up = (torch.compile(f, dynamic=False) for f in (halves_swiglu, lambda y: y.sum(1)))

    def with_tile(i: Inputs, m: int, n: int, depth: int, group: int, warps: int, stages: int) -> Call:
        plan = vllm_sort(i.ids, len(i.w2), m)

        def product(a: Tensor, w: Tensor, weights: Tensor | None, top_k: int) -> Tensor:
            out = a.new_empty(len(a) * top_k, w.shape[1])
            kernel[(len(plan[1]) * -(-w.shape[1] // n),)](
                a, w, None, out, None, None, None, weights, *plan, None, *w.shape[1:], len(plan[0]), len(out),
                *a.stride(), *w.mT.stride(), *out.stride(), *[0] * 9, False, m, n, depth, group, 1, weights is not None,
                top_k, tl.bfloat16, *[False] * 7, num_warps=warps, num_stages=stages,
            )  # fmt: skip
            return out

        def call() -> Tensor:
            act = activate(product(i.x, i.w13, None, i.ids.shape[1]))
            return add_up(product(act, i.w2, i.weights, 1).view(*i.ids.shape, -1))

        return call

    @torch.no_grad()
    def bind(inputs: Inputs, _: Tensor) -> Call:
        large = [(128, 256, 64, 16, 8, 4), (128, 256, 64, 1, 8, 4), (128, 128, 64, 1, 8, 3), (64, 128, 64, 1, 4, 3)]
        small = [(16, 64, 128, 1, 4, 4), (16, 32, 128, 1, 4, 5), (16, 128, 128, 1, 4, 3), (64, 128, 128, 1, 4, 3)]
        return fastest([with_tile(inputs, *tile) for tile in (large if len(inputs.x) > 512 else small)])

    return Runner(bind, ("fwd", "decode"))


RUNNERS = {make.__name__: make for make in (ep_moe, hf, liger, sonic, ogs, vllm)}
