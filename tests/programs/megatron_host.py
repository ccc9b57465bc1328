"""Our layer spec against Megatron-Core's stock layer. usage: torchrun --nproc-per-node 2 megatron_host.py

Megatron assumes a GPU. Without one, this points its few calls to CUDA at the CPU.
"""

import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

GPU = torch.cuda.is_available()
if not GPU:
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    os.environ["TORCHDYNAMO_DISABLE"] = "1"

sys.path.insert(0, str(Path(__file__).parent.parent))
from hosts import assert_runs_as_fused_experts  # noqa: E402
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel  # noqa: E402
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec  # noqa: E402
from megatron.core.transformer.transformer_config import TransformerConfig  # noqa: E402

from ep_moe import AllToAll, Placement, TransportConfig, reference  # noqa: E402
from ep_moe.cli.ranks import claim_gpu  # noqa: E402
from ep_moe.integrations.megatron import moe_spec  # noqa: E402

DEVICE = claim_gpu(share=torch.cuda.device_count() < 2) if GPU else torch.device("cpu")
DTYPE = torch.bfloat16 if GPU else torch.float32
TOLERANCE = 0.02 if GPU else 1e-5
LAYER = ((0, 0, 1),)  # A block of equal layers stores them under these offsets.


def build(spec, **changes):
    settings = dict(
        num_layers=1,
        hidden_size=64,
        num_attention_heads=2,
        num_moe_experts=8,
        moe_ffn_hidden_size=32,
        moe_router_topk=2,
        expert_model_parallel_size=dist.get_world_size(),
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        moe_shared_expert_intermediate_size=32,
        use_cpu_initialization=not GPU,
        params_dtype=DTYPE,
        init_method_std=0.2,
        moe_router_dtype="fp32",
        moe_token_dispatcher_type="alltoall" if GPU else "allgather",
    )
    layer = spec(config=TransformerConfig(**settings | changes)).to(DEVICE)
    layer.set_layer_number(1)
    return layer


def carry_over(source, target):
    folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folder)
    dist_checkpointing.save(source.sharded_state_dict(sharded_offsets=LAYER), folder[0])
    target.load_state_dict(dist_checkpointing.load(target.sharded_state_dict(sharded_offsets=LAYER), folder[0]))


def solve(layer):
    """The experts' gradients come stacked, under our names."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    x, grad = torch.randn(2, 12, 3, 64, generator=generator).to(DEVICE, DTYPE)
    out, _ = layer(x.requires_grad_())
    layer.zero_grad()
    out.backward(grad)
    found = dict(out=out, x=x.grad) | {n: p.grad for n, p in layer.named_parameters() if "local_experts" not in n}
    for name, key in dict(w13="fc1.weight", w2="fc2.weight", b13="fc1.bias", b2="fc2.bias").items():
        parts = [p.grad for n, p in layer.named_parameters() if "local_experts" in n and n.endswith(key)]
        if parts:
            found[f"experts.{name}"] = torch.stack(parts)
    return found


def assert_equal(ours, stock):
    got = solve(ours)
    want = solve(stock)
    assert got.keys() == want.keys()
    errors = {name: reference.relative_error(got[name], want[name]) for name in want}
    assert max(errors.values()) < TOLERANCE, errors


def compare_with_stock(changes, **options):
    """Either layer gets its weights from the other's checkpoint."""
    stock_spec = get_moe_module_spec(use_te=False, num_experts=8, moe_grouped_gemm=False)
    stock = build(stock_spec, **changes)
    ours = build(moe_spec(**options), **changes)
    for name, bias in stock.experts.named_parameters():
        if name.endswith("bias"):
            bias.data.normal_(std=0.1)
    carry_over(stock, ours)
    assert_equal(ours, stock)

    stock = build(stock_spec, **changes)
    ours = build(moe_spec(**options), **changes)
    firsts = [0.0] * dist.get_world_size()
    dist.all_gather_object(firsts, ours.experts.w2[0, 0, 0].item())
    assert len(set(firsts)) == len(firsts), "the ranks' experts must start apart"
    carry_over(ours, stock)
    assert_equal(ours, stock)


def compare_with_fused_experts(**options):
    experts = build(moe_spec(**options)).experts
    assert experts.runner.options.backend == options.get("backend", "auto")
    assert_runs_as_fused_experts(experts, dict(w13=experts.w13, w2=experts.w2), experts.ep_group, **options)


def check_refusals():
    def placed(num_experts, group):
        return AllToAll(num_experts, group, placement=Placement.contiguous(num_experts, group.size()))

    with pytest.raises(NotImplementedError, match="cannot run with an activation other than gated SiLU"):
        build(moe_spec(), activation_func=torch.nn.functional.gelu)
    with pytest.raises(NotImplementedError, match=r"Megatron .* takes no placement"):
        build(moe_spec(placed))
    with pytest.raises(ValueError, match="invariant=True cannot be combined with a capacity_factor"):
        build(moe_spec(invariant=True), moe_expert_capacity_factor=1.0)
    with pytest.raises(ValueError, match="invariant=True cannot be combined with a transport with fp8=True"):
        moe_spec(TransportConfig(fp8=True), invariant=True)


def report(text):
    dist.barrier()
    if dist.get_rank() == 0:
        print(text, flush=True)


dist.init_process_group("nccl" if GPU else "gloo")
parallel_state.initialize_model_parallel(expert_model_parallel_size=dist.get_world_size())
torch.manual_seed(0)
if GPU:
    tensor_parallel.model_parallel_cuda_manual_seed(0)

compare_with_stock({})
compare_with_stock(
    dict(add_bias_linear=True, moe_shared_expert_intermediate_size=None, activation_func_clamp_value=1.5)
)
compare_with_stock({}, invariant=True)
report("equals Megatron's layer: plain, with biases and a clamp, and with invariant=True")
for options in (
    dict(backend="torch"),
    dict(precision="fp8"),
    dict(invariant=True),
    dict(precision="fp8", invariant=True),
):
    compare_with_fused_experts(**options)
    report(f"equals fused_experts with {options}")
check_refusals()
report("refuses another activation, a placement, and invariant=True with a capacity or an fp8 transport")
dist.destroy_process_group()
