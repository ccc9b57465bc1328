"""Clipping by the norm of the whole model's gradient, wherever its parts are."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ep_moe.dtensors import is_dtensor
from ep_moe.layer.model import expert_parameters, require_pipeline_group
from ep_moe.layout.expert_layout import ExpertLayout
from ep_moe.layout.slots import Slots


def clip_grad_norm_(
    model: nn.Module, max_norm: float, norm_type: float = 2.0, *, pipeline_group: ProcessGroup | None = None
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, with every expert counted once. Returns the norm before clipping.

    A collective, with no host sync. Call it once the gradients are reduced over the data-parallel ranks. If
    `model` is a stage of a pipeline, `pipeline_group` has one rank of each stage.
    """
    experts = expert_parameters(model)
    require_pipeline_group(model, pipeline_group)
    return clip_parameters(list(model.parameters()), experts, max_norm, norm_type, pipeline_group)


@torch.no_grad()
def clip_parameters(
    parameters: Sequence[Tensor],
    experts: Mapping[Tensor, ExpertLayout],
    max_norm: float,
    norm_type: float,
    pipeline_group: ProcessGroup | None = None,
) -> Tensor:
    """`clip_grad_norm_` for any `parameters`, among which are some of these `experts`."""
    if not (max_norm > 0 and norm_type > 0):
        raise ValueError(f"max_norm and norm_type must be positive, not {max_norm} and {norm_type}")
    spread: dict[tuple[ProcessGroup, ...], list[Tensor]] = defaultdict(list)
    counted: dict[Tensor, Tensor] = {}
    for parameter in parameters:
        if is_dtensor(parameter.grad):
            groups, local = _local_part(parameter)
            spread[groups].append(local)
        elif parameter.grad is not None:
            layout = experts.get(parameter)
            spread[(layout.group,) if layout and layout.group else ()].append(parameter.grad)
            if layout and layout.has_replicas:
                counted[parameter.grad] = _first_copies(parameter.grad, layout.slots, norm_type)
    if not spread:  # A frozen stage must still join the others.
        spread[()].append(torch.zeros(1, device=next(iter(parameters), torch.empty(0)).device))

    norms = [_norm([counted.get(g, g) for g in gradients], groups, norm_type) for groups, gradients in spread.items()]
    total = torch.linalg.vector_norm(torch.stack([norm.to(norms[0]) for norm in norms]), norm_type)
    if pipeline_group is not None:
        total = _norm([total], (pipeline_group,), norm_type)
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for gradient in itertools.chain.from_iterable(spread.values()):
        alike[gradient.device, gradient.dtype].append(gradient)
    # A factor of another dtype would take a slow kernel for each gradient.
    for (device, dtype), gradients in alike.items():
        torch._foreach_mul_(gradients, factor.to(device, dtype))
    return total


def _first_copies(gradient: Tensor, slots: Slots, norm_type: float) -> Tensor:
    """Each local expert's norm, or zero for a replica that another rank counts."""
    precise = torch.promote_types(gradient.dtype, torch.float32)
    rows = gradient.unsqueeze(-1)  # An empty list of dimensions would mean all of them.
    norms = torch.linalg.vector_norm(rows, norm_type, tuple(range(1, rows.dim())), dtype=precise)
    return norms * slots.tables(gradient.device).is_first_copy


def _local_part(parameter: Any) -> tuple[tuple[ProcessGroup, ...], Tensor]:
    """The groups over which a DTensor's gradient is cut, and this rank's piece."""
    if any(placement.is_partial() for placement in parameter.grad.placements):
        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
    mesh = parameter.grad.device_mesh
    placements = parameter.grad.placements
    groups = tuple(mesh.get_group(dim) for dim, placement in enumerate(placements) if not placement.is_replicate())
    return groups, parameter.grad.to_local()


def _norm(gradients: list[Tensor], groups: tuple[ProcessGroup, ...], norm_type: float) -> Tensor:
    precise = torch.promote_types(gradients[0].dtype, torch.float32)
    filled = [gradient for gradient in gradients if gradient.numel()] or [gradients[0].new_zeros(1)]
    norms = torch.stack(torch._foreach_norm(filled, norm_type, dtype=precise))  # type: ignore[call-overload]
    power = 1.0 if norm_type == math.inf else norm_type
    op = dist.ReduceOp.MAX if norm_type == math.inf else dist.ReduceOp.SUM
    total = torch.linalg.vector_norm(norms, norm_type) ** power
    for group in groups:
        if group.size() > 1:
            dist.all_reduce(total, op, group=group)
    return total ** (1 / power)
