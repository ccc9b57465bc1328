"""First weights for a model that was built on the meta device and then sharded."""

import zlib

import torch
from torch import nn

from ep_moe.dtensors import plain_like, store
from ep_moe.layer.moe import MoE
from ep_moe.training.state import plain_name


def initialize(model: nn.Module, seed: int = 0) -> None:
    """Call each module's `reset_parameters`, so that one `seed` gives one model on any mesh. Call `to_empty` first.

    A module's random numbers follow from its name, so a pipeline's stages must keep the whole model's names. A rank
    holds one dense module whole at a time, or one expert. It is no collective, and leaves the random state as it was.
    """
    inside = {
        part for layer in model.modules() if isinstance(layer, MoE) for part in layer.modules() if part is not layer
    }
    modules = {
        plain_name(f"{name}."): module
        for name, module in model.named_modules()
        if isinstance(module, MoE) or (module not in inside and _own_tensors(module))
    }
    for name, module in modules.items():
        if not hasattr(module, "reset_parameters"):
            raise NotImplementedError(f"{name[:-1] or 'the model'} has tensors, but no reset_parameters; give it one")
        if any(parameter.is_meta for parameter in module.parameters()):
            raise ValueError(f"{name[:-1] or 'the model'} is on the meta device; call model.to_empty(device=...) first")
    for name, module in modules.items():
        gpus = {t.device for t in (*module.parameters(), *module.buffers()) if t.is_cuda}
        with torch.random.fork_rng(devices=gpus):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu.index] for gpu in gpus)):
                generator.manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            _reset_whole(module)


def _own_tensors(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _reset_whole(module: nn.Module) -> None:
    """A DTensor's own random numbers depend on how it is cut."""
    sharded = dict(module.named_parameters(recurse=False))
    whole = {name: plain_like(parameter) for name, parameter in sharded.items()}
    module._parameters.update(whole)  # type: ignore[arg-type]
    try:
        module.reset_parameters()  # type: ignore[operator]
    finally:
        module._parameters.update(sharded)
    for name, parameter in sharded.items():
        store(parameter, whole[name])
