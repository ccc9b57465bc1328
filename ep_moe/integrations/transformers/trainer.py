"""transformers' Trainer for a model whose experts are spread over ranks. Its loops stay its own."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers.trainer import TRAINING_ARGS_NAME

from ep_moe.integrations.ddp import DistributedDataParallel
from ep_moe.integrations.transformers.exporting import peft_part, require_exportable, write_model
from ep_moe.integrations.transformers.last_batch import Piece, pieces_of_last, watch
from ep_moe.layer.shard import expert_shards, require_expert_shards
from ep_moe.training import clip_grad_norm_, load_checkpoint, save_checkpoint
from ep_moe.training.ranks import Ranks

_STATE = "ep_moe"  # in each of Trainer's checkpoints: the weights and the optimizer, for any number of ranks


class Trainer(transformers.Trainer):
    """Takes transformers' arguments. Also a mixin: `class Tuner(Trainer, trl.SFTTrainer): ...`."""

    _last: tuple[Any, list[Piece]] = None, []  # a batch with repeated samples, and what runs in its place

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_expert_shards(self.model)
        _require_supported(self)

    # Data parallelism

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        if not training:
            return super()._wrap_model(model, training, dataloader)
        if self.args.save_strategy != "no":
            require_exportable(self.model)
        super()._wrap_model(self.model, training, dataloader)
        # In evaluation mode, accelerate adds autocast and torch.compile, but not torch's DDP.
        prepared = self.accelerator.prepare_model(self.model, evaluation_mode=True)
        if self.args.world_size == 1:
            return prepared
        options = self.accelerator.ddp_handler.to_kwargs() if self.accelerator.ddp_handler else {}
        return DistributedDataParallel(prepared, _mesh(self.model, self.args.device), **options)

    def _clip_grad_norm(self, model: nn.Module, max_norm: float | None = None) -> Tensor:
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(model, max_norm or self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        return self._clip_grad_norm(model, math.inf) if grad_norm is None else grad_norm

    # The last batch

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super()._get_dataloader(*args, **kwargs)
        if self.args.average_tokens_across_devices:  # otherwise the ranks' losses add up to no one process's anyway
            watch(loader)
        return loader

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        return super().get_batch_samples(map(self._noticing_repeats, epoch_iterator), *args, **kwargs)

    def _noticing_repeats(self, inputs: Any) -> Any:
        pieces = pieces_of_last(self.accelerator.gradient_state.active_dataloader)
        self._last = inputs if pieces else None, pieces
        return inputs

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        if batch_samples and batch_samples[-1] is self._last[0]:
            pieces = [self._prepare_inputs(piece.without_repeated_labels()) for piece in self._last[1]]
            batch_samples = [*batch_samples[:-1], *pieces]
        return super()._get_num_items_in_batch(batch_samples, device)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if inputs is not self._last[0]:
            return super().training_step(model, inputs, num_items_in_batch)
        losses = []
        for piece in self._last[1]:
            # The ranks' losses are averaged. With a count of items, each is divided by that of all ranks already.
            weight = piece.share * self.args.world_size if num_items_in_batch is None else float(piece.share > 0)
            with _overriding(self, compute_loss=functools.partial(_times, weight, self.compute_loss)):
                losses.append(super().training_step(model, piece.inputs, num_items_in_batch))
        return torch.stack(losses).sum()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with _overriding(self, prediction_step=functools.partial(self._predict_together, self.prediction_step)):
            return super().evaluation_loop(*args, **kwargs)

    def _predict_together(
        self, step: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """`prediction_step`, with the mean loss of all ranks' real tokens or samples."""
        with _overriding(self.args, average_tokens_across_devices=False):  # so that a loss is this rank's own mean
            loss, *predictions = step(model, inputs, *args, **kwargs)
            if loss is None:
                return loss, *predictions
            pieces = pieces_of_last(self.accelerator.gradient_state.active_dataloader)
            sums = torch.zeros(2, device=loss.device)  # of weighted losses and of weights
            for piece in pieces or [Piece(inputs, 1.0)]:
                mean = step(model, piece.inputs, True)[0] if pieces else loss
                items = self._get_num_items_in_batch([piece.without_repeated_labels()], loss.device)
                if weight := piece.share if items is None else float(items):
                    sums[0] += weight * mean
                    sums[1] += weight
        total, weights = self.accelerator.reduce(sums)
        return total / weights, *predictions

    # Files

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A collective. It replaces a model that is in the folder already."""
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        write_model(self.model, folder, Ranks(None), tokenizer, replace=True)
        Ranks(None).on_first(lambda: torch.save(self.args, folder / TRAINING_ARGS_NAME))
        if self.is_in_train and _internal_call and self.args.save_only_model and self.args.load_best_model_at_end:
            self._save_state(folder, None)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self._save_state(output_dir, self.optimizer.optimizer, self.lr_scheduler.state_dict())

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self.is_in_train:  # otherwise the weights come with the optimizer, which does not exist yet
            self._load_state(resume_from_checkpoint, None)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self.lr_scheduler.load_state_dict(self._load_state(checkpoint, self.optimizer.optimizer))

    def _load_best_model(self) -> None:
        self._load_state(self.state.best_model_checkpoint, None)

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


@contextmanager
def _overriding(instance: object, **attributes: object) -> Iterator[None]:
    """Unlike a method of ours, this takes effect even under a subclass that does not call `super`."""
    before = {name: vars(instance).pop(name) for name in attributes if name in vars(instance)}
    vars(instance).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            delattr(instance, name)
        vars(instance).update(before)


def _times(weight: float, compute_loss: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return weight * compute_loss(*args, **kwargs)


def _mesh(model: nn.Module, device: torch.device) -> DeviceMesh:
    """The experts' groups, one to a row."""
    transport = next(iter(expert_shards(model).values())).transport
    mine = dist.get_process_group_ranks(transport.group) if transport else [dist.get_rank()]
    rows = sorted(set(Ranks(None).on_each(lambda: tuple(mine))))
    return DeviceMesh(device.type, rows, mesh_dim_names=("dp", "ep"))


def _require_supported(trainer: Trainer) -> None:
    args, ranks = trainer.args, dist.get_world_size() if dist.is_initialized() else 1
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
