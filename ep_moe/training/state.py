"""A model's tensors under the names that it has without any host around it."""

import re

from torch import Tensor, nn

from ep_moe.layer import hosts
from ep_moe.layer.model import expert_shards, require_expert_shards
from ep_moe.layer.shard import ExpertShard

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The live parameters and persistent buffers. A tied weight appears once."""
    model = _unwrapped(model)
    state = model.state_dict(keep_vars=True)  # This also makes FSDP2 reshard.
    for prefix, shard in expert_shards(model).items():
        parameters = dict(shard.named_parameters(prefix))
        if not shard.marks_shares:  # The host saves the experts itself, and may have given each keys of its own.
            for key in state.keys() - parameters.keys():
                if key.startswith(f"{prefix}."):
                    del state[key]
        state |= parameters
    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise NotImplementedError(f"{key} is module state that is not a tensor")
    first_names = {tensor: plain_name(key) for key, tensor in reversed(state.items())}
    return {name: tensor for tensor, name in reversed(first_names.items())}


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def named_shards(model: nn.Module) -> dict[str, ExpertShard]:
    shards = require_expert_shards(_unwrapped(model))
    return {hosts.unwrap_experts_name(plain_name(name)): shard for name, shard in shards.items()}


def _unwrapped(model: nn.Module) -> nn.Module:
    return hosts.unwrap_model(getattr(model, "_orig_mod", model))
