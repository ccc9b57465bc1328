"""The router module: its weights, its counters and loss-free balancing."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ep_moe.autograd import in_backward
from ep_moe.config import MoEConfig
from ep_moe.initialization import initialize
from ep_moe.kernels import Backend
from ep_moe.routing import operators
from ep_moe.routing.choose import choose_experts
from ep_moe.routing.result import Routing


class Router(nn.Module):
    """Scores every token against all experts, in fp32, and picks the best.

    Attributes:
        load: `[E]`, how often this rank's tokens chose each expert since `reset_counters`.
        dropped: `[E]`, how many of those choices the capacity dropped.
        selection_bias: `[E]` in fp32, if the config asks for it. `update_selection_bias` moves it.
    """

    load: Tensor
    dropped: Tensor
    selection_bias: Tensor | None
    _load_since_update: Tensor

    def __init__(
        self, config: MoEConfig, backend: Backend, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.config = config.router
        self.top_k = config.top_k
        self.backend = backend
        self.invariant = config.invariant
        self.weight = nn.Parameter(torch.empty(config.num_experts, config.hidden_size, device=device, dtype=dtype))
        per_expert = self.weight.new_zeros(config.num_experts)
        self.bias = nn.Parameter(per_expert.clone()) if self.config.logit_bias else None
        self.register_buffer("selection_bias", per_expert.float() if self.config.selection_bias else None)
        for counter in ("load", "dropped", "_load_since_update"):
            self.register_buffer(counter, per_expert.long(), persistent=False)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        initialize([self.weight], (self.bias, *self.buffers()), generator)

    def forward(self, x: Tensor, mask: Tensor | None = None, ids: Tensor | None = None) -> Routing:
        """For `x [T, H]`. The boolean `mask [T]` and the int64 `ids [T, K]` must be contiguous."""
        given = ids
        ids, weights, logits, load = choose_experts(
            self.backend,
            x,
            self.weight,
            self.bias,
            self.selection_bias,
            self.config,
            self.top_k,
            mask,
            given,
            self.invariant,
        )
        count(self.load, load)
        if self.training and self.selection_bias is not None:
            count(self._load_since_update, load)
        if self.config.capacity_factor is not None:
            capacity = (self.config.capacity_factor * load.sum().double() / len(load)).ceil().long()
            queued = load
            if given is not None:  # What the recorded call dropped stays dropped, and takes no room.
                was_dropped = (given == -1) & (ids >= 0)
                queued = load.index_add(0, ids.where(was_dropped, 0).flatten(), -was_dropped.flatten().long())
                ids = ids.masked_fill(was_dropped, -1)
            drop_latest = operators.traced_drop_latest if torch.compiler.is_compiling() else operators.drop_latest
            ids = drop_latest(ids, len(load), capacity, self.backend)
            count(self.dropped, load - queued.minimum(capacity))
        return Routing(ids, weights, logits, load, self.config.score)

    def update_selection_bias(self, rate: float, *groups: ProcessGroup) -> None:
        """The load is summed over each of the `groups` in turn."""
        if self.selection_bias is None:
            raise RuntimeError("this router has no selection bias; set RouterConfig(selection_bias=True)")
        load = self._load_since_update
        for group in groups:
            dist.all_reduce(load, group=group)
        self.selection_bias += rate * (load.sum() - len(load) * load).sign()
        load.zero_()

    def counters(self) -> list[Tensor]:
        """The buffers that differ from rank to rank."""
        return [self.load, self.dropped, self._load_since_update]

    def reset_counters(self) -> None:
        self.load.zero_()
        self.dropped.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Buffers move, but keep their values: bf16 would swallow the bias's steps, and `to_empty` leaves garbage."""
        before = dict(self.named_buffers())
        super()._apply(fn, recurse)
        for name, old in before.items():
            setattr(self, name, _moved(old, getattr(self, name).device))
        return self

    def _load_from_state_dict(self, *args: Any) -> None:
        """No `state_dict` has the counters, so `assign=True` would leave them on the meta device."""
        super()._load_from_state_dict(*args)
        for name, buffer in self.named_buffers():
            setattr(self, name, _moved(buffer.float() if buffer.is_floating_point() else buffer, self.weight.device))


def count(counter: Tensor, counts: Tensor) -> None:
    """Add to `counter`, unless activation checkpointing is running the forward again during the backward."""
    if torch.compiler.is_compiling():
        operators.count(counter, counts)
    elif not in_backward():
        counter.add_(counts)


def _moved(buffer: Tensor, device: torch.device) -> Tensor:
    return torch.zeros_like(buffer, device=device) if buffer.is_meta else buffer.to(device)
