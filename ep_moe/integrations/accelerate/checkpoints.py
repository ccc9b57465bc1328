"""A prepared model and its optimizer, in a checkpoint of ours within one of accelerate's or of the Trainer's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from accelerate.optimizer import AcceleratedOptimizer
from torch import nn

from ep_moe.distributed.ranks import Ranks
from ep_moe.training.checkpoint import read_state, write_state
from ep_moe.training.stored_state import StoredState

SUBFOLDER = "ep_moe"


class Prepared(NamedTuple):
    """Under DeepSpeed, `model` is the engine."""

    model: nn.Module
    optimizer: Any = None

    def save(self, folder: Path, scheduler: Any = None) -> None:
        extra = None if scheduler is None else scheduler.state_dict()
        write_state(folder, self.state(), self.plain_optimizer(), extra, Ranks(None))

    def load(self, folder: Path, scheduler: Any = None) -> None:
        if not Ranks(None).on_first(folder.is_dir):
            raise FileNotFoundError(
                f"{folder.parent} was saved by another trainer or with save_only_model, so it cannot be resumed; "
                "load it with from_pretrained, and start a new run"
            )
        state = self.state()
        extra = read_state(folder, state, self.plain_optimizer(), Ranks(None))
        if scheduler is not None:
            scheduler.load_state_dict(state.fit_scheduler(extra))

    def state(self) -> StoredState:
        """Of a PEFT model, only what is trained."""
        is_adapter = any(hasattr(module, "peft_config") for module in self.model.modules())
        if not _is_engine(self.model):
            return StoredState(self.model, is_adapter)
        from ep_moe.integrations.deepspeed.zero_state import ZeroState

        return ZeroState(self.model, is_adapter)

    def plain_optimizer(self) -> Any:
        return self.optimizer.optimizer if isinstance(self.optimizer, AcceleratedOptimizer) else self.optimizer


def pair_up(models: Sequence[nn.Module], optimizers: Sequence[Any]) -> list[Prepared]:
    """A checkpoint has one optimizer, so a model appears once for each of its own, or else alone."""
    pairs = []
    for model in models:
        own = [optimizer for optimizer in optimizers if _trains(optimizer, model)]
        pairs += [Prepared(model, optimizer) for optimizer in own or [None]]
    return pairs


def save_prepared(folder: Path, pairs: Sequence[Prepared]) -> None:
    for number, pair in enumerate(pairs):
        pair.save(_subfolder(folder, number), _engines_scheduler(pair.model))


def load_prepared(folder: Path, pairs: Sequence[Prepared]) -> None:
    for number, pair in enumerate(pairs):
        pair.load(_subfolder(folder, number), _engines_scheduler(pair.model))


def _subfolder(folder: Path, number: int) -> Path:
    return folder / (f"{SUBFOLDER}-{number}" if number else SUBFOLDER)


def _trains(optimizer: Any, model: nn.Module) -> bool:
    if _is_engine(model):
        return optimizer.optimizer is model.optimizer
    held = {weight for group in optimizer.param_groups for weight in group["params"]}
    return not held.isdisjoint(model.state_dict(keep_vars=True).values())


def _engines_scheduler(model: nn.Module) -> Any:
    """accelerate leaves that one to the engine's own checkpoint."""
    return model.lr_scheduler if _is_engine(model) else None


def _is_engine(model: nn.Module) -> bool:
    """This goes by the class's name, since DeepSpeed may be absent."""
    return any(kind.__name__ == "DeepSpeedEngine" for kind in type(model).__mro__)
