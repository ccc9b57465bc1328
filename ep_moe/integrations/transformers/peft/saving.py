"""Saving a `PeftModel` in PEFT's own format, with the experts of all ranks."""

import math
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist
from peft import PeftModel
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from ep_moe.distributed.ranks import Ranks, wait_for_arrivals
from ep_moe.integrations.subclassing import overrides
from ep_moe.integrations.transformers.exporting.plain import own_experts
from ep_moe.integrations.transformers.exporting.staging import write_aside
from ep_moe.layer.guards.shares import ExpertShare
from ep_moe.layer.model import expert_shards, parameters_elsewhere
from ep_moe.layer.ownership import adapter_weights, expert_weights
from ep_moe.layout.expert_layout import ExpertLayout
from ep_moe.simulation.world import is_simulated

_PATIENCE_SECONDS = 60
_PREFIX = "base_model.model."  # PEFT puts this before the model's own names.


class WithAllExperts:
    """For the methods of a `PeftModel` that would see only this rank's experts."""

    @overrides
    def get_nb_trainable_parameters(self: Any) -> tuple[int, int]:
        trained, total = super().get_nb_trainable_parameters()  # type: ignore[misc]
        return trained + parameters_elsewhere(self, only_trainable=True), total + parameters_elsewhere(self)

    def save_pretrained(self: Any, save_directory: str | os.PathLike[str], *args: Any, **options: Any) -> None:
        """A collective, if the adapter has anything of the experts."""
        if not _spread_tensors(self):
            return PeftModel.save_pretrained(self, save_directory, *args, **options)
        if not is_simulated():  # There, the scheduler notices a rank that is missing.
            _require_every_rank()
        ranks = Ranks(None)
        write_aside(
            Path(save_directory), ranks, True, lambda stage: write_adapter(self, stage, ranks, *args, **options)
        )


def write_adapter(model: Any, stage: Path, ranks: Ranks, *args: Any, **options: Any) -> None:
    """A collective, within `write_aside`."""
    live = model.state_dict(keep_vars=True)
    spread = _spread_tensors(model)
    state = dict(options.get("state_dict") or {key: tensor.detach() for key, tensor in live.items()})
    state |= {key: tensor.as_subclass(Tensor) for key, tensor in state.items() if isinstance(tensor, ExpertShare)}
    for key, tensor in live.items():
        if tensor in spread:
            whole = spread[tensor].gather_whole(own_experts(state.get(key, tensor)), writer=0)
            factor = re.search(r"\.lora_([AB])\.", key)
            state[key] = as_in_peft(factor[1], whole) if factor else whole
    ranks.on_first(lambda: _copy_model_card(stage))
    options |= dict(state_dict=state, is_main_process=ranks.is_first)
    ranks.on_each(lambda: PeftModel.save_pretrained(model, os.fspath(stage), *args, **options))
    ranks.on_first(lambda: _keep_keys_loadable(model.get_base_model(), stage))


def _keep_keys_loadable(base: nn.Module, stage: Path) -> None:
    """PEFT renames an adapter's keys as transformers renames a checkpoint's, even if they have their new names already.

    In a few families that spoils them, and the adapter is left out with only a warning. Such keys get their old names.
    """
    if not isinstance(base, PreTrainedModel) or get_checkpoint_conversion_mapping(base.config.model_type) is None:
        return
    rules = [rule for rule in get_model_conversion_mapping(base) if isinstance(rule, WeightRenaming)]

    def renamed(key: str) -> str:
        return rename_source_key(key, rules, [])[0]

    def stored_as(key: str) -> str:
        name = key.removeprefix(_PREFIX)
        if ".lora_" not in name or name.endswith(renamed(name)):  # PEFT lets a rule that only drops a prefix pass.
            return key
        old_names = (rule.reverse_transform().rename_source_key(name)[0] for rule in rules)
        return next((_PREFIX + old for old in old_names if renamed(old) == name), key)

    for file in stage.rglob(SAFETENSORS_WEIGHTS_NAME):
        with safe_open(file, "pt") as saved:
            keys = {key: stored_as(key) for key in saved.keys()}  # noqa: SIM118  (This is no dict.)
            if all(key == old for key, old in keys.items()):
                continue
            tensors = {old: saved.get_tensor(key).clone() for key, old in keys.items()}
        save_file(tensors, file, {"format": "pt"})


def _copy_model_card(stage: Path) -> None:
    """PEFT adds to a card that it finds, and would otherwise replace the user's."""
    with suppress(FileNotFoundError):
        shutil.copyfile(stage.parent / "README.md", stage / "README.md")


def as_in_peft(letter: str, stacked: Tensor) -> Tensor:
    """The matrix that PEFT holds for a factor, "A" or "B", that has the experts first."""
    return stacked.flatten(0, 1) if letter == "A" else stacked.permute(1, 2, 0).flatten(1)


def _spread_tensors(model: Any) -> dict[Tensor, ExpertLayout]:
    """What PEFT may save of the experts: their adapters, their biases, and copies that `modules_to_save` made."""
    spread: dict[Tensor, ExpertLayout] = {}
    has_biases = any(getattr(config, "bias", "none") != "none" for config in model.peft_config.values())
    for prefix, shard in expert_shards(model).items():
        saved = set(adapter_weights(shard).values())
        for name, weight in expert_weights(shard).items() if shard.layout.group else ():
            if weight in saved or ".modules_to_save." in prefix or (has_biases and name.endswith("bias")):
                spread[weight] = shard.layout
    return spread


def _require_every_rank() -> None:
    """Scripts often save on the first rank alone, where a collective would hang."""
    store = dist.distributed_c10d._get_default_store()
    key = "ep_moe/adapter_saves"
    size = dist.get_world_size()
    saves = math.ceil(store.add(key, 1) / size)  # The counter is never reset, and each save adds one for every rank.
    if not wait_for_arrivals(store, key, saves * size, _PATIENCE_SECONDS):
        raise RuntimeError(
            f"the other ranks hold experts of this adapter, and did not call save_pretrained within "
            f"{_PATIENCE_SECONDS} s; call it on every rank, or train with ep_moe.integrations.transformers.Trainer"
        )
