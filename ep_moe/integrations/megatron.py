"""Megatron-Core's MoE layer on our dispatch, kernels and combine. The router and the shared expert stay its own."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Unpack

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
from ep_moe.integrations.host_options import HostOptions, build_runner, checked_options
from ep_moe.integrations.private.megatron import MEGATRON
from ep_moe.integrations.subclassing import overrides
from ep_moe.options import ExpertOptions
from ep_moe.transport.choice import TransportChoice

MEGATRON.require()

__all__ = ["moe_spec"]
_SLOPES = {torch.nn.functional.silu: 1.0, quick_gelu: 1.702}
_UNSUPPORTED = (
    "fp8",
    "fp4",
    "moe_latent_size",
    "moe_shared_expert_overlap",
    "moe_apply_probs_on_input",
    "moe_pad_expert_input_to_capacity",
    "moe_megakernel_backend",
    "moe_virtual_expert_load_balance",
    "moe_training_matches_inference",
    "moe_mlp_glu_interleave_size",
    "activation_func_tanh_clamp_scale",
    "overlap_moe_expert_parallel_comm",
    "overlap_dispatch_backward_with_experts_wgrad",
)
_STORED_AS = dict(w13="linear_fc1.weight", w2="linear_fc2.weight", b13="linear_fc1.bias", b2="linear_fc2.bias")


def moe_spec(
    transport: TransportChoice = TransportConfig(), *, use_te: bool = False, **options: Unpack[HostOptions]
) -> Callable[..., nn.Module]:
    """What goes in a layer spec's `submodules.mlp`. `use_te` builds the shared expert with Transformer Engine.

    `transport` is as in `MoE`, and `precision`, `invariant` and `backend` are as in `fused_experts`.
    """
    experts = functools.partial(_Experts, transport, checked_options(options, transport))
    stock = get_moe_module_spec(use_te, num_experts=1, moe_grouped_gemm=False).keywords["submodules"]
    return functools.partial(_Layer, submodules=dataclasses.replace(stock, experts=experts))


class _Layer(MoELayer):
    """Our experts dispatch and combine for themselves, so that the transfers can overlap them."""

    @overrides
    def preprocess(self, hidden_states: Tensor, probs: Tensor, routing_map: Tensor, *_: Any, **__: Any) -> Any:
        top_k = self.config.moe_router_topk
        if self.experts.runner.options.invariant:
            # A token's experts are summed in this order, and `topk` promises no order among ties.
            is_chosen, ids = routing_map.byte().sort(dim=1, descending=True, stable=True)
            is_chosen = is_chosen[:, :top_k]
            ids = ids[:, :top_k]
        else:
            is_chosen, ids = routing_map.byte().topk(top_k)
        return hidden_states, (ids.masked_fill(is_chosen == 0, -1), probs.gather(1, ids))

    @overrides
    def dispatch(self, hidden_states: Tensor, routing: Any) -> Any:
        return hidden_states, routing

    @overrides
    def routed_experts_compute(self, hidden_states: Tensor, routing: Any) -> tuple[Tensor, None]:
        return self.experts(hidden_states.flatten(0, -2), *routing).view_as(hidden_states), None

    @overrides
    def combine(self, output: Tensor) -> Tensor:
        return output

    @overrides
    def postprocess(self, output: Tensor, shared_expert_output: Tensor | None) -> Tensor:
        return output if shared_expert_output is None else output + shared_expert_output


class _Experts(MegatronModule):
    """A rank's experts are stacked, as `fused_experts` takes them, and stored under the keys of the stock experts."""

    def __init__(
        self,
        transport: TransportChoice,
        options: ExpertOptions,
        local_count: int,
        config: Any,
        pg_collection: Any,
        **_: Any,
    ) -> None:
        super().__init__(config)
        _require_support(config)
        slope = _SLOPES[config.activation_func]
        activation = SwiGLU(slope, config.activation_func_clamp_value, config.glu_linear_offset)
        options = options._replace(activation=activation)
        options.check(capacity=config.moe_expert_capacity_factor is not None)

        self.ep_group = pg_collection.ep
        self.dp_group = pg_collection.expt_dp
        self.local_count = local_count
        self.first_expert = self.ep_group.rank() * local_count
        group = self.ep_group if self.ep_group.size() > 1 else None
        top_k = config.moe_router_topk
        self.runner = build_runner("Megatron", options, transport, config.num_moe_experts, top_k, group)

        hidden = config.hidden_size
        intermediate = config.moe_ffn_hidden_size
        self.w13 = self._stacked(config.init_method, 2 * intermediate, hidden)
        self.w2 = self._stacked(config.output_layer_init_method, hidden, intermediate)
        self.b13 = self._stacked(nn.init.zeros_, 2 * intermediate) if config.add_bias_linear else None
        self.b2 = self._stacked(nn.init.zeros_, hidden) if config.add_bias_linear else None

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self.runner(x, ids, weights, self.w13, self.w2, self.b13, self.b2)

    def backward_dw(self) -> None:
        """Megatron may put off the weights' gradients until this call. Ours come with the backward."""

    @overrides
    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        if (metadata or {}).get("singleton_local_shards"):
            raise NotImplementedError("ep_moe's experts are stored stacked; turn singleton_local_shards off")
        replica = (0, 0, self.dp_group.rank())
        expert_axis = len(sharded_offsets)
        shards = {}
        for name, parameter in self.named_parameters():
            shards[prefix + name] = ShardedTensor.from_rank_offsets(
                f"{prefix}experts.{_STORED_AS[name]}",
                parameter,
                *sharded_offsets,
                (expert_axis, self.ep_group.rank(), self.ep_group.size()),
                replica_id=replica,
                prepend_axis_num=expert_axis,
            )

        # The stock layers ask a checkpoint for each expert's extra state, which is empty without Megatron's fp8.
        outer_indices = [index for _, index, _ in sharded_offsets]
        outer_sizes = [size for _, _, size in sharded_offsets]
        shape = (*outer_sizes, self.config.num_moe_experts)
        for linear in ("linear_fc1", "linear_fc2"):
            for local in range(self.local_count):
                offset = (*outer_indices, self.first_expert + local)
                stored = ShardedObject(f"{prefix}experts.{linear}._extra_state", None, shape, offset, replica)
                shards[f"{prefix}{linear}.{local}._extra_state"] = stored
        return shards

    @overrides
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        kept = {key: value for key, value in state_dict.items() if not key.endswith("._extra_state")}
        super()._load_from_state_dict(kept, prefix, *args)

    def _stacked(self, initialize: Callable[[Tensor], object], *shape: int) -> nn.Parameter:
        """A parameter with that shape for each of this rank's experts."""
        config = self.config
        device = "cpu" if config.use_cpu_initialization else "cuda"
        weight = torch.empty(self.local_count, *shape, dtype=config.params_dtype, device=device)
        if config.perform_initialization and config.use_cpu_initialization:
            # The CPU's generator is the same on all ranks, so each rank draws all experts and keeps its own.
            for expert in range(config.num_moe_experts):
                local = expert - self.first_expert
                initialize(weight[local] if 0 <= local < self.local_count else torch.empty_like(weight[0]))
        elif config.perform_initialization:
            with random.get_cuda_rng_tracker().fork(random.get_expert_parallel_rng_tracker_name()):
                initialize(weight)
        parameter = nn.Parameter(weight)
        # Without this mark, the gradient's norm would leave out some ranks' experts.
        set_tensor_model_parallel_attributes(parameter, True, dim=1, stride=1)
        vars(parameter)["allreduce"] = self.ep_group.size() == 1 and config.tensor_model_parallel_size == 1
        return parameter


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
