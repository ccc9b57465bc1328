"""transformers' Trainer for a model whose experts are spread over ranks. Its loops stay its own."""

import functools
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.optimization import Adafactor
from transformers.trainer import TRAINING_ARGS_NAME

from ep_moe.distributed.ranks import Ranks
from ep_moe.integrations.accelerate import Accelerator
from ep_moe.integrations.accelerate.checkpoints import SUBFOLDER, Prepared
from ep_moe.integrations.accelerate.sharding import reshard
from ep_moe.integrations.private import transformers as private_names
from ep_moe.integrations.subclassing import overrides, overriding, require_overridden
from ep_moe.integrations.transformers.exporting.checkpoint import peft_part, require_exportable, write_model
from ep_moe.integrations.transformers.trainer.adafactor import SpreadAdafactor
from ep_moe.integrations.transformers.trainer.balance_loss import JointBalanceLoss
from ep_moe.integrations.transformers.trainer.last_batch import Piece, pieces_of_last, watch
from ep_moe.integrations.transformers.trainer.load_report import LoadReport
from ep_moe.integrations.transformers.trainer.padding import UnusedPadding
from ep_moe.integrations.transformers.trainer.references import keeping_references_spread, spread_like
from ep_moe.integrations.transformers.trainer.rollouts import send_all_experts
from ep_moe.integrations.transformers.trainer.stock import is_stock
from ep_moe.integrations.transformers.trainer.trl_metrics import JoinedMetrics, unrecorded
from ep_moe.layer.model import expert_shards, require_expert_shards
from ep_moe.layer.packed import is_packed


class Trainer(transformers.Trainer):
    """Takes transformers' arguments. Also a mixin: `class Tuner(Trainer, trl.SFTTrainer): ...`."""

    _last: tuple[Any, list[Piece]] = None, []  # A batch with repeated samples, and the pieces that replace it.

    def __init_subclass__(cls, **options: Any) -> None:
        """TRL loads its reference model before or after our `__init__`, depending on the order of the bases."""
        super().__init_subclass__(**options)
        stock: Any = cls.__init__

        @functools.wraps(stock)
        def __init__(self: Trainer, *args: Any, **kwargs: Any) -> None:
            models = (given for given in (*args, *kwargs.values()) if isinstance(given, nn.Module))
            with keeping_references_spread(cls, next(filter(expert_shards, models), nn.Module())):
                stock(self, *args, **kwargs)

        cls.__init__ = __init__  # type: ignore[method-assign]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_overridden(Trainer, transformers.Trainer)
        private_names.TRAINER.require()
        if any(kind.__module__.startswith("trl.") for kind in type(self).__mro__):
            private_names.TRL.require()
        with overriding(transformers.trainer, Accelerator=Accelerator):
            super().__init__(*args, **kwargs)
        self._balance_loss = JointBalanceLoss(self.model, self.args)

    @overrides
    def _validate_args(self) -> None:
        """transformers calls this once it has the model and the accelerator."""
        require_expert_shards(self.model)
        _require_supported(self.args)
        self.accelerator.require_supported(self.model)
        with overriding(self, is_fsdp_enabled=False):  # Our accelerator takes an optimizer that is built already.
            super()._validate_args()
        if self.is_deepspeed_enabled and (self.optimizer or self.lr_scheduler):
            raise ValueError("under DeepSpeed, transformers ignores optimizers; pass optimizer_cls_and_kwargs instead")
        if self.is_deepspeed_enabled:  # DeepSpeed clips by its config, and would otherwise ignore the argument.
            self.accelerator.deepspeed_plugin.deepspeed_config.setdefault("gradient_clipping", self.args.max_grad_norm)

    def __setattr__(self, name: str, value: Any) -> None:
        """TRL sets these after our `__init__`. A reference model that the user has loaded may be whole."""
        if name == "ref_model" and isinstance(value, nn.Module) and "model" in vars(self):
            spread_like(value, self.model)
        if name == "vllm_generation" and value is not None:
            send_all_experts(value)
        super().__setattr__(name, value)

    # Data parallelism

    @overrides
    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        """Each run prepares the bare model anew, since weights may have been frozen or unfrozen in between."""
        if training and _has_transformers_model(self.model):
            require_exportable(self.model)
            if self.is_world_process_zero():
                _warn_of_frozen_experts(self.model)
        return super()._wrap_model(self.model if training else model, training, dataloader)

    @overrides
    def _clip_grad_norm(self, model: nn.Module, max_norm: float | None = None) -> Tensor:
        return self.accelerator.clip_grad_norm_(model.parameters(), max_norm or self.args.max_grad_norm)

    @overrides
    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        return self._clip_grad_norm(model, math.inf) if grad_norm is None else grad_norm

    # The optimizer

    @overrides
    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        reshard(self.model)
        choice = self.optimizer_cls_and_kwargs
        if self.optimizer is None and self.args.world_size > 1:
            kind, options = choice or self.get_optimizer_cls_and_kwargs(self.args, self.model)
            if kind is Adafactor and (self.is_fsdp_enabled or self.is_deepspeed_enabled):
                raise NotImplementedError("Adafactor needs whole matrices, which FSDP and DeepSpeed cut; use AdamW")
            if self.is_fsdp_enabled and kind.__module__.startswith("bitsandbytes"):
                raise NotImplementedError("bitsandbytes' optimizers do not take FSDP2's weights; use DDP, or AdamW")
            if kind is Adafactor:
                choice = SpreadAdafactor, options | {"spread_model": self.model}
        with overriding(self, optimizer_cls_and_kwargs=choice):
            return super().create_optimizer(*args, **kwargs)

    # Batches

    @overrides
    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        # A blocking copy would keep the CPU from preparing a step until the last one's optimizer has ended.
        config = self.accelerator.dataloader_config
        with overriding(config, non_blocking=config.non_blocking or _has_fresh_pinned_batches(self)):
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

    @functools.cached_property
    def _padding(self) -> UnusedPadding:
        """The first step of a run makes it, when the model has all its wrappers."""
        return UnusedPadding(self)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if inputs is not self._last[0]:
            with self._balance_loss.applied(), self._load_report.counting(), self._padding.skipped(inputs):
                return super().training_step(model, inputs, num_items_in_batch)
        losses = []
        metrics = JoinedMetrics(self, self._last[1])
        ends_step = self.accelerator.sync_gradients
        for piece in self._last[1]:
            # DeepSpeed would take its step within the first piece's backward.
            self.accelerator.sync_gradients = ends_step and piece is self._last[1][-1]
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
        """Before training has built DeepSpeed's engine, the model is evaluated without one."""
        predict = functools.partial(self._predict_together, self.prediction_step)
        with overriding(self, prediction_step=predict, is_deepspeed_enabled=self.deepspeed is not None):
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
            with overriding(transformers.trainer, deepspeed_load_checkpoint=lambda *_, **__: None):
                return super().train(*args, **kwargs)
        finally:
            self.__dict__.pop("_padding", None)
            if "_load_report" in vars(self):
                self._load_report.close()
                del self._load_report

    @overrides
    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self.state.global_step == 1 and self.args.save_strategy != "no":
            # State that cannot be saved should stop a run at once, and not at its first checkpoint.
            prepared = self._prepared(self.optimizer)
            prepared.state().add_optimizer(prepared.plain_optimizer())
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
            self._prepared().save(folder / SUBFOLDER)
        Ranks(None).on_first(lambda: torch.save(self.args, folder / TRAINING_ARGS_NAME))
        if self.is_in_train and _internal_call and self.args.save_only_model and self.args.load_best_model_at_end:
            self._prepared().save(folder / SUBFOLDER)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    @overrides
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self._prepared(self.optimizer).save(Path(output_dir, SUBFOLDER), self.lr_scheduler)

    @overrides
    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self.is_in_train:  # In training, the weights load later, with the optimizer.
            self._prepared().load(Path(resume_from_checkpoint, SUBFOLDER))

    @overrides
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self._prepared(self.optimizer).load(Path(checkpoint, SUBFOLDER), self.lr_scheduler)

    @overrides
    def _load_best_model(self) -> None:
        self._prepared().load(Path(self.state.best_model_checkpoint, SUBFOLDER))

    def _prepared(self, optimizer: Any = None) -> Prepared:
        return Prepared(self.model if self.deepspeed is None else self.deepspeed, optimizer)


def _has_transformers_model(model: nn.Module) -> bool:
    return any(isinstance(module, transformers.PreTrainedModel) for module in model.modules())


def _has_fresh_pinned_batches(trainer: transformers.Trainer) -> bool:
    """A collator of the user's own might write the next batch into memory that is still being copied."""
    is_pinned = trainer.args.device.type == "cuda" and trainer.args.dataloader_pin_memory
    return is_pinned and is_stock(trainer.data_collator)


def _require_supported(args: transformers.TrainingArguments) -> None:
    if args.n_gpu > 1:
        raise ValueError("this process sees several GPUs; launch it with torchrun, or set CUDA_VISIBLE_DEVICES to one")
    if args.save_on_each_node:
        raise ValueError("the ranks write one model together, so they need one output_dir; leave out save_on_each_node")
    if args.auto_find_batch_size:
        raise ValueError("a rank that ran out of memory would leave the others waiting; leave out auto_find_batch_size")


def _warn_of_frozen_experts(model: nn.Module) -> None:
    """A script that tunes all weights of a plain checkpoint would tune few of a quantized one's."""
    if peft_part(model) is None and any(map(is_packed, model.modules())):
        logging.getLogger("ep_moe").warning(
            "The experts are packed, so they are not trained. To train them, add an adapter, or load the model with "
            "quantization_config=dict(dequantize=True)"
        )
