"""Megatron-Core's whole MoE layer at one rank, router included: with our spec, and with its fastest stock experts.

torchrun --standalone --nproc-per-node 1 benchmarks/megatron_layer.py
"""

import importlib.util
from collections.abc import Callable

import torch
import torch.distributed as dist
from measure import SHAPES, Shape, wall_ms
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer.transformer_config import TransformerConfig

from ep_moe.integrations.megatron import moe_spec

HAS_TE = importlib.util.find_spec("transformer_engine") is not None


def times(spec: Callable[..., torch.nn.Module], shape: Shape) -> str:
    config = TransformerConfig(
        num_layers=1, hidden_size=shape.hidden, num_attention_heads=16, num_moe_experts=shape.experts,
        moe_ffn_hidden_size=shape.intermediate, moe_router_topk=shape.top_k, gated_linear_unit=True,
        activation_func=torch.nn.functional.silu, add_bias_linear=False, params_dtype=torch.bfloat16, bf16=True,
        moe_token_dispatcher_type="alltoall", moe_grouped_gemm=HAS_TE, moe_permute_fusion=HAS_TE,
        bias_activation_fusion=True,
    )  # fmt: skip
    layer = spec(config=config).cuda()
    layer.set_layer_number(1)
    x = torch.randn(shape.tokens, 1, shape.hidden, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    leaves, quickly = [x, *layer.parameters()], dict(calls=3, rounds=3)
    forward = wall_ms(torch.no_grad()(lambda: layer(x)), **quickly)
    training = wall_ms(lambda: torch.autograd.grad(layer(x)[0], leaves, x), **quickly)
    return f"{forward:.2f} / {training:.2f} ms"


if __name__ == "__main__":
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    stock = get_moe_module_spec(use_te=HAS_TE, num_experts=1, moe_grouped_gemm=HAS_TE)
    for name in ("granite", "qwen3-30b", "dsv3-ep8"):
        ours, theirs = (times(spec, SHAPES[name]) for spec in (moe_spec(), stock))
        print(f"{name}: ours {ours}, {'TEGroupedMLP' if HAS_TE else 'SequentialMLP'} {theirs}", flush=True)
    dist.destroy_process_group()
