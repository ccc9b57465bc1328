"""Saving and restoring a model and its optimizer, at any number of ranks."""

import io
import logging
import os
import pickle
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from ep_moe.config import require_kind
from ep_moe.distributed.ranks import Ranks
from ep_moe.layer.model import audit_experts, require_all_experts, require_pipeline_group
from ep_moe.training import folder
from ep_moe.training.stages import join_stages, without_parameters
from ep_moe.training.stored_state import StoredState

_OBJECTS = "objects.pt"


def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Any = None,
    group: ProcessGroup | None = None,
    trainable_only: bool = False,
    pipeline_group: ProcessGroup | None = None,
) -> None:
    """Write the folder `path`. A checkpoint that is already there stays valid until this one is whole.

    A collective over `group`, by default all ranks, which must see the same folder. `extra` is the first rank's, and
    may hold tensors, numbers, strings and containers of them: a step count, a scheduler's `state_dict()`.
    `trainable_only` leaves out frozen parameters, such as the base of an adapter; load with it too. If `model` is a
    stage of a pipeline, `pipeline_group` has one rank of each stage, and the stages must keep the whole model's names.
    """
    _check_arguments(path, model, optimizer)
    write_state(path, StoredState(model, trainable_only), optimizer, extra, Ranks(group), pipeline_group)


def write_state(
    path: str | os.PathLike[str],
    state: StoredState,
    optimizer: Optimizer | None,
    extra: Any,
    ranks: Ranks,
    pipeline_group: ProcessGroup | None = None,
) -> None:
    """`save_checkpoint`, for a host that has its own kind of `StoredState`."""
    from ep_moe.training import shards  # It is slow to import.

    model = state.model
    objects = {"extra": extra, "optimizer": None}

    def gather_state() -> dict[str, torch.dtype]:
        require_all_experts(model, ranks.group)
        require_pipeline_group(model, pipeline_group)
        objects["optimizer"] = None if optimizer is None else state.add_optimizer(optimizer)
        return {key: tensor.dtype for key, tensor in state.tensors.items()}

    _require_equal_dtypes(ranks.on_each(gather_state))
    # Experts that a tool has overwritten must not replace the last good checkpoint.
    ranks.on_each(lambda: audit_experts(model, only_weights=True))
    if pipeline_group is not None:
        stages = Ranks(pipeline_group).on_each(lambda: (list(state.tensors), objects["optimizer"]))
        ranks.on_each(lambda: objects.update(optimizer=join_stages(stages)))
    with ExitStack() as writing:
        subfolder = ranks.on_first(lambda: writing.enter_context(folder.new_subfolder(Path(path))))
        ranks.on_first(lambda: _write_objects(objects, subfolder))
        ranks.on_each(lambda: _require_visible(subfolder))
        shards.write(subfolder, state.tensors, ranks.group)
        files = ranks.on_first(lambda: sorted(subfolder.iterdir()))
        shares = ranks.on_each(lambda: [(file.name, folder.checksum(file)) for file in ranks.share(files)])
        ranks.on_first(lambda: folder.commit(subfolder, dict(sorted(pair for share in shares for pair in share))))
        ranks.on_first(writing.close)


def load_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    group: ProcessGroup | None = None,
    trainable_only: bool = False,
    pipeline_group: ProcessGroup | None = None,
) -> Any:
    """Restore what `save_checkpoint` wrote, in place, and return its `extra`. A collective, as that is.

    A missing or damaged file, or another model's checkpoint, raises on every rank before anything is changed.
    """
    _check_arguments(path, model, optimizer)
    return read_state(path, StoredState(model, trainable_only), optimizer, Ranks(group), pipeline_group)


def read_state(
    path: str | os.PathLike[str],
    state: StoredState,
    optimizer: Optimizer | None,
    ranks: Ranks,
    pipeline_group: ProcessGroup | None = None,
) -> Any:
    """`load_checkpoint`, for a host that has its own kind of `StoredState`."""
    from ep_moe.training import shards

    manifest = ranks.on_first(lambda: folder.read_manifest(Path(path)))
    ranks.on_each(lambda: folder.verify(manifest, ranks.share(list(manifest.sizes))))
    subfolder = manifest.subfolder
    found: dict[str, Any] = {}
    elsewhere: set[str] = set()  # These are the other stages' weights.
    if pipeline_group is not None:
        elsewhere = {
            key for keys in Ranks(pipeline_group).on_each(lambda: [*state.tensors, *state.skipped]) for key in keys
        }
        elsewhere -= state.tensors.keys()
        state.skipped |= elsewhere

    def plan() -> None:
        stored = shards.describe(subfolder, manifest.sizes)
        for key in state.leave_out_partial_buffers(stored):
            logging.getLogger("ep_moe").warning("%s has only one rank's %s, so the model keeps its own", path, key)
        shapes = {key: tensor.size() for key, tensor in state.tensors.items()}
        weights = [key for key in stored if key.startswith("model.") and key not in state.skipped]
        _compare(path, shapes, {key: stored[key][0] for key in weights})
        found.update(_read_objects(subfolder))
        if optimizer is not None:
            if found["optimizer"] is None:
                raise ValueError(f"{path} was saved without an optimizer")
            saved = without_parameters(found["optimizer"], elsewhere)
            found["optimizer"] = state.expect_optimizer(optimizer, saved, stored, shapes)

    ranks.on_each(plan)
    shards.read(subfolder, state.tensors, ranks.group)
    state.finish_weights()
    if optimizer is not None:
        state.fill_optimizer(optimizer, found["optimizer"])
    return found["extra"]


def read_extra(root: Path) -> object:
    """A checkpoint's `extra` alone. Not a collective."""
    manifest = folder.read_manifest(root)
    folder.verify(manifest, [_OBJECTS])
    return _read_objects(manifest.subfolder)["extra"]


def _check_arguments(path: object, model: object, optimizer: object) -> None:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"the first argument is the checkpoint's folder, not a {type(path).__name__}")
    require_kind("model", model, nn.Module)
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer must be an optimizer, not a {type(optimizer).__name__}; other state goes in extra")


def _read_objects(subfolder: Path) -> dict[str, Any]:
    return torch.load(subfolder / _OBJECTS, map_location="cpu", weights_only=True)


def _write_objects(objects: dict[str, Any], subfolder: Path) -> None:
    # Through memory, since `torch.save` does not say why a write to a file has failed.
    buffer = io.BytesIO()
    torch.save(objects, buffer)
    (subfolder / _OBJECTS).write_bytes(buffer.getbuffer())
    try:
        _read_objects(subfolder)
    except pickle.UnpicklingError as error:
        kinds = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(subfolder / _OBJECTS))
        raise TypeError(f"extra or the optimizer holds {kinds}, which could not be loaded safely") from error


def _require_equal_dtypes(ranks: list[dict[str, torch.dtype]]) -> None:
    """A stored tensor has one dtype, whichever ranks wrote its parts."""
    seen: dict[str, torch.dtype] = {}
    for key, dtype in (entry for dtypes in ranks for entry in dtypes.items()):
        if seen.setdefault(key, dtype) != dtype:
            raise ValueError(f"{key} is {seen[key]} on one rank and {dtype} on another")


def _require_visible(subfolder: Path) -> None:
    if not subfolder.is_dir():
        raise FileNotFoundError(f"{subfolder} is not visible here; save to a file system that all ranks share")


def _compare(path: str | os.PathLike[str], wanted: dict[str, torch.Size], stored: dict[str, torch.Size]) -> None:
    for key in wanted | stored:
        if wanted.get(key) != stored.get(key):
            here, there = (list(shapes[key]) if key in shapes else "absent" for shapes in (wanted, stored))
            raise ValueError(f"{key.removeprefix('model.')} is {here} in the model, but {there} in {path}")
