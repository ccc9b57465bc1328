"""Writing an expert-parallel model as a checkpoint that plain transformers loads."""

import copy
import json
import logging
import os
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME

from ep_moe.distributed.ranks import Ranks
from ep_moe.files import flush
from ep_moe.integrations.private import transformers as private_names
from ep_moe.integrations.transformers.exporting.companions import write_companions
from ep_moe.integrations.transformers.exporting.plain import (
    Source,
    layer_of,
    outline_of,
    plain_sources,
    trained_sources_around,
)
from ep_moe.integrations.transformers.exporting.repacking import Repacker, choose_repacker
from ep_moe.integrations.transformers.exporting.staging import write_aside
from ep_moe.integrations.transformers.records import origin_of
from ep_moe.layer.model import audit_experts, require_all_experts

_PREDICTION_LAYERS = "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"
_WRAPPER_FILE = "wrapper/model.safetensors"
_log = logging.getLogger("ep_moe")


def export(
    model: nn.Module, folder: str | os.PathLike[str], group: ProcessGroup | None = None, *, repack: bool = False
) -> None:
    """`save_pretrained` for a parallelized model, which may be under DDP, FSDP2 or DeepSpeed.

    A collective over `group`, by default all ranks, which must see the same `folder`. That must hold no model, and is
    left as it was if the export fails. The layers' experts go to the ranks in turn, so that a rank holds one whole
    layer at a time, in CPU memory. Of a `PeftModel`, only the adapter is written. The tokenizer and processor files
    that the model was published with are copied.

    A model from a quantized checkpoint is written in that one's format, with its bytes. If a weight that was packed
    has changed, all are written in the model's dtype instead, unless `repack` has the changed ones quantized again.
    """
    write_model(model, Path(folder), Ranks(group), tokenizer=None, replace=False, repack=repack)


def write_model(
    model: nn.Module, folder: Path, ranks: Ranks, tokenizer: Any, replace: bool, repack: bool = False
) -> None:
    """With no `tokenizer`, the folder keeps its own, or gets the one that the model was published with."""
    ranks.on_each(lambda: require_all_experts(model, ranks.group))
    pretrained = require_exportable(model)
    adapted = peft_part(model)
    ranks.on_each(lambda: audit_experts(model, only_weights=True))
    if repack and adapted is not None:
        raise ValueError("an export of a PeftModel has only its adapter; for repack=True, call merge_and_unload first")
    repacker = choose_repacker(pretrained, repack, ranks) if adapted is None else None

    def write(stage: Path) -> None:
        ranks.on_first(lambda: write_companions(origin_of(pretrained), tokenizer, stage, folder, repacker is not None))
        _write_wrapper(model, pretrained if adapted is None else adapted, stage, ranks)
        if adapted is None:
            _Writer(pretrained, stage, ranks, repacker).write()
        else:
            from ep_moe.integrations.transformers.peft.saving import write_adapter

            write_adapter(adapted, stage, ranks)

    write_aside(folder, ranks, replace, write)


def peft_part(whole: nn.Module) -> Any:
    """The `PeftModel` in it, or None."""
    kind = getattr(sys.modules.get("peft"), "PeftModel", ())
    return next((module for module in whole.modules() if isinstance(module, kind)), None)


def require_exportable(whole: nn.Module) -> Any:
    """Raise if an export would refuse `whole`, and return the transformers model in it. This is no collective."""
    model = transformers_model_in(whole)
    if peft_part(whole) is None:  # Otherwise only the adapter is written.
        require_readable_weights(model)
        outline = outline_of(model)
        plain_sources(model, outline)
        for conversion in getattr(outline, "_weight_conversions", None) or ():
            conversion.reverse_transform()
        with tempfile.TemporaryDirectory() as scratch:  # transformers validates a config only as it saves it.
            _write_configs(model, _config_of(model), Path(scratch))
    return model


def transformers_model_in(whole: nn.Module) -> Any:
    private_names.EXPORT.require()
    model = next((module for module in whole.modules() if isinstance(module, PreTrainedModel)), None)
    if model is None:
        raise TypeError(f"{type(whole).__name__} holds no transformers model; use ep_moe.training.save_checkpoint")
    return model


def require_readable_weights(model: Any) -> None:
    if getattr(model.config, "quantization_config", None) and getattr(model, "is_quantized", False):
        raise NotImplementedError("a model that transformers has quantized is not exported; train an adapter")
    if getattr(model, "_hf_peft_config_loaded", False):
        raise NotImplementedError("an adapter from add_adapter or load_adapter is not exported; use get_peft_model")


def _write_wrapper(whole: nn.Module, model: nn.Module, stage: Path, ranks: Ranks) -> None:
    """What a module around the model trains, such as a value head, has no place in transformers' files."""
    state = {}
    for name, (read, layout) in trained_sources_around(whole, model).items():
        tensor = read() if layout is None else layout.gather_whole(read(), writer=0)
        if ranks.is_first:
            state[name] = tensor.cpu()

    def write() -> None:
        if state:
            (stage / _WRAPPER_FILE).parent.mkdir()
            save_file(_unshared(state), stage / _WRAPPER_FILE, {"format": "pt"})

    ranks.on_first(write)


def _config_of(model: Any) -> Any:
    """A copy, which describes all that is written, and no quantization."""
    own = copy.deepcopy(model.config)
    own.dtype = model.dtype
    config = copy.deepcopy(origin_of(model).outer_config)
    if config is None:
        config = own
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
    else:
        part = next(name for name in config.sub_configs if type(getattr(config, name)) is type(own))
        setattr(config, part, own)
        config.dtype = model.dtype
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    return config


def _write_configs(model: Any, config: Any, folder: Path) -> None:
    config.save_pretrained(folder)
    if not model.can_generate():
        return
    if model.generation_config.to_dict() == origin_of(model).generation_settings:
        # transformers loads settings that it refuses to save, and some models are published with those.
        model.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME)
    else:
        model.generation_config.save_pretrained(folder)


class _Writer:
    """One file has the dense weights, and each other a layer's experts."""

    def __init__(self, model: Any, stage: Path, ranks: Ranks, repacker: Repacker | None) -> None:
        self.model = model
        self.repacker = repacker
        self.stage = stage
        self.ranks = ranks
        self.origin = origin_of(model)
        self.outline = outline_of(model)
        self.dense: dict[str, Source] = {}
        self.layers: dict[str, dict[str, Source]] = defaultdict(dict)
        for name, source in plain_sources(model, self.outline).items():
            if source.layout:
                self.layers[layer_of(name)][name] = source
            else:
                self.dense[name] = source
        self.written: dict[str, tuple[str, int]] = {}  # Each tensor's file and size.

    def write(self) -> None:
        self.ranks.on_first(self._write_configs)
        self._write_experts()
        self._write_dense()
        self.ranks.on_first(self._write_index)

    def _write_configs(self) -> None:
        config = _config_of(self.model)
        if not any(re.search(r"mtp|nextn", key) for key in self.dense) and not self.origin.unused:
            for part in (config, config.get_text_config()):
                for field in filter(vars(part).get, _PREDICTION_LAYERS):
                    _log.warning("The model has no multi-token prediction layer, so the export's %s is 0", field)
                    setattr(part, field, 0)
        if self.repacker is not None:
            quantization = self.repacker.quantization
            if quantization.text_settings:
                config.get_text_config().quantization_config = quantization.text_settings
            if quantization.settings:
                config.quantization_config = quantization.settings
        _write_configs(self.model, config, self.stage)

    def _write_experts(self) -> None:
        layouts = (source.layout for sources in self.layers.values() for source in sources.values())
        writers = min((layout.world_size for layout in layouts if layout), default=1)
        mine: dict[int, dict[str, Tensor]] = {}
        for number, sources in enumerate(self.layers.values(), 1):
            if whole := self._gather(sources, writer=(number - 1) % writers):
                mine[number] = whole
            if number % writers == 0 or number == len(self.layers):
                self.ranks.on_each(lambda: self._write_file(*mine.popitem()) if mine else None)
        self.written = {key: entry for part in self.ranks.on_each(lambda: self.written) for key, entry in part.items()}

    def _gather(self, sources: dict[str, Source], writer: int) -> dict[str, Tensor]:
        """A layer's experts on the rank that writes them, and nothing on the others."""
        whole = {}
        for name, (read, layout) in sources.items():
            assert layout is not None
            part = read()
            if self.ranks.first in layout.global_ranks:  # One data-parallel copy is enough.
                gathered = layout.gather_whole(part, writer)
                if layout.rank == writer:
                    whole[name] = gathered
        return whole

    def _write_dense(self) -> None:
        dense = {}
        for name, source in self.dense.items():
            tensor = source.read()
            if self.ranks.is_first:
                dense[name] = tensor.cpu()
        self.ranks.on_first(lambda: self._write_file(0, dense))

    def _write_file(self, number: int, state: dict[str, Tensor]) -> None:
        if self.repacker is None:
            state = self.origin.layout.arrange(self.outline, state)
        else:
            state = self.repacker.pack(state, self.origin.layout, self.outline)
        if number == 0:
            state |= self._unused(state)
        file = f"model-{number + 1:05d}-of-{len(self.layers) + 1:05d}.safetensors"
        save_file(_unshared(state), self.stage / file, {"format": "pt"})
        flush(self.stage / file)  # Only this rank's machine can, on a shared file system.
        self.written |= {key: (file, tensor.nbytes) for key, tensor in state.items()}

    def _unused(self, dense: dict[str, Tensor]) -> dict[str, Tensor]:
        """What the source had beside the model's own tensors."""
        unused = {}
        for key, weight in self.origin.unused.items():
            if key in dense or key in self.written:
                continue
            if isinstance(weight, Tensor):
                unused[key] = weight
            elif self.repacker is None:
                unused[key] = weight.decode(self.model.dtype)
            else:
                unused |= weight.tensors
        if self.repacker is not None:
            unused |= self.repacker.accessories_for([*dense, *self.written, *unused])
        return unused

    def _write_index(self) -> None:
        index = {
            "metadata": {"total_size": sum(size for _, size in self.written.values())},
            "weight_map": {key: file for key, (file, _) in self.written.items()},
        }
        (self.stage / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True))


def _unshared(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses views of a larger tensor, and one tensor under two keys."""
    unshared = {}
    addresses = set()
    for key, tensor in state.items():
        tensor = tensor.contiguous()
        if tensor.nbytes != tensor.untyped_storage().nbytes() or tensor.data_ptr() in addresses:
            tensor = tensor.clone()
        addresses.add(tensor.data_ptr())
        unshared[key] = tensor
    return unshared
