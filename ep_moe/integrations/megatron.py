"""Megatron-Core's MoE layer on our dispatch, kernels and combine. The router and the shared expert stay its own."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.tensor_parallel import random
from megatron.core.tensor_parallel.layers import set_tensor_model_parallel_attributes
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor, nn

from ep_moe.activation import SwiGLU
from ep_moe.config import TransportConfig
from ep_moe.pipeline.functions import expert_parallel, fused_experts
from ep_moe.transport.choice import TransportChoice, make_transport

__all__ = ["moe_spec"]
_SLOPES = {torch.nn.functional.silu: 1.0, quick_gelu: 1.702}
_UNSUPPORTED = """
    fp8 fp4 moe_latent_size moe_shared_expert_overlap moe_apply_probs_on_input moe_pad_expert_input_to_capacity
    moe_megakernel_backend moe_virtual_expert_load_balance moe_training_matches_inference moe_mlp_glu_interleave_size
    activation_func_tanh_clamp_scale overlap_moe_expert_parallel_comm overlap_dispatch_backward_with_experts_wgrad
""".split()  # noqa: SIM905
_STORED_AS = dict(w13="linear_fc1.weight", w2="linear_fc2.weight", b13="linear_fc1.bias", b2="linear_fc2.bias")


def moe_spec(transport: TransportChoice = TransportConfig(), *, use_te: bool = False) -> Callable[..., nn.Module]:
    """What goes in a layer spec's `submodules.mlp`. `use_te` builds the shared expert with Transformer Engine."""
    stock = get_moe_module_spec(use_te, num_experts=1, moe_grouped_gemm=False).keywords["submodules"]
    return functools.partial(
        _Layer, submodules=dataclasses.replace(stock, experts=functools.partial(_Experts, transport))
    )


class _Layer(MoELayer):
    """Our experts dispatch and combine for themselves, so that the transfers can overlap them."""

    def preprocess(self, hidden_states: Tensor, probs: Tensor, routing_map: Tensor, *_: Any, **__: Any) -> Any:
        is_chosen, ids = routing_map.byte().topk(self.config.moe_router_topk)
        return hidden_states, (ids.masked_fill(is_chosen == 0, -1), probs.gather(1, ids))

    def dispatch(self, hidden_states: Tensor, routing: Any) -> Any:
        return hidden_states, routing

    def routed_experts_compute(self, hidden_states: Tensor, routing: Any) -> tuple[Tensor, None]:
        return self.experts(hidden_states.flatten(0, -2), *routing).view_as(hidden_states), None

    def combine(self, output: Tensor) -> Tensor:
        return output

    def postprocess(self, output: Tensor, shared_expert_output: Tensor | None) -> Tensor:
        return output if shared_expert_output is None else output + shared_expert_output


class _Experts(MegatronModule):
    """Stacked, as `fused_experts` takes them, and stored under the keys of the stock experts."""

    def __init__(self, transport: TransportChoice, count: int, config: Any, pg_collection: Any, **_: Any) -> None:
        super().__init__(config)
        _require_support(config)
        self.ep_group, self.dp_group = pg_collection.ep, pg_collection.expt_dp
        is_split = self.ep_group.size() > 1
        sizes = config.num_moe_experts, config.moe_router_topk
        self.transport = make_transport(transport, *sizes, self.ep_group) if is_split else None
        self.activation = SwiGLU(
            _SLOPES[config.activation_func], config.activation_func_clamp_value, config.glu_linear_offset
        )
        hidden, inter = config.hidden_size, config.moe_ffn_hidden_size
        on_gpu = not config.use_cpu_initialization

        def stacked(initialize: Callable[[Tensor], object], *shape: int) -> nn.Parameter:
            weight = torch.empty(count, *shape, dtype=config.params_dtype, device="cuda" if on_gpu else "cpu")
            if config.perform_initialization and on_gpu:
                with random.get_cuda_rng_tracker().fork(random.get_expert_parallel_rng_tracker_name()):
                    initialize(weight)
            elif config.perform_initialization:  # the CPU's generator is the same on all ranks, so each draws them all
                for expert in range(
                    -self.ep_group.rank() * count, config.num_moe_experts - self.ep_group.rank() * count
                ):
                    initialize(weight[expert] if 0 <= expert < count else torch.empty_like(weight[0]))
            parameter = nn.Parameter(weight)
            set_tensor_model_parallel_attributes(parameter, True, dim=1, stride=1)  # or the norm would skip some ranks'
            vars(parameter)["allreduce"] = not is_split and config.tensor_model_parallel_size == 1
            return parameter

        self.w13, self.w2 = (
            stacked(config.init_method, 2 * inter, hidden),
            stacked(config.output_layer_init_method, hidden, inter),
        )
        self.b13, self.b2 = (
            stacked(nn.init.zeros_, n) if config.add_bias_linear else None for n in (2 * inter, hidden)
        )

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        run: Any = (
            fused_experts if self.transport is None else functools.partial(expert_parallel, transport=self.transport)
        )
        return run(x, self.w13, self.w2, ids, weights, activation=self.activation, b13=self.b13, b2=self.b2)

    def backward_dw(self) -> None:
        """Megatron may put off the weights' gradients until this call. Ours come with the backward."""

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        if (metadata or {}).get("singleton_local_shards"):
            raise NotImplementedError("ep_moe's experts are stored stacked; turn singleton_local_shards off")
        replica, axis, ranks = (0, 0, self.dp_group.rank()), len(sharded_offsets), self.ep_group.size()
        shards = {
            prefix + name: ShardedTensor.from_rank_offsets(
                f"{prefix}experts.{_STORED_AS[name]}", parameter, *sharded_offsets, (axis, self.ep_group.rank(), ranks),
                replica_id=replica, prepend_axis_num=axis,
            )
            for name, parameter in self.named_parameters()
        }  # fmt: skip
        # The stock layers ask a checkpoint for each expert's extra state, which is empty without fp8.
        shape = *(size for _, _, size in sharded_offsets), ranks * len(self.w2)
        for linear in ("linear_fc1", "linear_fc2"):
            for local in range(len(self.w2)):
                offset = *(index for _, index, _ in sharded_offsets), self.ep_group.rank() * len(self.w2) + local
                stored = ShardedObject(f"{prefix}experts.{linear}._extra_state", None, shape, offset, replica)
                shards[f"{prefix}{linear}.{local}._extra_state"] = stored
        return shards

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        kept = {key: value for key, value in state_dict.items() if not key.endswith("._extra_state")}
        super()._load_from_state_dict(kept, prefix, *args)


def _require_support(config: Any) -> None:
    problems = [name for name in _UNSUPPORTED if getattr(config, name, None)]
    if config.expert_tensor_parallel_size > 1:
        problems.append("expert_tensor_parallel_size above 1")
    if config.cuda_graph_impl != "none":
        problems.append(f"cuda_graph_impl={config.cuda_graph_impl}")
    if not config.gated_linear_unit or config.activation_func not in _SLOPES:
        problems.append("an activation other than gated SiLU or quick GELU")
    if problems:
        raise NotImplementedError(f"ep_moe's layer cannot run with {', '.join(problems)}")
