"""Correcting DeepSpeed's engine where it takes an expert for a weight that is equal on all ranks."""

import weakref
from typing import Any, NoReturn

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from deepspeed.checkpoint.constants import FROZEN_PARAM_FRAGMENTS
from deepspeed.module_inject.auto_ep_layer import AutoEPMoELayer
from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.optim import Optimizer
from torch.torch_version import TorchVersion

from ep_moe.integrations.deepspeed.optimizers import CountingExperts, has_unseen_scheduler, separate_experts, split_copy
from ep_moe.integrations.subclassing import extend_class, overrides
from ep_moe.layer.model import expert_shards
from ep_moe.layer.ownership import expert_weights
from ep_moe.layer.shard import ExpertShard
from ep_moe.training.clipping import clip_grad_norm_

_engines: weakref.WeakSet["ExpertEngine"] = weakref.WeakSet()


class EngineShard(ExpertShard):
    """Experts that an engine knows to be experts."""

    marks_shares = False

    def tag(self) -> None:
        self.ep_size = self.layout.world_size
        self.expert_group_name = f"ep_size_{self.ep_size}"
        for weight in expert_weights(self).values():
            vars(weight).update(allreduce=False, group_name=self.expert_group_name)

    def set_deepspeed_parallelism(self, *_: object) -> None:
        """`deepspeed.initialize` calls this. A copy, or a new parametrization, has parameters with no tag yet."""
        self.tag()

    def _experts_in_state_dict(self) -> list[int] | None:
        return None if self.layout.group is None else self.layout.local_experts


class ExpertEngine(DeepSpeedEngine):
    @overrides
    def zero_contiguous_gradients(self) -> bool:
        """Without it, ZeRO 1 averages different experts' gradients."""
        return self.zero_optimization_stage() < 3 or super().zero_contiguous_gradients()

    @overrides
    def _configure_optimizer(self, client_optimizer: object, model_parameters: list[Any]) -> None:
        for earlier in [engine for engine in _engines if engine.module is self.module]:
            _engines.remove(earlier)
            earlier.destroy()  # Otherwise its hooks would take the gradients.
        _engines.add(self)
        for number, group in enumerate(model_parameters):
            if isinstance(group, dict):
                group.setdefault("name", f"group {number}")
        if isinstance(client_optimizer, Optimizer) and has_unseen_scheduler(client_optimizer, self.client_lr_scheduler):
            wrapper = super()._do_optimizer_sanity_check(client_optimizer)
            if self._needs_expert_groups(wrapper):
                client_optimizer = split_copy(client_optimizer)
        has_experts = self.has_moe_layers
        super()._configure_optimizer(client_optimizer, model_parameters)
        self.has_moe_layers: bool = has_experts
        self.count_experts_in_norm()

    @overrides
    def _do_optimizer_sanity_check(self, optimizer: Optimizer) -> str | None:
        """Returns the kind of wrapper that the optimizer is about to get, if any."""
        wrapper = super()._do_optimizer_sanity_check(optimizer)
        if self._needs_expert_groups(wrapper):
            separate_experts(optimizer, self.client_lr_scheduler)
            # This lasts only while the wrapper is built, which would insist that some expert trains.
            self.has_moe_layers = any(group.get("moe") for group in optimizer.param_groups)
        return wrapper

    def _needs_expert_groups(self, wrapper: str | None) -> bool:
        return bool(wrapper) and self.zero_optimization_stage() < 3

    def count_experts_in_norm(self) -> None:
        if isinstance(self.optimizer, FP16_UnfusedOptimizer):
            extend_class(self.optimizer, CountingExperts)

    @overrides
    def clip_fp32_gradients(self) -> None:
        """At ZeRO 0. Before 0.20.2, DeepSpeed clips by the mean of the ranks' norms."""
        if TorchVersion(deepspeed.__version__) >= "0.20.2" or not expert_shards(self.module):
            super().clip_fp32_gradients()
        elif self.mpu is None:
            clip_grad_norm_(self.module, self.gradient_clipping())
        else:
            raise NotImplementedError("clipping experts under model parallelism, at ZeRO 0, needs deepspeed>=0.20.2")

    def scale(self, loss: Tensor) -> Tensor:
        scale = self._forgotten_scale()
        return super().scale(loss if scale == 1 else loss.float() * scale)

    def backward(self, loss: Tensor, *args: object, **kwargs: object) -> Tensor:
        scale = self._forgotten_scale()
        if scale == 1:
            return super().backward(loss, *args, **kwargs)
        return super().backward(loss.float() * scale, *args, **kwargs) / scale

    def _forgotten_scale(self) -> float:
        """In fp16 at ZeRO 0, DeepSpeed 0.20 divides the gradients by a loss scale that it has not multiplied by."""
        if not self.fp16_enabled() or self.zero_optimization() or self.optimizer is None:
            return 1
        expected = self._manual_backward_expected
        applied = super().scale(torch.ones((), device="cpu", requires_grad=True).clone()).item()
        self._manual_backward_expected: bool = expected
        return self.optimizer.loss_scale_config.cur_scale / applied

    @overrides
    def _take_model_step(self, *args: object, **kwargs: object) -> None:
        if self.torch_autocast_z0_gradscaler:  # That scaler looks for an overflow on this rank alone.
            parameters = (weight for group in self.optimizer.param_groups for weight in group["params"])
            gradients = [weight.grad for weight in parameters if weight.grad is not None]
            overflows = torch.stack([~gradient.isfinite().all() for gradient in gradients]).sum()
            dist.all_reduce(overflows, group=self.data_parallel_group)
            gradients[0].masked_fill_(overflows > 0, torch.inf)
        super()._take_model_step(*args, **kwargs)

    @overrides
    def load_module_state_dict(self, checkpoint: dict[str, Any], *args: object, **kwargs: object) -> None:
        """The first rank saved `checkpoint`. This rank's experts have been put into it, from their own files."""
        for metadata in getattr(checkpoint["module"], "_metadata", {}).values():
            metadata.pop("experts", None)
        frozen = checkpoint.get(FROZEN_PARAM_FRAGMENTS)
        if frozen:  # DeepSpeed loads these last, and they have the first rank's experts.
            for weight, name in self.param_names.items():
                if is_moe_param(weight) and not hasattr(weight, "ds_id"):
                    frozen[name] = weight
        super().load_module_state_dict(checkpoint, *args, **kwargs)

    @overrides
    def save_checkpoint(self, *args: object, **kwargs: object) -> bool:
        if any(shard.wrapper is not None for shard in expert_shards(self.module).values()):
            raise NotImplementedError(
                "that would hold one rank's part of the adapter; call the accelerator's save_state"
            )
        return super().save_checkpoint(*args, **kwargs)

    @overrides
    def save_16bit_model(self, *args: object, **kwargs: object) -> bool:
        if self.has_moe_layers:
            raise NotImplementedError(
                "save_16bit_model would write the first rank's experts and lose the others; on every rank, call "
                "engine.save_checkpoint(folder) or ep_moe.integrations.transformers.export(engine, folder)"
            )
        return super().save_16bit_model(*args, **kwargs)

    def join(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("DeepSpeed cannot join uneven inputs; give every rank the same number of batches")

    join_hook = join


def adopt_engines() -> None:
    """Make every engine with spread experts an `ExpertEngine`, in time for its optimizer. Others are left alone.

    This patches DeepSpeed's class, which has no hook. It cannot wait for `accelerate`: by then `deepspeed.initialize`
    has wrapped the optimizer, and AutoEP has dropped the experts' adapters without a word.
    """
    stock = DeepSpeedEngine._configure_expert_parallel

    def configure(engine: DeepSpeedEngine, model: nn.Module, *args: object, **kwargs: object) -> object:
        autoep = engine._config.expert_parallel_config
        if autoep.enabled and any(isinstance(module, AutoEPMoELayer) for module in model.modules()):
            autoep.enabled = False  # An earlier engine has replaced the layers already.
        if autoep.enabled:
            _require_whole_experts(model)
        if autoep.enabled or any(isinstance(module, (EngineShard, AutoEPMoELayer)) for module in model.modules()):
            extend_class(engine, ExpertEngine)
        return stock(engine, model, *args, **kwargs)

    DeepSpeedEngine._configure_expert_parallel = configure


def _require_whole_experts(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if name.endswith(".experts") and is_parametrized(module):
            raise NotImplementedError(f"AutoEP would drop the parametrization of {name}; use prepare(model) instead")
        if name.endswith(".experts") and hasattr(module, "base_layer"):
            raise NotImplementedError(f"AutoEP would drop the adapter of {name}; use DDP or FSDP2")
        if isinstance(module, ExpertShard):
            raise ValueError(f'{name} is spread by ep_moe; use prepare(model), with no "expert_parallel" in the config')
