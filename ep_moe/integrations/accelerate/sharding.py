"""FSDP2 from accelerate's settings: the dense weights over all ranks, and the experts over their data-parallel ones."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils import parse_flag_from_env
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, ShardingStrategy, fully_shard
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ep_moe.integrations.fsdp import shard_experts
from ep_moe.layer.model import expert_shards
from ep_moe.training.state import plain_name

_RESHARDS = {ShardingStrategy.FULL_SHARD: True, ShardingStrategy.SHARD_GRAD_OP: False}
_replacements = WeakIdKeyDictionary()  # For a parameter that FSDP has replaced, a weak reference to the new one.


def fsdp2_plugin(given: Any, mixed_precision: str) -> Any:
    """The `given` plugin, or else the launcher's, as one for FSDP2. None if there is neither."""
    if given is None and not parse_flag_from_env("ACCELERATE_USE_FSDP"):
        return None
    plugin = given or FullyShardedDataParallelPlugin()
    if plugin.ignored_modules:
        raise NotImplementedError("FSDP would not average the gradients of its ignored_modules; leave them out")
    if plugin.fsdp_version == 1:
        plugin = _from_fsdp1(plugin)
    if mixed_precision != "no":
        plugin.set_mixed_precision(mixed_precision)
    return plugin


def _from_fsdp1(plugin: Any) -> Any:
    strategy = plugin.reshard_after_forward or plugin.sharding_strategy
    if strategy not in _RESHARDS:
        raise NotImplementedError(f"FSDP's {strategy.name} is not supported; choose FULL_SHARD or SHARD_GRAD_OP")
    precision = plugin.mixed_precision_policy
    return FullyShardedDataParallelPlugin(
        fsdp_version=2,
        reshard_after_forward=_RESHARDS[strategy],
        cpu_offload=plugin.cpu_offload.offload_params,
        mixed_precision_policy=precision and MixedPrecisionPolicy(precision.param_dtype, precision.reduce_dtype),
        auto_wrap_policy=plugin.auto_wrap_policy,
        transformer_cls_names_to_wrap=plugin.transformer_cls_names_to_wrap,
        activation_checkpointing=plugin.activation_checkpointing,
        state_dict_type=plugin.state_dict_type,
    )


def shard(model: nn.Module, mesh: DeviceMesh, plugin: Any) -> None:
    """In place, unless the model is sharded already. Each block is gathered by itself, whatever the wrap policy."""
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        reshard(model)
        return
    with _noting_replacements(model):
        _shard(model, mesh, plugin)


def _shard(model: nn.Module, mesh: DeviceMesh, plugin: Any) -> None:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    precision = plugin.mixed_precision_policy or MixedPrecisionPolicy()
    if precision.param_dtype is not None:  # As in accelerate, mixed precision keeps the trained weights in fp32.
        for weight in trained:
            weight.data = weight.data.to(torch.float32)

    blocks = _block_names(model, plugin.transformer_cls_names_to_wrap)
    if plugin.activation_checkpointing and trained:
        for name in blocks:
            block = checkpoint_wrapper(model.get_submodule(name))
            model.set_submodule(name, offload_wrapper(block) if plugin.activation_checkpointing_offload else block)

    options = dict(mp_policy=precision, offload_policy=plugin.cpu_offload)
    reshards = plugin.reshard_after_forward or not trained
    shard_experts(model, mesh, reshard_after_forward=reshards, **options)
    all_ranks = DeviceMesh(mesh.device_type, mesh.mesh.flatten())
    for name in blocks:
        fully_shard(model.get_submodule(name), mesh=all_ranks, reshard_after_forward=reshards, **options)
    # The backward starts with the root's weights. But with no backward, nothing would shard them again.
    fully_shard(model, mesh=all_ranks, reshard_after_forward=not trained, **options)


def _block_names(model: nn.Module, classes: Sequence[str] | None) -> list[str]:
    """The outermost modules of those `classes`. By default they are the model's layers."""
    names = [name for name, module in model.named_modules() if name and type(module).__name__ in (classes or ())]
    if classes and not names:
        raise ValueError(f"the model has no module of the classes that FSDP is to wrap, {', '.join(classes)}")
    names = names or _layer_names(model)
    return [name for name in names if not any(name.startswith(f"{outer}.") for outer in names)]


def _layer_names(model: nn.Module) -> list[str]:
    """Those that transformers lists, and the entries of a list that holds experts."""
    listed = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    names = []
    for name, module in model.named_modules():
        if name and type(module).__name__ in listed:
            names.append(name)
        elif isinstance(module, nn.ModuleList) and expert_shards(module):
            names += [f"{name}.{entry}" for entry, _ in module.named_children()]
    return list(dict.fromkeys(names))


def reshard(model: nn.Module) -> None:
    """After a forward with no backward, `parameters()` may give gathered copies, which an optimizer must not hold."""
    with _noting_replacements(model):
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def follow(optimizer: Optimizer) -> None:
    """Give `optimizer` the sharded parameters, if it was built on those that they have replaced."""
    for group in optimizer.param_groups:
        if any(weight in _replacements and weight in optimizer.state for weight in group["params"]):
            raise ValueError("the optimizer has state for the whole weights; prepare it before it steps or loads")
        group["params"][:] = [
            _replacements[weight]() if weight in _replacements else weight for weight in group["params"]
        ]


@contextmanager
def _noting_replacements(model: nn.Module) -> Iterator[None]:
    before = {plain_name(name): weight for name, weight in model.named_parameters()}
    yield
    for name, weight in model.named_parameters(remove_duplicate=False):
        old = before.get(plain_name(name), weight)
        if old is not weight:
            _replacements[old] = weakref.ref(weight)
