"""Which tensors are an expert's, and so differ from rank to rank. Every host and every training tool asks here.

Every parameter and buffer in or below a module of experts is the experts', unless the module's `dense_parts` names it
or it is a single number. The answer goes by names, so it survives `deepcopy`, `to_empty` and FSDP2, which replace the
tensors.
"""

from collections.abc import Iterable
from typing import TypeVar

from torch import Tensor, nn

from ep_moe.dtensors import is_dtensor
from ep_moe.layer.hosts import is_emptied
from ep_moe.layout.expert_layout import ExpertLayout

AnyTensor = TypeVar("AnyTensor", bound=Tensor)


class ExpertHolder(nn.Module):
    """A module whose parameters and buffers have this rank's experts along their first dimension.

    Attributes:
        layout: Which ranks hold which experts.
        dense_parts: The names of the submodules and tensors that are whole on every rank instead.
        wrapper: A module around this one with more parameters of the experts, such as an adapter. It is set through
            `vars`, since it is no submodule.
    """

    layout: ExpertLayout
    dense_parts: tuple[str, ...] = ()
    wrapper: nn.Module | None = None

    @property
    def is_split(self) -> bool:
        """Whether other ranks hold some of the experts."""
        return self.layout.is_split


def expert_tensors(holder: ExpertHolder) -> dict[str, Tensor]:
    """The parameters and buffers that have this rank's experts along their first dimension, by name."""
    return {**expert_weights(holder), **_declared(holder, holder.named_buffers())}


def expert_weights(holder: ExpertHolder) -> dict[str, nn.Parameter]:
    """The parameters among the `expert_tensors`, with those of an adapter."""
    return _declared(holder, holder.named_parameters()) | adapter_weights(holder)


def local_tensors(holder: ExpertHolder) -> dict[str, Tensor]:
    """The `expert_tensors` that are plain and in memory: neither cut further by a host, nor offloaded."""
    return {
        name: tensor
        for name, tensor in expert_tensors(holder).items()
        if not (is_dtensor(tensor) or is_emptied(tensor) or tensor.is_meta)
    }


def adapter_weights(holder: ExpertHolder) -> dict[str, nn.Parameter]:
    """Those that the `wrapper` adds around it, by their path from the holder."""
    if holder.wrapper is None:
        return {}
    inside = set(holder.parameters())
    return {name: weight for name, weight in holder.wrapper.named_parameters("wrapper") if weight not in inside}


def _declared(holder: ExpertHolder, tensors: Iterable[tuple[str, AnyTensor]]) -> dict[str, AnyTensor]:
    return {name: tensor for name, tensor in tensors if _is_experts(holder, name, tensor)}


def _is_experts(holder: ExpertHolder, name: str, tensor: Tensor) -> bool:
    if not tensor.dim() or any(f"{name}.".startswith(f"{part}.") for part in holder.dense_parts):
        return False
    layout = holder.layout
    if layout.group is None or is_emptied(tensor):
        return True
    count = layout.num_experts if is_dtensor(tensor) else layout.slots.local_count
    # While a checkpoint loads, a packed weight's place is held by a parameter with no rows.
    if len(tensor) == count or not tensor.numel():
        return True
    if layout.is_split:
        raise ValueError(
            f"the experts' tensor {name} is {list(tensor.shape)}. If it differs from expert to expert, give it a "
            f"first dimension of {count}; if all experts share it, add its name to the module's dense_parts"
        )
    return False
