"""Running AutoEP's layers on our transport and kernels. DeepSpeed keeps the routers, parameters and checkpoints."""

import functools
from collections.abc import Mapping
from typing import Any, Unpack

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.module_inject.auto_ep_layer import AutoEPMoELayer, RouterOutput
from deepspeed.moe.ep_experts import apply_expert_activation
from torch import Tensor, nn

from ep_moe.config import TransportConfig
from ep_moe.integrations.deepspeed.engine import EngineShard, ExpertEngine
from ep_moe.integrations.host_options import HostOptions, build_runner, checked_options
from ep_moe.integrations.recognition import recognize
from ep_moe.integrations.subclassing import extend_class, forbid_save_pretrained, overrides
from ep_moe.layer.model import expert_shards
from ep_moe.options import Activation
from ep_moe.transport.choice import TransportChoice

_PROBED_WIDTH = 64


def accelerate(engine: Any, *, transport: TransportChoice = TransportConfig(), **options: Unpack[HostOptions]) -> Any:
    """Take over the token exchange and the experts of an AutoEP engine, in place. Returns the engine.

    `transport` is as in `MoE`, and `precision`, `invariant` and `backend` are as in `fused_experts`. An engine of a
    `prepare`d model needs no such call, and is returned as it is. An error leaves the engine unchanged.
    """
    if not isinstance(engine, DeepSpeedEngine):
        raise TypeError(f"accelerate takes the engine that deepspeed.initialize returns, not a {type(engine).__name__}")
    chosen = checked_options(options, transport)
    layers = {name: module for name, module in engine.module.named_modules() if isinstance(module, AutoEPMoELayer)}
    if not layers and not expert_shards(engine.module):
        raise ValueError('the engine has no AutoEP layers; set "expert_parallel": {"enabled": true} in its config')
    if engine.zero_optimization_stage() == 1 and not engine.zero_contiguous_gradients():
        raise ValueError('ZeRO 1 averages different experts\' gradients unless "contiguous_gradients" is true')
    _require_same_options(engine.module, options)
    for name, layer in layers.items():
        _require_servable(layer, name)

    runners = {}
    for layer in layers.values():
        if not isinstance(layer, _AcceleratedLayer):
            layer_options = chosen._replace(activation=_activation_of(layer.experts))
            group = layer.ep_group if layer.ep_size > 1 else None
            runners[layer] = build_runner("DeepSpeed", layer_options, transport, layer.num_experts, layer.top_k, group)

    for layer, runner in runners.items():
        extend_class(layer.experts, _AcceleratedExperts).hold(layer.num_experts, runner)
        extend_class(layer, _AcceleratedLayer)
    forbid_save_pretrained(engine.module)
    # The engine may have been built before this module was imported.
    extend_class(engine, ExpertEngine).count_experts_in_norm()
    return engine


def _require_same_options(model: nn.Module, options: Mapping[str, object]) -> None:
    """Experts that already run on ep_moe keep their options, so another value would be ignored."""
    for name, shard in expert_shards(model).items():
        for option, wanted in options.items():
            present = getattr(shard.runner.options, option)
            if present != wanted:
                raise ValueError(
                    f"{name} already runs on ep_moe with {option}={present!r}; "
                    f"pass {option}={wanted!r} where its layer is built, or to the first accelerate"
                )


def _require_servable(layer: AutoEPMoELayer, name: str) -> None:
    folding = getattr(layer, "folding_group_handles", None)
    if folding is not None and folding.spec.tp_size > 1:
        raise NotImplementedError(f"{name} uses folded tensor parallelism (autotp_size={folding.spec.tp_size})")
    parameters = list(dict(layer.experts.named_parameters()))
    if sorted(parameters) != ["w1", "w2", "w3"]:
        raise NotImplementedError(f"the experts of {name} have the parameters {parameters}, not w1, w2 and w3")
    if getattr(layer.experts, "grouped_mm_fn", None) is not None:
        raise NotImplementedError(
            f"the experts of {name} have a grouped_mm_fn, such as fp8 or int8, which accelerate would bypass; "
            'leave out accelerate, or exclude the experts from the config\'s "quantization"'
        )


def _activation_of(experts: Any) -> Activation:
    """The fused activation that equals the experts' own, if there is one. Otherwise DeepSpeed's function."""
    stock = functools.partial(_activate, experts.activation, experts.activation_alpha, experts.activation_limit)
    return recognize(stock, _PROBED_WIDTH, interleaved=False) or stock


def _activate(name: str, alpha: float, limit: float, pre_activation: Tensor) -> Tensor:
    gate, up = pre_activation.chunk(2, dim=-1)
    return apply_expert_activation(gate, up, name, alpha, limit, fused=False)


class _AcceleratedExperts(EngineShard):
    """The layer still calls this as a module, because that is when ZeRO 3 gathers its weights."""

    def forward(self: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self.run(x, ids, weights, (self.w1, self.w3), self.w2)


class _AcceleratedLayer(nn.Module):
    def __getstate__(self) -> dict[str, Any]:
        """A group cannot be copied. The transport shares it with its own copy."""
        return super().__getstate__() | {"ep_group": None}

    @overrides
    def _forward(self: Any, hidden_states: Tensor) -> Any:
        width = hidden_states.shape[-1]
        x = hidden_states.reshape(-1, width)
        routing = RouterOutput(*self.router(x, self.expert_bias))
        self.tokens_per_expert += routing.num_tokens_per_expert.detach()
        if self.score_apply == "post":
            out = self.experts(x, routing.selected_experts, routing.top_scores)
        else:
            out = _with_scaled_inputs(self.experts, x, routing.selected_experts, routing.top_scores)
        return self._finalize_output(out.to(x.dtype).view(hidden_states.shape), x, hidden_states, width)


def _with_scaled_inputs(experts: _AcceleratedExperts, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    """Each expert gets another multiple of the token, so each assignment is a row of its own."""
    rows = (x[:, None].float() * scores[..., None]).to(x.dtype).flatten(0, 1)
    ones = torch.ones(len(rows), 1, device=x.device)
    outputs = experts(rows, ids.reshape(-1, 1), ones).view(*ids.shape, x.shape[1])
    if experts.runner.options.invariant:  # On a GPU, the order of `sum` depends on the count of tokens.
        return functools.reduce(torch.add, outputs.float().unbind(1))
    return outputs.sum(1)
