"""Running AutoEP's layers on our transport and kernels. DeepSpeed keeps the routers, parameters and checkpoints."""

from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.module_inject.auto_ep_layer import AutoEPMoELayer, RouterOutput
from deepspeed.moe.ep_experts import apply_expert_activation
from torch import Tensor, nn

from ep_moe.config import TransportConfig
from ep_moe.integrations.deepspeed.engine import EngineShard, ExpertEngine
from ep_moe.integrations.recognition import recognize
from ep_moe.integrations.subclassing import extend_class, forbid_save_pretrained, overrides
from ep_moe.kernels import Backend
from ep_moe.layer.model import expert_shards
from ep_moe.options import ExpertOptions
from ep_moe.transport.choice import TransportChoice, make_transport, require_default_placement


def accelerate(engine: Any, *, transport: TransportChoice = TransportConfig(), backend: Backend = "auto") -> Any:
    """Take over the token exchange and the experts of an AutoEP engine, in place. Returns the engine.

    `transport` is as in `MoE`. An engine of a `prepare`d model needs no such call, and is returned as it is.
    """
    if not isinstance(engine, DeepSpeedEngine):
        raise TypeError(f"accelerate takes the engine that deepspeed.initialize returns, not a {type(engine).__name__}")
    layers = {name: module for name, module in engine.module.named_modules() if isinstance(module, AutoEPMoELayer)}
    if not layers and not expert_shards(engine.module):
        raise ValueError('the engine has no AutoEP layers; set "expert_parallel": {"enabled": true} in its config')
    if engine.zero_optimization_stage() == 1 and not engine.zero_contiguous_gradients():
        raise ValueError('ZeRO 1 averages different experts\' gradients unless "contiguous_gradients" is true')
    for name, layer in layers.items():
        _check_servable(layer, name)
    for layer in layers.values():
        if not isinstance(layer, _AcceleratedLayer):
            sizes = layer.num_experts, layer.top_k
            built = make_transport(transport, *sizes, layer.ep_group) if layer.ep_size > 1 else None
            require_default_placement(built, "DeepSpeed")
            experts = extend_class(layer.experts, _AcceleratedExperts)
            swiglu = recognize(experts.gated, 64, interleaved=False)
            experts.attach(layer.num_experts, built, ExpertOptions(swiglu or experts.gated, backend=backend))
            extend_class(layer, _AcceleratedLayer)
    forbid_save_pretrained(engine.module)
    extend_class(engine, ExpertEngine).count_experts_in_norm()  # it may be older than this module's import
    return engine


def _check_servable(layer: AutoEPMoELayer, name: str) -> None:
    folding = getattr(layer, "folding_group_handles", None)
    if folding is not None and folding.spec.tp_size > 1:
        raise NotImplementedError(f"{name} uses folded tensor parallelism (autotp_size={folding.spec.tp_size})")
    if sorted(own := dict(layer.experts.named_parameters())) != ["w1", "w2", "w3"]:
        raise NotImplementedError(f"the experts of {name} have the parameters {list(own)}, not w1, w2 and w3")
    if getattr(layer.experts, "grouped_mm_fn", None) is not None:
        raise NotImplementedError(
            f"the experts of {name} have a grouped_mm_fn, such as fp8 or int8, which accelerate would bypass; "
            'leave out accelerate, or exclude the experts from the config\'s "quantization"'
        )


class _AcceleratedExperts(EngineShard):
    """Still called as a module, because that is when ZeRO 3 gathers its weights."""

    def forward(self: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self.run(x, ids, weights, (self.w1, self.w3), self.w2)

    def gated(self: Any, pre: Tensor) -> Tensor:
        form = self.activation, self.activation_alpha, self.activation_limit
        return apply_expert_activation(*pre.chunk(2, dim=-1), *form, fused=False)


class _AcceleratedLayer(nn.Module):
    def __getstate__(self) -> dict[str, Any]:
        """A group cannot be copied. The transport shares it with its own copy."""
        return super().__getstate__() | {"ep_group": None}

    @overrides
    def _forward(self: Any, hidden_states: Tensor) -> Any:
        width = hidden_states.shape[-1]
        x = hidden_states.reshape(-1, width)
        routing = RouterOutput(*self.router(x, self.expert_bias))
        ids, scores = routing.selected_experts, routing.top_scores
        self.tokens_per_expert += routing.num_tokens_per_expert.detach()
        if self.score_apply == "post":
            out = self.experts(x, ids, scores)
        else:  # each expert gets another multiple of the token, so each assignment is a row of its own
            rows = (x[:, None].float() * scores[..., None]).to(x.dtype).flatten(0, 1)
            ones = torch.ones(len(rows), 1, device=x.device)
            out = self.experts(rows, ids.reshape(-1, 1), ones).view(*ids.shape, width).sum(1)
        return self._finalize_output(out.to(x.dtype).view(hidden_states.shape), x, hidden_states, width)
