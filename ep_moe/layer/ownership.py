"""Which tensors are an expert's, and so differ from rank to rank. Every host and every training tool asks here.

Every parameter and buffer in or below a module of experts is the experts', unless the module's `dense_parts` names it
or it is a single number. The answer goes by names, so it survives `deepcopy`, `to_empty` and FSDP2, which replace the
tensors.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

from torch import Tensor, nn

from ep_moe.dtensors import is_dtensor

if TYPE_CHECKING:
    from ep_moe.layer.shard import ExpertShard

AnyTensor = TypeVar("AnyTensor", bound=Tensor)


def expert_tensors(shard: "ExpertShard") -> dict[str, Tensor]:
    """The parameters and buffers that have this rank's experts along their first dimension, by name."""
    return {**expert_weights(shard), **_declared(shard, shard.named_buffers())}


def expert_weights(shard: "ExpertShard") -> dict[str, nn.Parameter]:
    """The parameters among the `expert_tensors`, with those of an adapter."""
    return _declared(shard, shard.named_parameters()) | adapter_weights(shard)


def local_tensors(shard: "ExpertShard") -> dict[str, Tensor]:
    """The `expert_tensors` that are plain and in memory: neither cut further by FSDP2 or ZeRO 3, nor offloaded."""
    return {
        name: tensor
        for name, tensor in expert_tensors(shard).items()
        if not (is_dtensor(tensor) or hasattr(tensor, "ds_id") or tensor.is_meta)
    }


def adapter_weights(shard: "ExpertShard") -> dict[str, nn.Parameter]:
    """Those that `shard.wrapper` adds around it, by their path from the shard."""
    if shard.wrapper is None:
        return {}
    inside = set(shard.parameters())
    return {name: p for name, p in shard.wrapper.named_parameters("wrapper") if p not in inside}


def _declared(shard: "ExpertShard", tensors: Iterable[tuple[str, AnyTensor]]) -> dict[str, AnyTensor]:
    return {name: tensor for name, tensor in tensors if _is_experts(shard, name, tensor)}


def _is_experts(shard: "ExpertShard", name: str, tensor: Tensor) -> bool:
    if not tensor.dim() or any(f"{name}.".startswith(f"{part}.") for part in shard.dense_parts):
        return False
    # ZeRO 3 empties a parameter between its uses, so its shape says nothing.
    if shard.transport is None or hasattr(tensor, "ds_id"):
        return True
    count = shard.transport.num_experts if is_dtensor(tensor) else shard.transport.slots.local_count
    # While a checkpoint loads, a packed weight's place is held by a parameter with no rows.
    if len(tensor) == count or not tensor.numel():
        return True
    if shard.is_split:
        raise ValueError(
            f"the experts' tensor {name} is {list(tensor.shape)}. If it differs from expert to expert, give it a "
            f"first dimension of {count}; if all experts share it, add its name to the module's dense_parts"
        )
    return False
