"""Our transform against torchtitan's stock experts. usage: torchrun --nproc-per-node 2 torchtitan_host.py"""

import copy

import pytest
import torch
import torch.distributed as dist
import torch_remat as remat
from torchtitan.config.transform.apply import transform_model_config_
from torchtitan.distributed import ParallelismContext, parallelism_context
from torchtitan.models.common import activation
from torchtitan.models.common.config_utils import make_routed_experts_config

from ep_moe import TransportConfig, reference
from ep_moe.integrations.torchtitan import EpMoeTransform


def solve(config, context, recompute=False):
    torch.manual_seed(0)
    experts = config.build()
    for weight in experts.parameters():
        weight.data.normal_(std=0.3)
    experts._parallelize(context)
    torch.manual_seed(1 + dist.get_rank())
    x, (scores, ids) = torch.randn(24, 32).bfloat16().requires_grad_(), torch.rand(24, 8).topk(2)
    inputs = x, scores.requires_grad_(), ids, ids.flatten().bincount(minlength=8)
    with context.activate_spmd():
        out = (remat.checkpoint()(experts) if recompute else experts)(*inputs)
        out.backward(torch.randn_like(out))
    return dict(out=out, x=x.grad, scores=scores.grad) | {name: p.grad for name, p in experts.named_parameters()}


def uneven_all_to_all(outputs, inputs, group):
    """gloo has this only for one tensor, and the stock dispatcher passes lists."""
    receive, send = (list(map(len, pieces)) for pieces in (outputs, inputs))
    dist.all_to_all_single(received := torch.cat(outputs), torch.cat(inputs), receive, send, group=group)
    torch._foreach_copy_(outputs, received.split(receive))


dist.init_process_group("gloo")
dist.all_to_all = uneven_all_to_all
parallelism_context.device_type = "cpu"  # it takes CUDA even where there is none
ranks = dist.get_world_size()
for ep, act in ((ranks, activation.SwiGLU), (ranks, activation.ClampedSwiGLU), (1, activation.SwiGLU)):
    context = ParallelismContext(1, ranks, 1, 1, 1, ep, ranks, enable_sequence_parallel=False)
    stock = make_routed_experts_config(dim=32, hidden_dim=16, num_experts=8, top_k=2, param_init={}, enable_ep=ep > 1)
    stock.activation_fn = act.Config()
    want = solve(stock, context)
    for waves, recompute in ((1, False), (2, True)):
        ours = transform_model_config_(copy.deepcopy(stock), [EpMoeTransform(transport=TransportConfig(waves=waves))])
        got = solve(ours, context, recompute)
        assert got.keys() == want.keys()
        errors = {name: reference.relative_error(got[name], want[name]) for name in want}
        assert max(errors.values()) < 0.02, errors

ours.activation_fn = activation.SiTUGLU.Config()
with pytest.raises(NotImplementedError, match="whose activation_fn is a SiTUGLU"):
    ours.build()
print(f"rank {dist.get_rank()} equals torchtitan's experts", flush=True)
dist.destroy_process_group()
