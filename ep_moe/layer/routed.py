"""The routed experts of `MoE`: their weights, plain or packed, and perhaps their adapters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe.config import MoEConfig, require_positive, require_positive_number
from ep_moe.distributed.collective import gather_objects
from ep_moe.dtensors import is_dtensor
from ep_moe.experts.adapters import LoraWeight, Projection
from ep_moe.formats import FORMATS, Int4Weight, Nvfp4Weight, PackedWeight
from ep_moe.initialization import initialize
from ep_moe.kernels import Backend
from ep_moe.layer.packed import store_packed, stored_packed
from ep_moe.layer.shard import ExpertShard, local_weight
from ep_moe.options import ExpertOptions
from ep_moe.transport.base import Transport

_MATRICES = ("w13", "w2")


def draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


class RoutedExperts(ExpertShard):
    """`w13`, `w2`, `b13` and `b2`, as `fused_experts` takes them."""

    w13: nn.Parameter
    w2: nn.Parameter
    is_packed = False
    lora_scale: float | None = None

    def __init__(
        self,
        config: MoEConfig,
        transport: Transport | None,
        backend: Backend,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.config = config
        options = ExpertOptions(
            activation=config.activation,
            interleaved=config.interleaved,
            precision=config.precision,
            invariant=config.invariant,
            backend=backend,
        )
        self.attach(config.num_experts, transport, options)

        def per_expert(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(self.layout.slots.local_count, *shape, device=device, dtype=dtype))

        hidden = config.hidden_size
        intermediate = config.intermediate_size
        self.w13 = per_expert(config.activation.parts * intermediate, hidden)
        self.w2 = per_expert(hidden, intermediate)
        self.b13 = per_expert(config.activation.parts * intermediate) if config.expert_bias else None
        self.b2 = per_expert(hidden) if config.expert_bias else None

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, meanwhile: Callable[[], Tensor] | None = None) -> Tensor:
        b13 = b2 = None
        if self.config.expert_bias:
            b13 = local_weight(self, "b13")
            b2 = local_weight(self, "b2")
        return self.run(x, ids, weights, self._projection("w13"), self._projection("w2"), b13, b2, meanwhile=meanwhile)

    def _projection(self, name: str) -> Projection:
        base = stored_packed(self, name)[0] if self.is_packed else local_weight(self, name)
        if self.lora_scale is None:
            return base
        a = local_weight(self, f"{name}_lora_a")
        b = local_weight(self, f"{name}_lora_b")
        return LoraWeight(base, a, b, self.lora_scale)

    def quantize(self, kind: type[PackedWeight]) -> None:
        if kind not in FORMATS.values():
            names = ", ".join(known.__name__ for known in FORMATS.values())
            raise TypeError(f"kind must be one of {names}, not {kind!r}")
        if self.is_packed:
            raise ValueError("the experts are packed already")
        self._require_plain_parameters("quantize")
        self.runner.options.check(decoded_format=kind in (Nvfp4Weight, Int4Weight))
        packed = {name: kind.quantize(getattr(self, name)) for name in _MATRICES}  # An error then changes nothing.
        for name, weight in packed.items():
            store_packed(self, name, [weight])
        self.is_packed = True
        self.trust_weights()

    def add_lora(self, rank: int, alpha: float | None) -> None:
        require_positive(rank=rank)
        alpha = rank if alpha is None else alpha
        require_positive_number(alpha=alpha)
        if self.lora_scale is not None:
            raise ValueError("the experts have an adapter already")
        self._require_plain_parameters("add_lora")
        self.runner.options.check(lora=True)
        self.requires_grad_(False)
        device = next(self.parameters()).device
        bases: list[Any] = [self._projection(name) for name in _MATRICES]
        for name, base in zip(_MATRICES, bases, strict=True):
            experts, outputs, inputs = base.shape
            # Small updates would vanish in a 16-bit adapter.
            dtype = torch.float32 if self.is_packed else torch.promote_types(base.dtype, torch.float32)
            a = torch.empty(experts, rank, inputs, device=device, dtype=dtype)
            setattr(self, f"{name}_lora_a", nn.Parameter(a))
            setattr(self, f"{name}_lora_b", nn.Parameter(a.new_zeros(experts, outputs, rank)))
        self.lora_scale = alpha / rank
        if device.type == "meta":
            return
        seed = draw_seed()
        if self.layout.has_replicas:  # An expert's replicas must start equal, and the ranks may be seeded apart.
            seed = gather_objects(seed, self.layout.group, device)[0]
        self._draw([f"{name}_lora_a" for name in _MATRICES], seed)
        self.trust_weights()

    def reset_parameters(self, seed: int | None = None) -> None:
        if self.is_packed:
            raise NotImplementedError("packed experts cannot be drawn anew; initialize the layer before quantize")
        if self.w2.is_meta:
            return
        drawn = list(_MATRICES)
        zeroed = [self.b13, self.b2]
        if self.lora_scale is not None:
            drawn += [f"{name}_lora_a" for name in _MATRICES]
            zeroed += [getattr(self, f"{name}_lora_b") for name in _MATRICES]
        self._draw(drawn, draw_seed() if seed is None else seed)
        initialize((), zeroed, None)
        self.trust_weights()

    def _draw(self, names: list[str], seed: int) -> None:
        """Each expert has a random stream of its own, so it is the same on whichever rank holds it."""
        weights = [getattr(self, name) for name in names]
        generator = torch.Generator(weights[0].device)
        for number, expert in enumerate(self.layout.local_experts):
            generator.manual_seed(seed + 1 + expert)
            for weight in weights:
                whole = torch.empty(weight.shape[1:], dtype=weight.dtype, device=weight.device)
                initialize([whole], (), generator)
                _store_expert(weight.detach(), number, whole)

    def _require_plain_parameters(self, method: str) -> None:
        if any(map(is_dtensor, self.parameters())):
            raise ValueError(f"call {method} before the layer is sharded")


def _store_expert(weight: Any, number: int, whole: Tensor) -> None:
    """Write this rank's `number`-th expert. In a DTensor, they are cut evenly over the first dimension of its mesh."""
    if not is_dtensor(weight):
        weight[number] = whole
        return
    local = weight.to_local()
    mesh = weight.device_mesh
    dim = weight.placements[0].dim
    if dim:
        local[number] = whole.chunk(mesh.size(0), dim - 1)[mesh.get_local_rank(0)]
    elif number // len(local) == mesh.get_local_rank(0):
        local[number % len(local)] = whole
