"""Which tensors are an expert's, and so differ from rank to rank. Every host and every training tool asks here.

The answer goes by names and shapes, so it survives `deepcopy`, `to_empty` and FSDP2, which replace the parameters.
"""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from ep_moe.dtensors import is_dtensor

if TYPE_CHECKING:
    from ep_moe.layer.shard import ExpertShard


def expert_weights(shard: "ExpertShard") -> dict[str, nn.Parameter]:
    """The shard's parameters that have this rank's experts along their first dimension, by name.

    Those are its own, and any below it with that first dimension, such as a parametrization's or an adapter's, unless
    `shard.dense_parts` names them; and its `adapter_weights`.
    """
    own = {name: p for name, p in shard.named_parameters() if "." not in name or _is_stacked(shard, name, p)}
    return own | adapter_weights(shard)


def adapter_weights(shard: "ExpertShard") -> dict[str, nn.Parameter]:
    """Those that `shard.wrapper` adds around it, by their path from the shard."""
    if shard.wrapper is None:
        return {}
    inside = set(shard.parameters())
    return {name: p for name, p in shard.wrapper.named_parameters("wrapper") if p not in inside}


def _is_stacked(shard: "ExpertShard", name: str, parameter: Tensor) -> bool:
    if any(f"{name}.".startswith(f"{part}.") for part in shard.dense_parts):
        return False
    if shard.transport is None:
        return True
    count = shard.transport.num_experts if is_dtensor(parameter) else shard.transport.slots.local_count
    if parameter.shape[:1] == (count,):
        return True
    if parameter.dim() > 1 and shard.is_split:
        raise ValueError(
            f"the experts' parameter {name} is {list(parameter.shape)}. If it differs from expert to expert, give it a "
            f"first dimension of {count}; if all experts share it, add its name to the module's dense_parts"
        )
    return False
