"""Cutting a model's expert modules down to one rank's share. The routers stay as they are."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_utils import is_fsdp_enabled

from ep_moe.config import TransportConfig
from ep_moe.dtensors import is_dtensor
from ep_moe.integrations.host_options import checked_options
from ep_moe.integrations.subclassing import extend_class, forbid_save_pretrained, overrides
from ep_moe.integrations.transformers.activations import has_norm
from ep_moe.integrations.transformers.generation.lockstep import InLockstep, WithoutContinuousBatching, spread_group
from ep_moe.integrations.transformers.interface import (
    Factors,
    check_servable,
    expert_modules,
    experts_per_row,
    is_peft_imported,
    runner_arguments,
)
from ep_moe.integrations.transformers.loading.describing import note_origin
from ep_moe.integrations.transformers.records import experts_record
from ep_moe.integrations.transformers.runners import options_for
from ep_moe.kernels import Backend
from ep_moe.layer.model import expert_shards, parameters_elsewhere
from ep_moe.layer.ownership import expert_tensors
from ep_moe.layer.shard import ExpertShard
from ep_moe.layout.choice import PlacementChoice
from ep_moe.layout.expert_layout import ExpertLayout
from ep_moe.options import ExpertOptions
from ep_moe.pipeline.runner import share_error
from ep_moe.transport.base import Transport
from ep_moe.transport.choice import TransportChoice, make_transports

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    group: ProcessGroup,
    *,
    transport: TransportChoice = TransportConfig(),
    placement: PlacementChoice | None = None,
    backend: Backend = "auto",
    **options: Any,
) -> Model:
    """Keep only this rank's experts of `model`, in place, and reach the others through `group`.

    Every rank must start from the same weights. From then on each forward and backward is a collective.
    Build the optimizer afterwards: the experts' parameters are replaced. `transport` and `placement` are as in `MoE`.
    The latter may also map the name of each module of experts to its own, or be a file from `ep-moe balance`.
    `backend` and the other `options`, `precision` and `invariant`, are as in `fused_experts`. They apply to the experts
    alone. If the model cannot run with them, this raises and leaves it as it was.
    """
    chosen = checked_options({"backend": backend, **options}, transport)
    if is_fsdp_enabled() and getattr(model, "name_or_path", None):
        raise ValueError(
            "with FSDP's cpu_ram_efficient_loading, transformers loads only the first rank's weights; turn that off, "
            "or load the model with ep_moe.integrations.transformers.from_pretrained"
        )
    transports = transports_for(model, group, transport, placement, chosen)
    if isinstance(model, PreTrainedModel):
        note_origin(model)
    keep_shares(model, transports, chosen)
    guard(model)
    if is_peft_imported():
        from ep_moe.integrations.transformers.peft.layers import adopt_all

        adopt_all(model)
    return model


def transports_for(
    model: nn.Module,
    group: ProcessGroup,
    transport: TransportChoice,
    placement: PlacementChoice | None,
    chosen: ExpertOptions,
) -> dict[str, Transport]:
    """One for each module of experts. Raises if any of them cannot run so, and changes nothing of the model."""
    modules = _servable_experts(model)
    layers = {name: len(module.down_proj) for name, module in modules.items()}
    top_k = experts_per_row(next(iter(modules.values())), chosen)
    transports = make_transports(transport, layers, top_k, group, placement)
    for name, module in modules.items():
        options, _ = options_for(module, chosen)
        has_adapter = name.endswith(".base_layer")  # PEFT's wrapper holds the module under this name.
        options.check(lora=has_adapter, fp8_dispatch=transports[name].fp8)
    return transports


def keep_shares(model: nn.Module, transports: dict[str, Transport], chosen: ExpertOptions) -> None:
    for prefix, transport in transports.items():
        module = model.get_submodule(prefix)
        dense_parts = _dense_parts(module, transport.num_experts)
        shard = extend_class(module, _InterfaceShard)
        shard.dense_parts = dense_parts
        _cut(shard, prefix, transport)
        shard.build_runner(transport, chosen)


def _dense_parts(module: nn.Module, num_experts: int) -> tuple[str, ...]:
    """What stays whole on every rank, in a module that still has all its experts."""
    parts = list(getattr(module, "dense_parts", ()))
    parts += [name for name, _ in module.named_children() if name != "parametrizations"]
    if has_norm(module):  # That norm looks its tensors up by the experts' global ids.
        parts += [name for name, _ in module.named_buffers(recurse=False)]
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if tensor.shape[:1] != (num_experts,):
            parts.append(name)
    return tuple(parts)


@torch.no_grad()
def _cut(shard: ExpertShard, prefix: str, transport: Transport) -> None:
    shard.layout = ExpertLayout(transport.num_experts)  # It still holds them all.
    mine = transport.layout.local_experts
    computed = {name: getattr(shard, name)[mine] for name in getattr(shard, "parametrizations", ())}
    for name, whole in expert_tensors(shard).items():
        owner, _, attribute = name.rpartition(".")
        share = whole[mine]
        if isinstance(whole, nn.Parameter):
            share = nn.Parameter(share, whole.requires_grad)
        setattr(shard.get_submodule(owner), attribute, share)
    for name, want in computed.items():
        if not torch.allclose(getattr(shard, name), want, rtol=0.01, atol=1e-5):
            raise NotImplementedError(f"the parametrization of {prefix}.{name} mixes experts, or is random")


def guard(model: nn.Module) -> None:
    """Take over the methods of transformers that assume a whole model, and note the weights for later audits."""
    forbid_save_pretrained(model)
    for part in model.modules():
        if getattr(type(part), "generate", None) is GenerationMixin.generate and spread_group(part):
            extend_class(part, InLockstep)
        if isinstance(part, GenerationMixin) and spread_group(part):
            extend_class(part, WithoutContinuousBatching)
        if isinstance(part, PreTrainedModel) and expert_shards(part):
            extend_class(part, _ShardedModel)
        if isinstance(part, ExpertShard):
            part.trust_weights()


class _ShardedModel:
    @overrides
    def num_parameters(self: Any, only_trainable: bool = False, *args: Any, **kwargs: Any) -> int:
        here = super().num_parameters(only_trainable, *args, **kwargs)  # type: ignore[misc]
        return here + parameters_elsewhere(self, only_trainable)

    @overrides
    def load_adapter(self: Any, *args: Any, **kwargs: Any) -> Any:
        """transformers' own loader compares shapes before a module can cut its share."""
        try:
            return super().load_adapter(*args, **kwargs)  # type: ignore[misc]
        except RuntimeError as error:
            if any(shard.wrapper for shard in expert_shards(self).values()):
                raise RuntimeError("load an adapter of the experts with peft.PeftModel.from_pretrained") from error
            raise


def _servable_experts(model: nn.Module) -> dict[str, Any]:
    """All of the model's expert modules. Raises before anything is changed if one cannot be sharded."""
    modules = expert_modules(model)
    if not modules:
        raise ValueError(
            f"{type(model).__name__} is not a Mixture-of-Experts model that uses transformers' experts interface"
        )
    for name, module in modules.items():
        if isinstance(module, ExpertShard) or is_dtensor(module.down_proj):
            raise ValueError(f"{name} is already spread over ranks")
        if "forward" in vars(module):
            raise NotImplementedError(f"ep_moe cannot run {name}: something else, such as a device map, wraps it")
        check_servable(module, f"{name} ({type(module).__name__})")
    return modules


class _InterfaceShard(ExpertShard):
    """Ignores `experts_implementation`, since any other would run a share of the experts as if it were all."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **adapters: Factors) -> Tensor:
        record = experts_record(self)
        if not record.probe_holds_for(self):
            self._follow_activation(hidden_states)
        routed = hidden_states, top_k_index, top_k_weights
        arguments = runner_arguments(self, record.probe, *routed, self.layout.num_experts, adapters)
        return self.run(*arguments).to(hidden_states.dtype)

    def build_runner(self, transport: Transport | None, chosen: ExpertOptions) -> None:
        options, probe = options_for(self, chosen)
        self.attach(self.layout.num_experts, transport, options)
        experts_record(self).probe = probe

    @torch.compiler.disable
    def _follow_activation(self, hidden: Tensor) -> None:
        """If the new activation does not combine with the other options, that raises on every rank."""
        try:
            self.build_runner(self.transport, self.runner.options)
        except Exception as error:
            share_error(self.transport, error, hidden)
            raise
