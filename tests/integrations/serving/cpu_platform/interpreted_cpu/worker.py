"""vLLM's worker for CPUs, with plain torch in place of the compiled operators that it calls."""

import torch
from vllm import _cpu_ops
from vllm.model_executor.determinism import batch_invariant
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.v1.worker.cpu_worker import CPUWorker


def stock_experts(out, x, w13, w2, b13, b2, weights, ids, activation, isa, is_weighted):
    """What a layer runs if the plug-in leaves it to vLLM."""
    assert b13 is None
    assert not is_weighted
    act = dict(silu=torch.nn.functional.silu, gelu=torch.nn.functional.gelu)[activation]
    sums = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(w13)):
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        gate, up = (x[tokens] @ w13[expert].T).chunk(2, 1)
        sums[tokens] += weights[tokens, choices, None] * ((act(gate) * up) @ w2[expert].T)
    out.copy_(sums)


def choose_replicas(topk_ids, expert_load_view, logical_to_physical_map, logical_replica_count, record_enabled, **_):
    """EPLB's step from experts to their replicas, which vLLM has only for GPUs. Tokens take the replicas in turn."""
    experts = topk_ids.long()
    replicas = torch.arange(len(experts))[:, None] % logical_replica_count[experts]
    physical = logical_to_physical_map[experts, replicas]
    if record_enabled:
        expert_load_view += physical.flatten().bincount(minlength=len(expert_load_view))
    return physical.to(topk_ids.dtype)


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        torch.compiler.set_stance("force_eager")  # The sampler would otherwise compile C++.
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
        cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight.data
        cpu_moe.cpu_fused_moe = stock_experts
        base_router.eplb_map_to_physical_and_record = choose_replicas
        # This would put Triton kernels in place of torch's for the whole process, and the interpreter has no bf16.
        batch_invariant.init_batch_invariance = lambda: None
        torch.Event.elapsed_time = lambda start, end: 0.0  # EPLB times its moves, on vLLM's stand-in for an event.
        super().__init__(*args, **kwargs)
