"""The expert that every token visits."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ep_moe.config import MoEConfig, RouterConfig
from ep_moe.initialization import initialize
from ep_moe.kernels import Backend
from ep_moe.pipeline.functions import fused_experts
from ep_moe.routing.choose import choose_experts

_GATE = RouterConfig("sigmoid", normalize=False)


class SharedExpert(nn.Module):
    """A dense block with the routed experts' activation, whole on every rank. `w13` has the gate rows first."""

    def __init__(
        self, config: MoEConfig, backend: Backend, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        assert config.shared_expert is not None
        self.activation, self.invariant, self.backend = config.activation, config.invariant, backend
        hidden, inter = config.hidden_size, config.shared_expert.intermediate_size
        self.w13 = nn.Parameter(torch.empty(self.activation.parts * inter, hidden, device=device, dtype=dtype))
        self.w2 = nn.Parameter(self.w13.new_empty(hidden, inter))
        self.gate = nn.Parameter(self.w13.new_empty(1, hidden)) if config.shared_expert.gated else None

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        initialize(self.parameters(), (), generator)

    def forward(self, x: Tensor) -> Tensor:
        if self.invariant:
            return self._as_routed(x)
        out = linear(self.activation(*linear(x, self.w13).chunk(self.activation.parts, dim=-1)), self.w2)
        return out if self.gate is None else out * linear(x, self.gate).sigmoid()

    def _as_routed(self, x: Tensor) -> Tensor:
        """As a layer of one expert, whose router is the gate: torch's own GEMMs are not invariant."""
        if self.gate is None:
            ids, weights = x.new_zeros(x.shape[0], 1, dtype=torch.int32), x.new_ones(x.shape[0], 1)
        else:
            ids, weights, _, _ = choose_experts(self.backend, x, self.gate, None, None, _GATE, 1, None, None, True)
        w13, w2 = self.w13[None], self.w2[None]
        return fused_experts(x, w13, w2, ids, weights, activation=self.activation, backend=self.backend, invariant=True)
