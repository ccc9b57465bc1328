"""transformers' Trainer for a model whose experts are spread over ranks. Its loops stay its own."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from transformers.optimization import Adafactor
from transformers.trainer import TRAINING_ARGS_NAME

from ep_moe.distributed.ranks import Ranks
from ep_moe.integrations.ddp import DistributedDataParallel
from ep_moe.integrations.private import transformers as private_names
from ep_moe.integrations.subclassing import overrides, overriding, require_overridden
from ep_moe.integrations.transformers.exporting.checkpoint import peft_part, require_exportable, write_model
from ep_moe.integrations.transformers.interface import expert_modules
from ep_moe.integrations.transformers.runners import keywords_of
from ep_moe.integrations.transformers.sharding import parallelize
from ep_moe.integrations.transformers.trainer.adafactor import SpreadAdafactor
from ep_moe.integrations.transformers.trainer.balance_loss import JointBalanceLoss
from ep_moe.integrations.transformers.trainer.last_batch import Piece, pieces_of_last, watch
from ep_moe.integrations.transformers.trainer.load_report import LoadReport
from ep_moe.integrations.transformers.trainer.trl_metrics import JoinedMetrics, unrecorded
from ep_moe.layer.model import expert_shards, require_expert_shards
from ep_moe.training import clip_grad_norm_, load_checkpoint, save_checkpoint
from ep_moe.training.stored_state import StoredState

_STATE = "ep_moe"  # This subfolder of a checkpoint has the weights and the optimizer, for any number of ranks.


class Trainer(transformers.Trainer):
    """Takes transformers' arguments. Also a mixin: `class Tuner(Trainer, trl.SFTTrainer): ...`."""

    _last: tuple[Any, list[Piece]] = None, []  # A batch with repeated samples, and the pieces that replace it.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_overridden(Trainer, transformers.Trainer)
        private_names.TRAINER.require()
        private_names.ACCELERATE.require()
        if any(kind.__module__.startswith("trl.") for kind in type(self).__mro__):
            private_names.TRL.require()
        super().__init__(*args, **kwargs)
        require_expert_shards(self.model)
        _require_supported(self)
        self._balance_loss = JointBalanceLoss(self.model, self.args)
        for name, action in (("save_state", self._save_state), ("load_state", self._load_state)):
            setattr(self.accelerator, name, functools.partial(self._with_our_checkpoint, name, action))

    def __setattr__(self, name: str, value: Any) -> None:
        """TRL's trainers load a whole reference model on every rank."""
        if name == "ref_model" and isinstance(value, nn.Module) and "model" in vars(self):
            _spread_like(value, self.model)
        super().__setattr__(name, value)

    # Data parallelism

    @overrides
    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        if not training:
            return super()._wrap_model(model, training, dataloader)
        if _has_transformers_model(self.model):
            require_exportable(self.model)
        super()._wrap_model(self.model, training, dataloader)
        # In evaluation mode, accelerate adds autocast and torch.compile, but not torch's DDP.
        prepared = self.accelerator.prepare_model(self.model, evaluation_mode=True)
        if self.args.world_size == 1:
            return prepared
        options = self.accelerator.ddp_handler.to_kwargs() if self.accelerator.ddp_handler else {}
        return DistributedDataParallel(prepared, _mesh(self.model, self.args.device), **options)

    @overrides
    def _clip_grad_norm(self, model: nn.Module, max_norm: float | None = None) -> Tensor:
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(model, max_norm or self.args.max_grad_norm)

    @overrides
    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        return self._clip_grad_norm(model, math.inf) if grad_norm is None else grad_norm

    # The optimizer

    @overrides
    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        choice = self.optimizer_cls_and_kwargs
        if is_new and self.args.world_size > 1:
            kind, options = choice or self.get_optimizer_cls_and_kwargs(self.args, self.model)
            if kind is Adafactor:
                choice = SpreadAdafactor, options | {"spread_model": self.model}
        with overriding(self, optimizer_cls_and_kwargs=choice):
            optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and self.args.save_strategy != "no":
            _check_state_after_first_step(optimizer, self.model)
        return optimizer

    # The last batch

    @overrides
    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super()._get_dataloader(*args, **kwargs)
        watch(loader)
        return loader

    @overrides
    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        return super().get_batch_samples(map(self._noticing_repeats, epoch_iterator), *args, **kwargs)

    def _noticing_repeats(self, inputs: Any) -> Any:
        pieces = self._pieces_of(inputs)
        self._last = inputs if pieces else None, pieces
        return inputs

    def _pieces_of(self, inputs: Any) -> list[Piece]:
        if not self.args.average_tokens_across_devices:  # The ranks' losses then add up to no one process's anyway.
            return []
        return pieces_of_last(self.accelerator.gradient_state.active_dataloader, inputs)

    @overrides
    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        if batch_samples and batch_samples[-1] is self._last[0]:
            pieces = [self._prepare_inputs(piece.without_repeated_labels()) for piece in self._last[1]]
            batch_samples = [*batch_samples[:-1], *pieces]
        return super()._get_num_items_in_batch(batch_samples, device)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if inputs is not self._last[0]:
            with self._balance_loss.applied(), self._load_report.counting():
                return super().training_step(model, inputs, num_items_in_batch)
        losses = []
        metrics = JoinedMetrics(self, self._last[1])
        for piece in self._last[1]:
            # The ranks' losses are averaged. With a count of items, each is divided by that of all ranks already,
            # though the routers' loss within it is not.
            weight = piece.share * self.args.world_size
            is_real = piece.share > 0
            loss_weight = weight if num_items_in_batch is None else float(is_real)
            router_weight = 1.0 if num_items_in_batch is None else weight
            with (
                self._computing_loss(metrics.of(piece), loss_weight),
                self._balance_loss.applied(is_real, router_weight),
                self._load_report.counting(is_real),
            ):
                losses.append(super().training_step(model, piece.inputs, num_items_in_batch))
        return torch.stack(losses).sum()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with overriding(self, prediction_step=functools.partial(self._predict_together, self.prediction_step)):
            return super().evaluation_loop(*args, **kwargs)

    def _predict_together(
        self, step: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """`prediction_step`, with the mean loss of all ranks' real tokens or samples."""
        pieces = self._pieces_of(inputs)
        with overriding(self.args, average_tokens_across_devices=False):  # A loss is then this rank's own mean.
            # Of a batch with repeats, this gives only the predictions.
            with self._computing_loss(unrecorded(self)) if pieces else self._balance_loss.applied():
                loss, *predictions = step(model, inputs, *args, **kwargs)
            if loss is None:
                return loss, *predictions
            means = self._losses_of(pieces, step, model) if pieces else [loss]
            sums = torch.zeros(2, device=loss.device)  # These sum the weighted losses, and the weights.
            for piece, mean in zip(pieces or [Piece(inputs, 1.0, self.args.world_size)], means, strict=True):
                items = self._get_num_items_in_batch([piece.without_repeated_labels()], loss.device)
                if weight := piece.share if items is None else float(items):
                    sums[0] += weight * mean
                    sums[1] += weight
        total, weights = self.accelerator.reduce(sums)
        return total / weights, *predictions

    def _losses_of(self, pieces: list[Piece], step: Callable[..., Any], model: nn.Module) -> list[Tensor]:
        losses = []
        metrics = JoinedMetrics(self, pieces)
        for piece in pieces:
            with self._computing_loss(metrics.of(piece)), self._balance_loss.applied(piece.share > 0):
                losses.append(step(model, piece.inputs, True)[0])
        return losses

    def _computing_loss(self, context: AbstractContextManager[None], weight: float = 1) -> AbstractContextManager[None]:
        """Within it, `compute_loss` runs in `context`, and its loss is multiplied by `weight`."""
        stock = self.compute_loss

        def compute_loss(*args: Any, **kwargs: Any) -> Any:
            with context:
                loss = stock(*args, **kwargs)
            return loss if weight == 1 else weight * loss

        return overriding(self, compute_loss=compute_loss)

    # Logs

    @functools.cached_property
    def _load_report(self) -> LoadReport:
        """The first step of a run makes it, when the model is on its final device."""
        return LoadReport(self.model)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            if "_load_report" in vars(self):
                self._load_report.close()
                del self._load_report

    @overrides
    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        report = self._load_report
        with report.clock_stopped(), overriding(self, log=functools.partial(report.log, self.log)):
            super()._maybe_log_save_evaluate(*args, **kwargs)

    # Files

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A collective. It replaces a model that is in the folder already."""
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        if _has_transformers_model(self.model):
            write_model(self.model, folder, Ranks(None), tokenizer, replace=True)
        else:
            self._save_state(folder, None)
        Ranks(None).on_first(lambda: torch.save(self.args, folder / TRAINING_ARGS_NAME))
        if self.is_in_train and _internal_call and self.args.save_only_model and self.args.load_best_model_at_end:
            self._save_state(folder, None)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    @overrides
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self._save_state(output_dir, self.optimizer.optimizer, self.lr_scheduler.state_dict())

    @overrides
    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self.is_in_train:  # In training, the weights load later, with the optimizer.
            self._load_state(resume_from_checkpoint, None)

    @overrides
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self.lr_scheduler.load_state_dict(self._load_state(checkpoint, self.optimizer.optimizer))

    @overrides
    def _load_best_model(self) -> None:
        self._load_state(self.state.best_model_checkpoint, None)

    def _with_our_checkpoint(self, name: str, action: Callable[[str, Any], object], *args: Any, **kwargs: Any) -> Any:
        """accelerate's `save_state` or `load_state`, with the model and its optimizer in a checkpoint of ours."""
        accelerator = self.accelerator
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
        register = getattr(accelerator, f"register_{name}_pre_hook")
        models = [model for model in accelerator._models if not expert_shards(model)]
        optimizers = [other for other in accelerator._optimizers if other.optimizer is not optimizer]
        with (
            register(lambda *given: action(given[-1], optimizer)),  # The folder comes last.
            overriding(accelerator, _models=models, _optimizers=optimizers),
        ):
            return getattr(type(accelerator), name)(accelerator, *args, **kwargs)

    def _save_state(self, folder: str | Path, optimizer: Any, extra: Any = None) -> None:
        is_adapter = peft_part(self.model) is not None
        save_checkpoint(Path(folder, _STATE), self.model, optimizer, extra=extra, trainable_only=is_adapter)

    def _load_state(self, folder: str, optimizer: Any) -> Any:
        if not Ranks(None).on_first(Path(folder, _STATE).is_dir):
            raise FileNotFoundError(
                f"{folder} was saved by another trainer or with save_only_model, so it cannot be resumed; "
                "load it with from_pretrained, and start a new run"
            )
        is_adapter = peft_part(self.model) is not None
        return load_checkpoint(Path(folder, _STATE), self.model, optimizer, trainable_only=is_adapter)


def _has_transformers_model(model: nn.Module) -> bool:
    return any(isinstance(module, transformers.PreTrainedModel) for module in model.modules())


def _spread_like(reference: nn.Module, policy: nn.Module) -> None:
    """If the reference is whole and has the policy's layers of experts, give it their ranks, placement and options.

    With other options, the two would differ before the first step, and that difference would enter the loss.
    """
    shards = {name: shard for name, shard in expert_shards(policy).items() if shard.layout.group is not None}
    if not shards or expert_shards(reference) or shards.keys() != expert_modules(reference).keys():
        return
    placements = {name: shard.layout.placement for name, shard in shards.items() if shard.layout.is_movable}
    first = next(iter(shards.values()))
    group: Any = first.layout.group
    parallelize(reference, group, placement=placements or None, **keywords_of(first.runner.options))


def _check_state_after_first_step(optimizer: Optimizer, model: nn.Module) -> None:
    """State that cannot be saved should stop a run at once, and not at its first checkpoint."""

    def check() -> None:
        StoredState(model, trainable_only=True).add_optimizer(optimizer)

    once = functools.cache(check)
    optimizer.register_step_post_hook(lambda *_: once())


def _mesh(model: nn.Module, device: torch.device) -> DeviceMesh:
    """The experts' groups, one to a row."""
    mine = next(iter(expert_shards(model).values())).layout.global_ranks
    rows = sorted(set(Ranks(None).on_each(lambda: tuple(mine))))
    return DeviceMesh(device.type, rows, mesh_dim_names=("dp", "ep"))


def _require_supported(trainer: Trainer) -> None:
    args = trainer.args
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if ranks != args.world_size:
        raise ValueError(f"the model is on {ranks} ranks, but Trainer sees {args.world_size}; on CPUs, set use_cpu")
    if args.n_gpu > 1:
        raise ValueError("this process sees several GPUs; launch it with torchrun, or set CUDA_VISIBLE_DEVICES to one")
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or args.parallelism_config:
        raise ValueError("ep_moe's Trainer runs under DDP; leave out fsdp, deepspeed and parallelism_config")
    if not trainer.accelerator.even_batches:
        raise ValueError("every rank must take every step, since the others need its experts; leave even_batches on")
    if args.save_on_each_node:
        raise ValueError("the ranks write one model together, so they need one output_dir; leave out save_on_each_node")
    if args.auto_find_batch_size:
        raise ValueError("a rank that ran out of memory would leave the others waiting; leave out auto_find_batch_size")
