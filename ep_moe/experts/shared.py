"""The expert that every token visits."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ep_moe.activation import SwiGLU
from ep_moe.config import SharedExpertConfig
from ep_moe.initialization import initialize


class SharedExpert(nn.Module):
    """A dense SwiGLU block, whole on every rank. `w13` has the gate rows first."""

    def __init__(
        self,
        hidden_size: int,
        config: SharedExpertConfig,
        activation: SwiGLU,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.activation = activation
        self.w13 = nn.Parameter(torch.empty(2 * config.intermediate_size, hidden_size, device=device, dtype=dtype))
        self.w2 = nn.Parameter(self.w13.new_empty(hidden_size, config.intermediate_size))
        self.gate = nn.Parameter(self.w13.new_empty(1, hidden_size)) if config.gated else None

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        initialize(self.parameters(), (), generator)

    def forward(self, x: Tensor) -> Tensor:
        out = linear(self.activation(*linear(x, self.w13).chunk(2, dim=-1)), self.w2)
        return out if self.gate is None else out * linear(x, self.gate).sigmoid()
