"""Our transform against torchtitan's stock experts. usage: torchrun --nproc-per-node 2 torchtitan_host.py"""

import copy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch_remat as remat
from torchtitan.config.transform.apply import transform_model_config_
from torchtitan.distributed import ParallelismContext, parallelism_context
from torchtitan.models.common import activation
from torchtitan.models.common.config_utils import make_routed_experts_config
from torchtitan.models.common.nn_modules import RMSNorm

sys.path.insert(0, str(Path(__file__).parent.parent))
from hosts import assert_runs_as_fused_experts

from ep_moe import TransportConfig, reference
from ep_moe.integrations.torchtitan import EpMoeTransform


def build(config, context):
    torch.manual_seed(0)
    experts = config.build()
    for weight in experts.parameters():
        weight.data.normal_(std=0.3)
    experts._parallelize(context)
    return experts


def solve(config, context, recompute=False):
    experts = build(config, context)
    torch.manual_seed(1 + dist.get_rank())
    x = torch.randn(24, 32).bfloat16().requires_grad_()
    scores, ids = torch.rand(24, 8).topk(2)
    inputs = x, scores.requires_grad_(), ids, ids.flatten().bincount(minlength=8)
    with context.activate_spmd():
        out = (remat.checkpoint()(experts) if recompute else experts)(*inputs)
        out.backward(torch.randn_like(out))
    return dict(out=out, x=x.grad, scores=scores.grad) | {name: p.grad for name, p in experts.named_parameters()}


def uneven_all_to_all(outputs, inputs, group):
    """gloo has this only for one tensor, and the stock dispatcher passes lists."""
    receive, send = (list(map(len, pieces)) for pieces in (outputs, inputs))
    received = torch.cat(outputs)
    dist.all_to_all_single(received, torch.cat(inputs), receive, send, group=group)
    torch._foreach_copy_(outputs, received.split(receive))


def context_of(ep):
    ranks = dist.get_world_size()
    return ParallelismContext(1, ranks, 1, 1, 1, ep, ranks, enable_sequence_parallel=False)


def stock_config(ep, **parts):
    config = make_routed_experts_config(dim=32, hidden_dim=16, num_experts=8, top_k=2, param_init={}, enable_ep=ep > 1)
    for name, part in parts.items():
        setattr(config, name, part)
    return config


def transformed(stock, **options):
    return transform_model_config_(copy.deepcopy(stock), [EpMoeTransform(**options)])


def compare_with_stock(ep, **parts):
    context = context_of(ep)
    stock = stock_config(ep, **parts)
    want = solve(stock, context)
    for waves, recompute in ((1, False), (2, True)):
        got = solve(transformed(stock, transport=TransportConfig(waves=waves)), context, recompute)
        assert got.keys() == want.keys()
        errors = {name: reference.relative_error(got[name], want[name]) for name in want}
        assert max(errors.values()) < 0.02, errors


def compare_with_fused_experts(ep, **options):
    context = context_of(ep)
    experts = build(transformed(stock_config(ep), **options), context)
    assert experts.runner.options.backend == options.get("backend", "auto")

    def run(x, ids, scores):
        return experts(x, scores, ids, ids.flatten().bincount(minlength=8))

    weights = dict(w13=experts.w13.weight, w2=experts.w2.weight)
    with context.activate_spmd():
        assert_runs_as_fused_experts(run, weights, dist.group.WORLD if ep > 1 else None, torch.bfloat16, **options)


def check_refusals():
    ours = transformed(stock_config(1))
    ours.activation_fn = activation.SiTUGLU.Config()
    with pytest.raises(NotImplementedError, match="whose activation_fn is a SiTUGLU"):
        ours.build()
    with pytest.raises(ValueError, match="invariant=True cannot be combined with a transport with fp8=True"):
        EpMoeTransform(transport=TransportConfig(fp8=True), invariant=True)
    with pytest.raises(ValueError, match="precision='fp8' cannot be combined with a post_expert"):
        transformed(stock_config(1, output_postprocess=RMSNorm.Config(normalized_shape=32)), precision="fp8")


def report(text):
    dist.barrier()
    if dist.get_rank() == 0:
        print(text, flush=True)


dist.init_process_group("gloo")
dist.all_to_all = uneven_all_to_all
parallelism_context.device_type = "cpu"  # It takes CUDA even where there is none.
RANKS = dist.get_world_size()

compare_with_stock(RANKS)
compare_with_stock(RANKS, activation_fn=activation.ClampedSwiGLU.Config())
compare_with_stock(1)
compare_with_stock(1, output_postprocess=RMSNorm.Config(normalized_shape=32))
report("equals torchtitan's experts: spread, clamped, on one rank, and with a norm after them")
for options in (
    dict(backend="torch"),
    dict(precision="fp8"),
    dict(invariant=True),
    dict(precision="fp8", invariant=True),
):
    compare_with_fused_experts(RANKS, **options)
    compare_with_fused_experts(1, **options)
    report(f"equals fused_experts with {options}")
check_refusals()
report("refuses another activation, invariant=True with an fp8 transport, and fp8 with a norm after the experts")
dist.destroy_process_group()
