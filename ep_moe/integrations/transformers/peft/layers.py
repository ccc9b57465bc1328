"""PEFT's LoRA on the experts as `LoraWeight`s. PEFT still builds, names, switches and merges the adapters.

For a weight `[E, out, in]`, PEFT's A is `[E * r, in]` and its B is `[out, r * E]`. They stay so on one device. Across
ranks they are cut to `[local experts, r, in]` and `[local experts, out, r]`, like every other tensor of the experts.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraModel, PeftModel
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers.utils.versions import require_version

from ep_moe.dtensors import is_dtensor
from ep_moe.integrations.private import transformers as private_names
from ep_moe.integrations.subclassing import extend_class, overrides
from ep_moe.integrations.transformers.exporting.plain import own_experts
from ep_moe.integrations.transformers.interface import Factors, expert_modules
from ep_moe.integrations.transformers.packing import matrix_names, matrix_shape, unpack_experts
from ep_moe.integrations.transformers.peft.hotswap import serve_hotswapping
from ep_moe.integrations.transformers.peft.saving import WithAllExperts, as_in_peft
from ep_moe.integrations.transformers.plugins import plugin_of
from ep_moe.layer.guards.shares import experts_in, own_part
from ep_moe.layer.hosts import sharding_host
from ep_moe.layer.packed import is_packed
from ep_moe.layer.shard import ExpertShard, local_weight
from ep_moe.options import ExpertOptions


def notice(module: nn.Module, child: nn.Module) -> None:
    """Call this as `module` takes `child` in, which PEFT's classes do before they touch it."""
    if isinstance(module, (LoraModel, PeftModel)) and any(map(_is_ours, expert_modules(child).values())):
        if isinstance(module, LoraModel):
            extend_class(module, _Tuner)
        else:
            vars(module).pop("save_pretrained", None)  # `parallelize` has put a refusal there.
            extend_class(module, WithAllExperts)


def adopt_all(model: nn.Module) -> None:
    """For a model that had its adapters before it was parallelized."""
    for module in list(model.modules()):  # This goes from the outside in.
        for child in module.children():
            notice(module, child)
            if isinstance(child, ParamWrapper) and not isinstance(module, ParamWrapper):
                _adopt(child)


def _is_ours(experts: Any) -> bool:
    return _options_of(experts) is not None


def _options_of(experts: Any) -> ExpertOptions | None:
    """None unless the module is one of experts, and ep_moe runs its adapters."""
    if isinstance(experts, ExpertShard):
        return experts.runner.options
    plugin = plugin_of(experts) if hasattr(experts, "is_concatenated") else None
    if plugin is None or any(map(sharding_host, experts.parameters())):
        return None
    return plugin.chosen


def _require_adaptable(model: nn.Module, targets: Iterable[str]) -> None:
    """Raise if one of `targets`, a config's `target_parameters`, names experts whose options rule out LoRA."""
    endings = tuple(f".{target}" for target in targets)
    for prefix, experts in expert_modules(model).items():
        options = _options_of(experts)
        if options is not None and any(f".{prefix}.{name}".endswith(endings) for name in matrix_names(experts)):
            options.check(lora=True)


class _Tuner:
    """Lets PEFT make each adapter as for one device, from the same random numbers, and then takes it over."""

    @overrides
    def _prepare_model(self: Any, peft_config: Any, model: nn.Module) -> None:
        """PEFT calls this once the config is final, and before it changes the model."""
        _require_adaptable(model, peft_config.target_parameters or ())
        super()._prepare_model(peft_config, model)  # type: ignore[misc]

    @overrides
    def _inject_parameters(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _whole_stand_ins(self.model):
            return super()._inject_parameters(*args, **kwargs)  # type: ignore[misc]

    @overrides
    def _create_and_replace(self: Any, *args: Any, **kwargs: Any) -> None:
        super()._create_and_replace(*args, **kwargs)  # type: ignore[misc]
        if kwargs.get("parameter_name"):
            _adopt(self.model.get_submodule(kwargs["current_key"].rpartition(".")[0]))


@contextmanager
def _whole_stand_ins(model: nn.Module) -> Iterator[None]:
    """Show each cut or packed matrix as a parameter with all experts and no memory."""
    shards: list[Any] = [module for module in expert_modules(model).values() if isinstance(module, ExpertShard)]
    for shard in shards:
        for host in filter(None, map(sharding_host, shard.parameters())):
            raise ValueError(f"{host} already holds the experts; add the adapter first")
    dtype = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())
    real = {shard: shard._parameters for shard in shards}
    try:
        for shard in shards:
            like = next(shard.parameters())
            stand_ins = {}
            one = torch.empty((), dtype=dtype if is_packed(shard) else like.dtype, device=like.device)
            for name in matrix_names(shard):
                shape = shard.layout.num_experts, *matrix_shape(shard, name)
                stand_ins[name] = nn.Parameter(one.expand(shape), requires_grad=False)
            shard._parameters = real[shard] | stand_ins
        yield
    finally:
        for shard, parameters in real.items():
            shard._parameters = parameters


def _adopt(outermost: Any) -> None:
    """PEFT nests one wrapper around the experts for each of their matrices."""
    experts = outermost.get_base_layer()
    wrapper = outermost
    while _is_ours(experts) and wrapper is not experts:
        if wrapper.parameter_name in matrix_names(experts):
            extend_class(wrapper, _FusedWrapper).take_over()
        elif isinstance(experts, ExpertShard):
            raise NotImplementedError(f"LoRA on {wrapper.parameter_name} would mix experts; target only their matrices")
        wrapper = wrapper.base_layer
    if isinstance(experts, ExpertShard):
        vars(experts)["wrapper"] = outermost


class _FusedWrapper(ParamWrapper):
    def take_over(self) -> None:
        require_version("peft>=0.22", "ep_moe's LoRA on the experts needs it: pip install --upgrade peft")
        private_names.PEFT.require()
        serve_hotswapping()
        self.base_dtype = self.get_param().dtype
        for letter, factors in (("A", self.lora_A), ("B", self.lora_B)):
            for linear in factors.values():
                if self._held is not None and linear.weight.dim() == 2:
                    linear.weight = nn.Parameter(self._cut(letter, linear.weight), linear.weight.requires_grad)

    @property
    def _held(self) -> list[int] | None:
        """This rank's experts, or None on one device."""
        experts = self.get_base_layer()
        if not isinstance(experts, ExpertShard) or experts.layout.group is None:
            return None
        return experts.layout.local_experts

    def _cut(self, letter: str, whole: Tensor) -> Tensor:
        return _stacked(letter, whole.detach(), self.num_experts)[self._held].contiguous()

    def fit_factor(self, letter: str, adapter: str, whole: Tensor) -> Tensor:
        """A factor in PEFT's format, as this module holds `adapter`'s. Zeros pad a lower rank to the present one."""
        rank_dim = 1 if letter == "A" else 2
        present = getattr(self, f"lora_{letter}")[adapter].weight
        stacked = _stacked(letter, whole, self.num_experts)
        padding = list(stacked.shape)
        padding[rank_dim] = max(_stacked(letter, present, self.num_experts).shape[rank_dim] - padding[rank_dim], 0)
        stacked = torch.cat([stacked, stacked.new_zeros(padding)], rank_dim)
        return as_in_peft(letter, stacked) if self._held is None else stacked[self._held]

    def _factors(self, adapter: str, read: Callable[[nn.Module, str], Tensor] = getattr) -> Factors:
        a = read(self.lora_A[adapter], "weight")
        b = read(self.lora_B[adapter], "weight")
        return Factors(_stacked("A", a, self.num_experts), _stacked("B", b, self.num_experts), self.scaling[adapter])

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        active = [adapter for adapter in self.active_adapters if adapter in self.lora_A]
        if self.disable_adapters or self.merged or not active or not _is_ours(self.get_base_layer()):
            return super().forward(x, *args, **kwargs)
        self._check_forward_args(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        factors = _joined([self._factors(adapter, local_weight) for adapter in active])
        return self.base_layer(x, *args, **kwargs, **{f"{self.parameter_name}_lora": factors})

    @overrides
    def get_param(self) -> Tensor:
        """Once the adapter is made, PEFT asks a packed matrix only for its device."""
        experts = self.get_base_layer()
        return getattr(experts, self.parameter_name, next(experts.parameters()))

    @overrides
    def get_delta_weight(self, adapter_name: str, *args: Any, **kwargs: Any) -> Tensor:
        a, b, scale = self._factors(adapter_name)
        weight = self.get_param()
        delta = (scale * own_experts(b) @ own_experts(a)).to(weight.dtype)
        delta = delta.mT if self.get_base_layer().is_transposed else delta
        if not isinstance(weight, DTensor):
            return delta
        as_ours = [*[Replicate()] * (weight.device_mesh.ndim - 1), Shard(0)]
        return DTensor.from_local(delta, weight.device_mesh, as_ours).redistribute(placements=weight.placements)

    @overrides
    def merge(self, *args: Any, **kwargs: Any) -> None:
        if is_packed(self.get_base_layer()):
            raise NotImplementedError("packing would round a merged adapter away; use merge_and_unload, which unpacks")
        super().merge(*args, **kwargs)

    @overrides
    def unload_and_optionally_merge_module(self, merge: bool, *args: Any, **kwargs: Any) -> nn.Module:
        experts = self.get_base_layer()
        if merge and is_packed(experts):
            if any(map(is_dtensor, experts.parameters())):
                raise NotImplementedError("FSDP2 cannot unpack experts; save the adapter, and merge it without FSDP2")
            unpack_experts(experts, self.base_dtype)
        super().unload_and_optionally_merge_module(merge, *args, **kwargs)
        vars(experts).pop("wrapper", None)
        return experts

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        experts = self.get_base_layer()
        if isinstance(experts, ExpertShard) and experts.is_split and not kwargs.get("keep_vars"):
            factors = (name for name, _ in self.named_parameters() if name.startswith(("lora_A.", "lora_B.")))
            experts.mark_shares(state, kwargs.get("prefix", ""), factors)
        return state

    @overrides
    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, local_metadata: Any, *args: Any
    ) -> None:
        """Cut what is in PEFT's format. What is cut already must come from `state_dict()`, which says whose it is."""
        for letter in "AB" if self._held is not None else ():
            for key in [key for key in state_dict if key.startswith(f"{prefix}lora_{letter}.")]:
                if state_dict[key].dim() == 2:
                    state_dict[key] = self._cut(letter, state_dict[key])
                elif experts_in(state_dict[key]) is not None:
                    state_dict[key] = own_part(key, state_dict[key], self.get_base_layer().holding)
                elif not (local_metadata or is_dtensor(state_dict[key])) and self.get_base_layer().is_split:
                    raise ValueError(f"{key} has only one rank's experts; save with save_pretrained on every rank")
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)


def _joined(adapters: list[Factors]) -> Factors:
    """Several active adapters are one whose rank is the sum of theirs."""
    if len(adapters) == 1:
        return adapters[0]
    a = torch.cat([adapter.a for adapter in adapters], 1)
    b = torch.cat([adapter.b * adapter.scale for adapter in adapters], 2)
    return Factors(a, b, 1.0)


def _stacked(letter: str, factor: Tensor, experts: int) -> Tensor:
    """A view with the experts first."""
    if factor.dim() == 3:
        return factor
    if factor.shape[letter == "B"] % experts:
        raise ValueError(f"an adapter's {letter} of {list(factor.shape)} is not for {experts} experts")
    return factor.unflatten(0, (experts, -1)) if letter == "A" else factor.unflatten(1, (-1, experts)).permute(2, 0, 1)
