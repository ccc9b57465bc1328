"""Saving and restoring a model and its optimizer, at any number of ranks."""

import os
import pickle
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from ep_moe.config import require_kind
from ep_moe.dtensors import is_dtensor
from ep_moe.layer.shard import expert_parameters, require_pipeline_group
from ep_moe.training import folder
from ep_moe.training.ranks import Ranks
from ep_moe.training.stages import join_stages, without_parameters
from ep_moe.training.state import named_tensors
from ep_moe.transport.base import Transport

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
    from ep_moe.training import shards  # slow to import

    _check_arguments(path, model, optimizer)
    ranks, state = Ranks(group), _State(model, trainable_only)
    objects = {"extra": extra, "optimizer": None}

    def gather_state() -> None:
        ranks.require_experts(model)
        require_pipeline_group(model, pipeline_group)
        objects["optimizer"] = None if optimizer is None else state.add_optimizer(optimizer)

    ranks.on_each(gather_state)
    if pipeline_group is not None:
        stages = Ranks(pipeline_group).on_each(lambda: (list(state.tensors), objects["optimizer"]))
        ranks.on_each(lambda: objects.update(optimizer=join_stages(stages)))
    with ExitStack() as writing:
        subfolder = ranks.on_first(lambda: writing.enter_context(folder.new_subfolder(Path(path))))
        ranks.on_first(lambda: _write_objects(objects, subfolder))
        ranks.on_each(lambda: _require_visible(subfolder))
        shards.write(subfolder, state.tensors, state.layouts, ranks.group)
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
    from ep_moe.training import shards

    _check_arguments(path, model, optimizer)
    ranks, state = Ranks(group), _State(model, trainable_only)
    manifest = ranks.on_first(lambda: folder.read_manifest(Path(path)))
    ranks.on_each(lambda: folder.verify(manifest, ranks.share(list(manifest.sizes))))
    subfolder = manifest.subfolder
    found: dict[str, Any] = {}
    elsewhere: set[str] = set()  # the other stages' weights
    if pipeline_group is not None:
        elsewhere = {
            key for keys in Ranks(pipeline_group).on_each(lambda: [*state.tensors, *state.skipped]) for key in keys
        }
        elsewhere -= state.tensors.keys()
        state.skipped |= elsewhere

    def plan() -> None:
        stored = shards.describe(subfolder, manifest.sizes)
        shapes = {key: shards.whole_shape(tensor, state.layouts.get(key)) for key, tensor in state.tensors.items()}
        weights = [key for key in stored if key.startswith("model.") and key not in state.skipped]
        _compare(path, shapes, {key: stored[key][0] for key in weights})
        found.update(_read_objects(subfolder))
        if optimizer is not None:
            if found["optimizer"] is None:
                raise ValueError(f"{path} was saved without an optimizer")
            saved = without_parameters(found["optimizer"], elsewhere)
            found["optimizer"] = state.expect_optimizer(optimizer, saved, stored, shapes)

    ranks.on_each(plan)
    shards.read(subfolder, state.tensors, state.layouts, ranks.group)
    if optimizer is not None:
        optimizer.load_state_dict(found["optimizer"])
    return found["extra"]


def read_extra(root: Path) -> object:
    """A checkpoint's `extra` alone. Not a collective."""
    manifest = folder.read_manifest(root)
    folder.verify(manifest, [_OBJECTS])
    return _read_objects(manifest.subfolder)["extra"]


class _State:
    """The tensors to store, by key: `model.NAME` and `optimizer.NAME.FIELD`."""

    def __init__(self, model: nn.Module, trainable_only: bool) -> None:
        live, experts = named_tensors(model), expert_parameters(model)
        self.names = {tensor: name for name, tensor in live.items()}
        self.experts = {p: layout for p, layout in experts.items() if not is_dtensor(p)}
        self.tensors: dict[str, Tensor] = {}
        self.layouts: dict[str, Transport] = {}
        self.skipped: set[str] = set()
        for name, tensor in live.items():
            if trainable_only and isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
                self.skipped.add(f"model.{name}")
            else:
                self._add(f"model.{name}", tensor, tensor)

    def add_optimizer(self, optimizer: Optimizer) -> dict[str, Any]:
        """Returns the rest of its state, by parameter name and with None for each tensor."""
        fields = {}
        for parameter, values in optimizer.state.items():
            name = self._name(parameter)
            fields[name] = {
                field: (isinstance(v, Tensor), None if isinstance(v, Tensor) else v) for field, v in values.items()
            }
            for field, value in values.items():
                if isinstance(value, Tensor):
                    self._add(f"optimizer.{name}.{field}", value, parameter)
        groups = [group | {"params": [self._name(p) for p in group["params"]]} for group in optimizer.param_groups]
        return {"kind": type(optimizer).__name__, "fields": fields, "groups": groups}

    def expect_optimizer(
        self, optimizer: Optimizer, saved: dict[str, Any], stored: dict[str, Any], shapes: dict[str, torch.Size]
    ) -> dict[str, Any]:
        """Allocate the saved state. Returns what `optimizer.load_state_dict` takes once that is filled."""
        if saved["kind"] not in (kind.__name__ for kind in type(optimizer).__mro__):
            raise ValueError(f"the optimizer is {type(optimizer).__name__}, but the saved one is {saved['kind']}")
        names = [[self._name(p) for p in group["params"]] for group in optimizer.param_groups]
        if [set(group) for group in names] != [set(group["params"]) for group in saved["groups"]]:
            raise ValueError("the optimizer's parameter groups are not those that were saved")
        state: dict[str, dict[str, Any]] = {}
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            name = self._name(parameter)
            for field, (is_tensor, value) in saved["fields"].get(name, {}).items():
                if is_tensor:
                    key = f"optimizer.{name}.{field}"
                    value = self._allocate(key, parameter, shapes[f"model.{name}"], *stored[key])
                state.setdefault(name, {})[field] = value
        groups = [group | {"params": mine} for group, mine in zip(saved["groups"], names, strict=True)]
        return {"state": state, "param_groups": groups}

    def _allocate(
        self, key: str, parameter: Tensor, whole: torch.Size, shape: torch.Size, dtype: torch.dtype
    ) -> Tensor:
        if not shape:
            value = torch.empty((), dtype=dtype)
        elif shape == whole:
            value = torch.empty_like(parameter, dtype=dtype)
        elif is_dtensor(parameter):
            raise NotImplementedError(f"{key} is not shaped like its parameter, so FSDP's cut of it is unknown")
        else:
            value = parameter.new_empty(
                (len(parameter), *shape[1:]) if parameter in self.experts else shape, dtype=dtype
            )
        self._add(key, value, parameter)
        return value

    def _add(self, key: str, tensor: Tensor, parameter: Tensor) -> None:
        self.tensors[key] = tensor.detach()
        if tensor.dim() and parameter in self.experts:
            if len(tensor) != len(parameter):
                raise NotImplementedError(f"{key} mixes a rank's experts, so it cannot move to other ranks")
            self.layouts[key] = self.experts[parameter]

    def _name(self, parameter: Tensor) -> str:
        if parameter not in self.names:
            raise ValueError("the optimizer holds a parameter that the model lacks; build it after sharding the model")
        return self.names[parameter]


def _check_arguments(path: object, model: object, optimizer: object) -> None:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"the first argument is the checkpoint's folder, not a {type(path).__name__}")
    require_kind("model", model, nn.Module)
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer must be an optimizer, not a {type(optimizer).__name__}; other state goes in extra")


def _read_objects(subfolder: Path) -> dict[str, Any]:
    return torch.load(subfolder / _OBJECTS, map_location="cpu", weights_only=True)


def _write_objects(objects: dict[str, Any], subfolder: Path) -> None:
    torch.save(objects, subfolder / _OBJECTS)
    try:
        _read_objects(subfolder)
    except pickle.UnpicklingError as error:
        kinds = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(subfolder / _OBJECTS))
        raise TypeError(f"extra or the optimizer holds {kinds}, which could not be loaded safely") from error


def _require_visible(subfolder: Path) -> None:
    if not subfolder.is_dir():
        raise FileNotFoundError(f"{subfolder} is not visible here; save to a file system that all ranks share")


def _compare(path: str | os.PathLike[str], wanted: dict[str, torch.Size], stored: dict[str, torch.Size]) -> None:
    for key in wanted | stored:
        if wanted.get(key) != stored.get(key):
            here, there = (list(shapes[key]) if key in shapes else "absent" for shapes in (wanted, stored))
            raise ValueError(f"{key.removeprefix('model.')} is {here} in the model, but {there} in {path}")
