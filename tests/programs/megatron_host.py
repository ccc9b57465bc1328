"""Our layer spec against Megatron-Core's stock layer. usage: torchrun --nproc-per-node 2 megatron_host.py

Megatron assumes a GPU. Without one, this points its few calls to CUDA at the CPU.
"""

import os
import tempfile

import pytest
import torch
import torch.distributed as dist

GPU = torch.cuda.is_available()
if not GPU:
    torch.cuda.current_device, torch.cuda.synchronize = lambda: "cpu", lambda *_: None
    os.environ["TORCHDYNAMO_DISABLE"] = "1"

from megatron.core import dist_checkpointing, parallel_state, tensor_parallel  # noqa: E402
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec  # noqa: E402
from megatron.core.transformer.transformer_config import TransformerConfig  # noqa: E402

from ep_moe import reference  # noqa: E402
from ep_moe.cli.ranks import claim_gpu  # noqa: E402
from ep_moe.integrations.megatron import moe_spec  # noqa: E402

DEVICE = claim_gpu(share=torch.cuda.device_count() < 2) if GPU else torch.device("cpu")
DTYPE, TOLERANCE = (torch.bfloat16, 0.02) if GPU else (torch.float32, 1e-5)
LAYER = ((0, 0, 1),)  # as a block of equal layers stores them


def build(spec, **changes):
    settings = dict(
        num_layers=1, hidden_size=64, num_attention_heads=2, num_moe_experts=8, moe_ffn_hidden_size=32,
        moe_router_topk=2, expert_model_parallel_size=dist.get_world_size(), gated_linear_unit=True,
        activation_func=torch.nn.functional.silu, add_bias_linear=False, moe_shared_expert_intermediate_size=32,
        use_cpu_initialization=not GPU, params_dtype=DTYPE, init_method_std=0.2, moe_router_dtype="fp32",
        moe_token_dispatcher_type="alltoall" if GPU else "allgather",
    )  # fmt: skip
    layer = spec(config=TransformerConfig(**settings | changes)).to(DEVICE)
    layer.set_layer_number(1)
    return layer


def carry_over(source, target):
    dist.broadcast_object_list(folder := [tempfile.mkdtemp() if dist.get_rank() == 0 else None])
    dist_checkpointing.save(source.sharded_state_dict(sharded_offsets=LAYER), folder[0])
    target.load_state_dict(dist_checkpointing.load(target.sharded_state_dict(sharded_offsets=LAYER), folder[0]))


def solve(layer):
    """The experts' gradients come stacked, under our names."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    x, grad = torch.randn(2, 12, 3, 64, generator=generator).to(DEVICE, DTYPE)
    out, _ = layer(x := x.requires_grad_())
    layer.zero_grad()
    out.backward(grad)
    found = dict(out=out, x=x.grad) | {n: p.grad for n, p in layer.named_parameters() if "local_experts" not in n}
    for name, key in dict(w13="fc1.weight", w2="fc2.weight", b13="fc1.bias", b2="fc2.bias").items():
        if parts := [p.grad for n, p in layer.named_parameters() if "local_experts" in n and n.endswith(key)]:
            found[f"experts.{name}"] = torch.stack(parts)
    return found


def assert_equal(ours, stock):
    got, want = solve(ours), solve(stock)
    assert got.keys() == want.keys()
    errors = {name: reference.relative_error(got[name], want[name]) for name in want}
    assert max(errors.values()) < TOLERANCE, errors


dist.init_process_group("nccl" if GPU else "gloo")
parallel_state.initialize_model_parallel(expert_model_parallel_size=dist.get_world_size())
torch.manual_seed(0)
if GPU:
    tensor_parallel.model_parallel_cuda_manual_seed(0)
STOCK = get_moe_module_spec(use_te=False, num_experts=8, moe_grouped_gemm=False)
biased = dict(add_bias_linear=True, moe_shared_expert_intermediate_size=None, activation_func_clamp_value=1.5)
for changes in ({}, biased):
    stock, ours = build(STOCK, **changes), build(moe_spec(), **changes)
    for name, bias in stock.experts.named_parameters():
        bias.data.normal_(std=0.1) if name.endswith("bias") else None
    carry_over(stock, ours)
    assert_equal(ours, stock)
    stock, ours = build(STOCK, **changes), build(moe_spec(), **changes)
    dist.all_gather_object(firsts := [0.0] * dist.get_world_size(), ours.experts.w2[0, 0, 0].item())
    assert len(set(firsts)) == len(firsts), "the ranks' experts must start apart"
    carry_over(ours, stock)
    assert_equal(ours, stock)
with pytest.raises(NotImplementedError, match="cannot run with an activation other than gated SiLU"):
    build(moe_spec(), activation_func=torch.nn.functional.gelu)
print(f"rank {dist.get_rank()} equals Megatron's layer", flush=True)
dist.destroy_process_group()
