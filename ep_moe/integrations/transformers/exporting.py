"""Writing an expert-parallel model as a checkpoint that plain transformers loads."""

import copy
import json
import logging
import os
import re
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import AutoTokenizer, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.tokenization_utils_base import TOKENIZER_CONFIG_FILE
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, cached_file

from ep_moe.integrations.transformers.origin import Origin
from ep_moe.integrations.transformers.plain import (
    Source,
    gather_experts,
    outline_of,
    plain_sources,
)
from ep_moe.integrations.transformers.records import is_packed, model_record
from ep_moe.integrations.transformers.staging import STAGE, publish, require_no_model, staging
from ep_moe.training.ranks import Ranks
from ep_moe.transport.base import Transport

_PREDICTION_LAYERS = "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"
_log = logging.getLogger("ep_moe")


def export(model: nn.Module, folder: str | os.PathLike[str], group: ProcessGroup | None = None) -> None:
    """`save_pretrained` for a parallelized model, which may be under DDP, FSDP2 or DeepSpeed; and its tokenizer.

    A collective over `group`, by default all ranks, which must see the same `folder`. That must hold no model, and is
    left as it was if the export fails. The layers' experts go to the ranks in turn, so that a rank holds one whole
    layer at a time, in CPU memory. Of a `PeftModel`, only the adapter is written.
    """
    write_model(model, Path(folder), Ranks(group), tokenizer=None, replace=False)


def write_model(model: nn.Module, folder: Path, ranks: Ranks, tokenizer: Any, replace: bool) -> None:
    """With no `tokenizer`, the folder keeps its own, or gets the one that the model was published with."""
    ranks.on_each(lambda: ranks.require_experts(model))
    pretrained = require_exportable(model)
    if (adapted := peft_part(model)) is not None:
        from ep_moe.integrations.transformers.peft_saving import write_adapter

        ranks.on_first(lambda: None if replace else require_no_model(folder))
        write_adapter(adapted, folder, ranks)
    else:
        _warn_of_the_rest(model, pretrained)
        writer = _Writer(pretrained, folder / STAGE, ranks)
        with ExitStack() as held:
            ranks.on_first(lambda: held.enter_context(staging(folder, replace)))
            ranks.on_first(writer.write_configs)
            writer.write_weights()
            ranks.on_first(lambda: publish(folder, replace))
            ranks.on_first(held.close)  # so that no rank goes on while the folder is locked
    ranks.on_first(lambda: _write_tokenizer(tokenizer, pretrained, folder))


def peft_part(whole: nn.Module) -> Any:
    """The `PeftModel` in it, or None."""
    kind = getattr(sys.modules.get("peft"), "PeftModel", ())
    return next((module for module in whole.modules() if isinstance(module, kind)), None)


def require_exportable(whole: nn.Module) -> Any:
    """Returns the transformers model in it."""
    model = next((module for module in whole.modules() if isinstance(module, PreTrainedModel)), None)
    if model is None:
        raise TypeError(f"{type(whole).__name__} holds no transformers model; use ep_moe.training.save_checkpoint")
    if peft_part(whole) is not None:  # only its adapter is written
        return model
    if any(map(is_packed, model.modules())):
        raise NotImplementedError("a model with packed experts is not exported; save the parameters that you trained")
    if getattr(model, "_hf_peft_config_loaded", False):
        raise NotImplementedError("an adapter from add_adapter or load_adapter is not exported; use get_peft_model")
    return model


def _warn_of_the_rest(whole: nn.Module, model: nn.Module) -> None:
    inside = set(model.parameters())
    if outside := [name for name, parameter in whole.named_parameters() if parameter not in inside]:
        _log.warning("The export leaves out what is not part of %s: %s", type(model).__name__, ", ".join(outside))


def _write_tokenizer(tokenizer: Any, model: Any, folder: Path) -> None:
    if tokenizer is None and model.name_or_path and not (folder / TOKENIZER_CONFIG_FILE).exists():
        where = (model_record(model).origin or Origin()).hub_options | {"local_files_only": True}
        try:
            cached_file(model.name_or_path, TOKENIZER_CONFIG_FILE, **where)  # or transformers makes up an empty one
            tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False, **where)
        except (OSError, ValueError, ImportError) as error:
            _log.warning("The export has no tokenizer, since that of %s does not load: %s", model.name_or_path, error)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


class _Writer:
    """One file has the dense weights, and each other a layer's experts."""

    def __init__(self, model: Any, stage: Path, ranks: Ranks) -> None:
        self.model, self.outline, self.stage, self.ranks = model, outline_of(model), stage, ranks
        self.unused = (model_record(model).origin or Origin()).unused
        self.dense: dict[str, Source] = {}
        self.layers: dict[tuple[str, Transport], dict[str, Source]] = defaultdict(dict)
        for name, source in plain_sources(model, self.outline).items():
            if source.transport:
                self.layers[name.rpartition(".")[0], source.transport][name] = source
            elif name not in (model._keys_to_ignore_on_save or ()):
                self.dense[name] = source
        self.written: dict[str, tuple[str, int]] = {}  # each tensor's file and size

    def write_configs(self) -> None:
        config = copy.deepcopy(self.model.config)
        config.dtype, config.architectures = self.model.dtype, [type(self.model).__name__.removeprefix("FSDP")]
        if not any(re.search(r"mtp|nextn", key) for key in self.dense) and not self.unused:
            for part in (config, config.get_text_config()):
                for field in filter(vars(part).get, _PREDICTION_LAYERS):
                    _log.warning("The model has no multi-token prediction layer, so the export's %s is 0", field)
                    setattr(part, field, 0)
        config.save_pretrained(self.stage)
        if self.model.can_generate():
            self.model.generation_config.save_pretrained(self.stage)

    def write_weights(self) -> None:
        writers = min((transport.group.size() for _, transport in self.layers), default=1)
        mine: dict[int, dict[str, Tensor]] = {}
        for number, ((_, transport), sources) in enumerate(self.layers.items(), 1):
            parts, writer = {name: source.read() for name, source in sources.items()}, (number - 1) % writers
            if self.ranks.first in dist.get_process_group_ranks(transport.group):  # one data-parallel copy is enough
                whole = {name: gather_experts(part, transport, writer) for name, part in parts.items()}
                if transport.group.rank() == writer:
                    mine[number] = whole
            if number % writers == 0 or number == len(self.layers):
                self.ranks.on_each(lambda: self._write(*mine.popitem()) if mine else None)

        dense = {}
        for name, source in self.dense.items():
            tensor = source.read()
            if self.ranks.is_first:
                dense[name] = tensor.cpu()
        self.written = {key: entry for part in self.ranks.on_each(lambda: self.written) for key, entry in part.items()}
        self.ranks.on_first(lambda: self._write(0, dense))
        self.ranks.on_first(self._write_index)

    def _write(self, number: int, state: dict[str, Tensor]) -> None:
        state = revert_weight_conversion(self.outline, state)
        file = f"model-{number + 1:05d}-of-{len(self.layers) + 1:05d}.safetensors"
        for key, weight in self.unused.items() if number == 0 else ():
            if key not in state and key not in self.written:
                state[key] = weight if isinstance(weight, Tensor) else weight.decode(self.model.dtype).squeeze(0)
        save_file({key: _unshared(tensor) for key, tensor in state.items()}, self.stage / file, {"format": "pt"})
        with open(self.stage / file, "r+b") as saved:
            os.fsync(saved.fileno())
        self.written |= {key: (file, tensor.nbytes) for key, tensor in state.items()}

    def _write_index(self) -> None:
        index = {
            "metadata": {"total_size": sum(size for _, size in self.written.values())},
            "weight_map": {key: file for key, (file, _) in self.written.items()},
        }
        (self.stage / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True))


def _unshared(tensor: Tensor) -> Tensor:
    """safetensors refuses views of a larger tensor."""
    tensor = tensor.contiguous()
    return tensor if tensor.nbytes == tensor.untyped_storage().nbytes() else tensor.clone()
