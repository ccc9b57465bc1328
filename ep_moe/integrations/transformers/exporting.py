"""Writing an expert-parallel model as a checkpoint that plain transformers loads."""

import copy
import json
import logging
import os
import re
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from ep_moe.integrations.transformers.packing import is_packed
from ep_moe.integrations.transformers.plain import Source, Unused, outline_of, plain_sources
from ep_moe.integrations.transformers.staging import STAGE, publish, staging
from ep_moe.training.ranks import Ranks
from ep_moe.transport.base import Transport

_PREDICTION_LAYERS = "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"
_log = logging.getLogger("ep_moe")


def export(model: nn.Module, folder: str | os.PathLike[str], group: ProcessGroup | None = None) -> None:
    """`save_pretrained` for a parallelized model, which may be under DDP, FSDP2 or DeepSpeed.

    A collective over `group`, by default all ranks, which must see the same `folder`. That must hold no model, and is
    left as it was if the export fails. The layers' experts go to the ranks in turn, so that a rank holds one whole
    layer at a time, in CPU memory.
    """
    folder, ranks = Path(folder), Ranks(group)
    ranks.on_each(lambda: ranks.require_experts(model))
    writer = _Writer(_pretrained_part(model), folder / STAGE, ranks)
    with ExitStack() as held:
        ranks.on_first(lambda: held.enter_context(staging(folder)))
        ranks.on_first(writer.write_configs)
        writer.write_weights()
        ranks.on_first(lambda: publish(folder))
        ranks.on_first(held.close)  # so that no rank goes on while the folder is locked


def _pretrained_part(whole: nn.Module) -> Any:
    model = next((module for module in whole.modules() if isinstance(module, PreTrainedModel)), None)
    if model is None:
        raise TypeError(f"{type(whole).__name__} holds no transformers model; use ep_moe.training.save_checkpoint")
    if any(map(is_packed, model.modules())):
        raise NotImplementedError("a model with packed experts is not exported; save the parameters that you trained")
    inside = set(model.parameters())
    if outside := [name for name, parameter in whole.named_parameters() if parameter not in inside]:
        _log.warning("The export leaves out what is not part of %s: %s", type(model).__name__, ", ".join(outside))
    return model


class _Writer:
    """One file has the dense weights, and each other a layer's experts."""

    def __init__(self, model: Any, stage: Path, ranks: Ranks) -> None:
        self.model, self.outline, self.stage, self.ranks = model, outline_of(model), stage, ranks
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
        if not any(re.search(r"mtp|nextn", key) for key in self.dense) and not Unused.of(self.model):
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
                whole = {name: _collect(part, transport, writer) for name, part in parts.items()}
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
        for key, weight in Unused.of(self.model).items() if number == 0 else ():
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


def _collect(part: Tensor, transport: Transport, writer: int) -> Tensor:
    """All experts, on the `writer`'s CPU. Other ranks get their own back."""
    group = transport.group
    if group.rank() != writer:
        if len(part):
            dist.send(part.contiguous(), group=group, group_dst=writer)
        return part
    whole = torch.empty(transport.num_experts, *part.shape[1:], dtype=part.dtype, device="cpu")
    for source in range(group.size()):
        experts = list(transport.placement.experts[source])
        piece = part if source == writer else part.new_empty(len(experts), *part.shape[1:])
        if experts and source != writer:
            dist.recv(piece, group=group, group_src=source)
        whole[experts] = piece.cpu()
    return whole


def _unshared(tensor: Tensor) -> Tensor:
    """safetensors refuses views of a larger tensor."""
    tensor = tensor.contiguous()
    return tensor if tensor.nbytes == tensor.untyped_storage().nbytes() else tensor.clone()
