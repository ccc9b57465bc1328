"""Finding out whether the norm after a module's experts is one that the kernels fuse, and reading it for a call."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from ep_moe.integrations.subclassing import overriding
from ep_moe.kernels.types import Norm
from ep_moe.layer.shard import ExpertShard, local_weight
from ep_moe.layout.expert_layout import ExpertLayout

_PROBED_EXPERTS = 3


@dataclass(frozen=True)
class FusedNorm:
    """An RMS norm whose scale is `offset + weight`. Its `weight` is `[H]`, or has a row for each expert."""

    name: str  # This is the norm's name within the module of experts.
    code: tuple[Callable[..., Tensor], ...]
    eps: float
    offset: float
    scales_before: bool

    def holds_for(self, module: Any) -> bool:
        norm = module._modules.get(self.name)
        if norm is None or not _is_plain(norm, forward_hooks=int(isinstance(norm, FSDPModule))):
            return False
        return _code_of(module, norm) == self.code and norm.eps == self.eps

    def for_call(self, module: Any, local_count: int) -> Norm:
        norm = module._modules[self.name]
        scale = _gathered_weight(norm) if isinstance(norm, FSDPModule) else local_weight(norm, "weight")
        if scale.dim() == 1:
            scale = scale.expand(local_count, -1)
        elif isinstance(module, ExpertShard):  # The weight is whole on every rank.
            scale = scale[_local_experts(module.layout, scale.device)]
        scale = self.offset + scale if self.offset else scale.contiguous()
        eps = scale.new_full((local_count,), self.eps, dtype=torch.promote_types(scale.dtype, torch.float32))
        return Norm(scale, None, eps) if self.scales_before else Norm(None, scale, eps)


@torch.no_grad()
def recognize_norm(module: Any) -> FusedNorm | None:
    """The fused norm that equals the module's, with a random weight in place of its own, if there is one."""
    candidates = [(name, child) for name, child in module.named_children() if hasattr(child, "eps")]
    if len(candidates) != 1:
        return None
    name, norm = candidates[0]
    tensors = [key for key, _ in (*norm.named_parameters(), *norm.named_buffers())]
    if tensors != ["weight"] or norm.weight.dim() not in (1, 2) or type(norm.eps) is not float or not _is_plain(norm):
        return None

    generator = torch.Generator().manual_seed(0)
    width = norm.weight.shape[-1]
    rows = torch.randn(16, width, dtype=torch.float32, device="cpu", generator=generator)
    rows *= torch.logspace(-6, 3, len(rows), dtype=torch.float32, device="cpu")[:, None]  # The small ones show `eps`.
    experts = torch.arange(len(rows), device="cpu") % _PROBED_EXPERTS
    weight = torch.randn(_PROBED_EXPERTS, width, dtype=torch.float32, device="cpu", generator=generator)
    is_shared = norm.weight.dim() == 1
    with overriding(norm, _parameters={"weight": weight[0] if is_shared else weight}):
        got = module._apply_post_expert_norm(rows.clone(), experts)

    for offset, scales_before in itertools.product((0.0, 1.0), (False, True)):
        scale = offset + (weight[0] if is_shared else weight[experts])
        normed = torch.nn.functional.rms_norm(rows * scale if scales_before else rows, (width,), eps=norm.eps)
        want = normed if scales_before else normed * scale
        if got.shape == want.shape and bool(((got - want).norm(dim=1) <= 1e-5 * want.norm(dim=1)).all()):
            return FusedNorm(name, _code_of(module, norm), norm.eps, offset, scales_before)
    return None


def _local_experts(layout: ExpertLayout, device: torch.device) -> Tensor | list[int]:
    """An eager call would have to copy a list to the device. torch.compile keeps it there, and cannot build a table."""
    return layout.local_experts if torch.compiler.is_compiling() else layout.slots.tables(device).experts


@torch.compiler.disable
def _gathered_weight(norm: nn.Module) -> Tensor:
    """FSDP gathers a unit's weight only during its call, and follows the gradient of that call's result."""
    with overriding(norm, forward=lambda: local_weight(norm, "weight").clone()):
        return norm()


def _is_plain(norm: nn.Module, forward_hooks: int = 0) -> bool:
    """The kernels skip the norm's forward, so it may have only that many hooks before it, and as many after."""
    if "forward" in norm.__dict__ or len(norm._backward_pre_hooks) or len(norm._backward_hooks):
        return False
    return len(norm._forward_pre_hooks) == len(norm._forward_hooks) == forward_hooks


def _code_of(module: Any, norm: nn.Module) -> tuple[Callable[..., Tensor], ...]:
    own = module.__dict__.get("_apply_post_expert_norm")
    return own or type(module)._apply_post_expert_norm, type(norm).forward
