"""accelerate's `Accelerator`, with every method corrected that would take the experts for replicated weights."""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import accelerate
import torch
import torch.distributed as dist
from accelerate import DistributedType
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from ep_moe.distributed.ranks import Ranks
from ep_moe.integrations.accelerate import checkpoints, sharding
from ep_moe.integrations.ddp import DistributedDataParallel
from ep_moe.integrations.subclassing import overrides, overriding
from ep_moe.layer.model import expert_parameters, expert_shards
from ep_moe.training.clipping import clip_parameters


class Accelerator(accelerate.Accelerator):
    """Takes accelerate's arguments and launch configs: DDP, FSDP or DeepSpeed at ZeRO 1 and 2.

    A model with no spread experts is prepared as usual. FSDP is always FSDP2, and also runs on CPU ranks.
    """

    def __init__(self, *args: Any, fsdp_plugin: Any = None, **kwargs: Any) -> None:
        if not (torch.accelerator.is_available() or kwargs.get("cpu")):
            accelerate.PartialState(cpu=True)  # Otherwise each CPU rank would take itself for the only one.
        super().__init__(*args, fsdp_plugin=fsdp_plugin, **kwargs)
        if self.parallelism_config or self.distributed_type == DistributedType.MEGATRON_LM:
            raise ValueError("ep_moe runs under DDP, FSDP or DeepSpeed; leave out parallelism_config and Megatron-LM")
        if self.distributed_type in (DistributedType.FSDP, DistributedType.MULTI_CPU):
            plugin = fsdp_plugin or getattr(self.state, "fsdp_plugin", None)  # Accelerators share their state.
            self.state.fsdp_plugin = sharding.fsdp2_plugin(plugin, self.mixed_precision)

    @property
    def is_fsdp2(self) -> bool:
        """On CPUs, accelerate's own state goes on saying that it runs DDP."""
        return getattr(self.state, "fsdp_plugin", None) is not None

    def require_supported(self, model: nn.Module) -> None:
        """Raise if `model`, which has spread experts, cannot train with these settings."""
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        if ranks != self.num_processes:
            raise ValueError(
                f"the model is on {ranks} ranks, but accelerate sees {self.num_processes}; on CPUs, set use_cpu or cpu"
            )
        if not self.even_batches:
            raise ValueError("every rank must take every step, since others need its experts; leave even_batches on")
        if self.project_configuration.save_on_each_node:
            raise ValueError("the ranks write one checkpoint together, in one folder; leave out save_on_each_node")
        if self.deepspeed_plugin is not None:
            from ep_moe.integrations.deepspeed.own_layers import require_preparable

            stage = self.deepspeed_plugin.zero_stage
            if stage not in (1, 2):
                raise ValueError(f"spread experts take ZeRO 1 or 2, not {stage}; to shard the weights too, use FSDP")
            require_preparable(model)

    # Preparing

    @overrides
    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        if evaluation_mode or not expert_shards(model):
            return super().prepare_model(model, device_placement, evaluation_mode)
        self.require_supported(model)
        if self.is_fsdp2:
            sharding.shard(model, self._mesh_of(model), self.state.fsdp_plugin)
            for optimizer in self._optimizers:
                sharding.follow(optimizer)
            device_placement = False
        # In evaluation mode, accelerate adds autocast and torch.compile, but neither DDP nor FSDP.
        prepared = super().prepare_model(model, device_placement, evaluation_mode=True)
        is_trained = any(weight.requires_grad for weight in model.parameters())
        if self.is_fsdp2 or self.num_processes == 1 or not is_trained or isinstance(model, DistributedDataParallel):
            return prepared
        handler = self.ddp_handler or accelerate.DistributedDataParallelKwargs()
        wrapped = DistributedDataParallel(prepared, self._mesh_of(model), **handler.to_kwargs())
        handler.register_comm_hook(wrapped)
        return wrapped

    @overrides
    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        if self.is_fsdp2:
            sharding.follow(optimizer)
        return super().prepare_optimizer(optimizer, device_placement)

    def prepare_reference(self, model: nn.Module) -> None:
        """Cut a frozen model as the trained one is cut, in place, so that the two can be compared weight by weight."""
        if self.is_fsdp2:
            sharding.shard(model.requires_grad_(False), self._mesh_of(model), self.state.fsdp_plugin)
        elif self.deepspeed_plugin is not None:
            from ep_moe.integrations.deepspeed.own_layers import pose_as_native

            pose_as_native(model)

    @overrides
    def _prepare_fsdp2(self, *objects: Any) -> tuple[Any, ...]:
        model = next(filter(_is_spread, objects), None)
        if model is None:
            return super()._prepare_fsdp2(*objects)
        prepared = self.prepare_model(model)
        others = iter(super()._prepare_fsdp2(*[given for given in objects if given is not model]))
        return tuple(prepared if given is model else next(others) for given in objects)

    @overrides
    def _prepare_deepspeed(self, *objects: Any) -> tuple[Any, ...]:
        for model in filter(_is_spread, objects):
            from ep_moe.integrations.deepspeed.own_layers import pose_as_native

            self.require_supported(model)
            pose_as_native(model)
        return super()._prepare_deepspeed(*objects)

    def _mesh_of(self, model: nn.Module) -> DeviceMesh:
        """The experts' groups, one to a row."""
        mine = next(iter(expert_shards(model).values())).layout.global_ranks
        rows = sorted(set(Ranks(None).on_each(lambda: tuple(mine))))
        return DeviceMesh(self.device.type, rows, mesh_dim_names=("dp", "ep"))

    # Clipping

    @overrides
    def clip_grad_norm_(self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Any:
        """Every expert counts once, and all ranks get the same norm. DeepSpeed clips by its own config instead."""
        experts = {weight: layout for model in self._models for weight, layout in expert_parameters(model).items()}
        if not experts or self.deepspeed_plugin is not None:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        self.unscale_gradients()
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        return clip_parameters(listed, experts, max_norm, norm_type)

    # Files

    @overrides
    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """A collective. Spread models and their optimizers go into checkpoints that load at any number of ranks."""
        stock = functools.partial(super().save_state, *args, **kwargs)
        return self._with_our_checkpoints(stock, self.register_save_state_pre_hook, checkpoints.save_prepared)

    @overrides
    def load_state(self, *args: Any, **kwargs: Any) -> Any:
        stock = functools.partial(super().load_state, *args, **kwargs)
        return self._with_our_checkpoints(stock, self.register_load_state_pre_hook, checkpoints.load_prepared)

    def _with_our_checkpoints(
        self, stock: Callable[[], Any], register_hook: Callable[..., Any], action: Callable[..., None]
    ) -> Any:
        """`stock` sees only the other objects. It chooses the folder, and passes it last to a hook."""
        spread = list(filter(_is_spread, self._models))
        pairs = checkpoints.pair_up(spread, self._optimizers)
        models = [model for model in self._models if model not in spread]
        optimizers = [given for given in self._optimizers if all(given is not pair.optimizer for pair in pairs)]
        with (
            register_hook(lambda *given: action(Path(given[-1]), pairs)),
            overriding(self, _models=models, _optimizers=optimizers),
        ):
            return stock()

    @overrides
    def save_model(self, model: nn.Module, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """A collective. A spread model of transformers is exported whole, and replaces one that is in the folder."""
        if not _is_spread(model):
            super().save_model(model, save_directory, *args, **kwargs)
            return
        from ep_moe.integrations.transformers.exporting.checkpoint import write_model

        write_model(model, Path(save_directory), Ranks(None), tokenizer=None, replace=True)

    @overrides
    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        if self.deepspeed_plugin is not None and _is_spread(model):
            raise NotImplementedError("that would hold one rank's experts; call save_model or save_state on every rank")
        return super().get_state_dict(model, unwrap)


def _is_spread(given: object) -> bool:
    return isinstance(given, nn.Module) and bool(expert_shards(given))
