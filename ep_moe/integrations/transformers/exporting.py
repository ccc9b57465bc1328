"""Writing an expert-parallel model as a checkpoint that plain transformers loads."""

import copy
import json
import os
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor, Replicate
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from ep_moe.integrations.transformers.packing import is_packed
from ep_moe.layer.ownership import expert_weights
from ep_moe.layer.shard import expert_shards
from ep_moe.training.ranks import Ranks
from ep_moe.training.state import named_tensors
from ep_moe.transport.base import Transport


def export(model: Any, folder: str | os.PathLike[str], group: ProcessGroup | None = None) -> None:
    """`save_pretrained` for a parallelized model, which may be under DDP, FSDP2 or DeepSpeed.

    A collective over `group`, by default all ranks, which must see the same `folder`. The layers' experts go to the
    ranks in turn, so that a rank holds one whole layer at a time, in CPU memory.
    """
    folder, ranks = Path(folder), Ranks(group)
    model = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
    ranks.require_experts(model)
    if any(map(is_packed, model.modules())):
        raise NotImplementedError("a model with packed experts is not exported; save the parameters that you trained")
    ranks.on_first(lambda: _start_folder(model, folder))
    tensors, shards = named_tensors(model), list(expert_shards(model).values())
    names = {tensor: name for name, tensor in tensors.items()}
    files = [f"model-{number + 1:05d}-of-{len(shards) + 1:05d}.safetensors" for number in range(len(shards) + 1)]
    sizes: dict[str, tuple[str, int]] = {}

    def write(contents: dict[str, dict[str, Tensor]]) -> None:
        for file, state in contents.items():
            state = {key: t.contiguous() for key, t in revert_weight_conversion(model, state).items()}
            save_file(_unshared(state), folder / file, metadata={"format": "pt"})
            sizes.update({key: (file, tensor.nbytes) for key, tensor in state.items()})

    writers = min(shard.transport.group.size() for shard in shards if shard.transport) if shards else 1
    for start, stop in pairwise([*range(0, len(shards), writers), len(shards)]):
        mine = {}
        for writer, number in enumerate(range(start, stop)):
            shard = shards[number]
            parts = {names[p]: _rank_share(tensors.pop(names[p])) for p in expert_weights(shard).values()}
            transport = shard.transport
            assert transport is not None
            if ranks.first in dist.get_process_group_ranks(transport.group):  # one data-parallel copy is enough
                whole = {name: _collect(part, transport, writer) for name, part in parts.items()}
                if transport.group.rank() == writer:
                    mine[files[number + 1]] = whole
        ranks.on_each(lambda mine=mine: write(mine))  # type: ignore[misc]

    dense = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]
        if ranks.is_first and name not in (model._keys_to_ignore_on_save or ()):
            dense[name] = tensor.cpu()
    ranks.on_first(lambda: write({files[0]: dense}))
    everything = {key: entry for part in ranks.on_each(lambda: sizes) for key, entry in part.items()}
    ranks.on_first(lambda: _write_index(folder, everything))


def _start_folder(model: Any, folder: Path) -> None:
    if found := sorted(path.name for path in folder.glob("model*.safetensors*")):
        raise FileExistsError(f"{folder} already holds {found[0]}; export to another folder")
    folder.mkdir(parents=True, exist_ok=True)
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__.removeprefix("FSDP")]
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _rank_share(parameter: Tensor) -> Tensor:
    """This rank's experts, whole, although FSDP has cut them over the data-parallel ranks."""
    if not isinstance(parameter, DTensor):
        return parameter.detach()
    *data_parallel, experts = parameter.placements
    return parameter.detach().redistribute(placements=[*(Replicate() for _ in data_parallel), experts]).to_local()  # type: ignore[attr-defined]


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


def _unshared(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses views of a larger tensor."""
    return {key: t if t.nbytes == t.untyped_storage().nbytes() else t.clone() for key, t in state.items()}


def _write_index(folder: Path, sizes: dict[str, tuple[str, int]]) -> None:
    """Last, so that an export that was cut short does not load."""
    index = {
        "metadata": {"total_size": sum(size for _, size in sizes.values())},
        "weight_map": {key: file for key, (file, _) in sizes.items()},
    }
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True))
