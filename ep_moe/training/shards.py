"""Tensors to and from `torch.distributed.checkpoint` files, with each rank's experts at their place in the whole.

Given plain tensors, that library would take them to be equal on all ranks, and keep one rank's.
"""

import dataclasses
import pickle
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from ep_moe.transport.base import Transport

Layouts = dict[str, Transport]  # for each plain tensor that holds a rank's experts


def whole_shape(tensor: Tensor, layout: Transport | None) -> torch.Size:
    return tensor.shape if layout is None else torch.Size((layout.num_experts, *tensor.shape[1:]))


def write(folder: Path, tensors: dict[str, Tensor], layouts: Layouts, group: ProcessGroup | None) -> None:
    """A collective."""
    with _plain_errors(), _quiet_if_alone(group):
        planner = _SavePlanner(tensors, layouts)
        dense = {key: tensor for key, tensor in tensors.items() if key not in layouts}
        writer = dcp.FileSystemWriter(folder)
        dcp.save(dense, storage_writer=writer, planner=planner, process_group=group, no_dist=group is None)


def read(folder: Path, tensors: dict[str, Tensor], layouts: Layouts, group: ProcessGroup | None) -> None:
    """Fill `tensors` in place. A collective."""
    with _plain_errors(), _quiet_if_alone(group):
        dense = {key: tensor for key, tensor in tensors.items() if key not in layouts}
        planner = _LoadPlanner(tensors, layouts)
        dcp.load(dense, storage_reader=_Reader(folder), planner=planner, process_group=group, no_dist=group is None)


def describe(folder: Path, files: Collection[str]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    """Each stored tensor's shape and dtype, once all are seen to lie in `files`."""
    index: Any = _Reader(folder).read_metadata()
    if others := {place.relative_path for place in index.storage_data.values()}.difference(files):
        raise ValueError(f"{folder}/.metadata names {min(others)}, which is outside the checkpoint")
    return {key: (entry.size, entry.properties.dtype) for key, entry in index.state_dict_metadata.items()}


@contextmanager
def _plain_errors() -> Iterator[None]:
    """The library's own exception is not an Exception, and holds a traceback for each rank."""
    try:
        yield
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise (OSError if isinstance(cause, OSError) else RuntimeError)(f"rank {rank}: {cause}") from cause


@contextmanager
def _quiet_if_alone(group: ProcessGroup | None) -> Iterator[None]:
    """The library warns of `no_dist` even when it is asked for."""
    if group is not None:
        yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield


class _ExpertChunks:
    """One chunk for each expert, so that any placement can read them."""

    def __init__(self, tensors: dict[str, Tensor], layouts: Layouts) -> None:
        super().__init__(flatten_state_dict=False)  # type: ignore[call-arg]
        self.shapes = {key: whole_shape(tensors[key], layout) for key, layout in layouts.items()}
        self.views = {
            key: {expert: tensors[key][local, None] for local, expert in enumerate(layout.local_experts)}
            for key, layout in layouts.items()
        }

    def chunks(self, key: str) -> list[ChunkStorageMetadata]:
        return [
            ChunkStorageMetadata(torch.Size((expert, *[0] * (view.dim() - 1))), view.shape)
            for expert, view in self.views[key].items()
        ]

    def view(self, index: Any) -> Tensor:
        return self.views[index.fqn][index.offset[0]]


class _SavePlanner(_ExpertChunks, dcp.DefaultSavePlanner):
    def create_local_plan(self) -> dcp.SavePlan:
        plan, items = super().create_local_plan(), []
        for key, shape in self.shapes.items():
            for chunk in self.chunks(key):
                index = MetadataIndex(key, chunk.offsets)
                data = TensorWriteData(chunk, TensorProperties.create_from_tensor(self.view(index)), shape)
                items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        self.plan = dataclasses.replace(plan, items=[*plan.items, *items])
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Any:
        return self.view(index) if index.fqn in self.views else super().lookup_object(index)


class _LoadPlanner(_ExpertChunks, dcp.DefaultLoadPlanner):
    def create_local_plan(self) -> dcp.LoadPlan:
        plan, stored = super().create_local_plan(), self.metadata.state_dict_metadata  # type: ignore[union-attr]
        for key in self.views:
            plan.items.extend(create_read_items_for_chunk_list(key, stored[key], self.chunks(key)))  # type: ignore[arg-type]
        return plan

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.view(index) if index.fqn in self.views else super().lookup_tensor(index)


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        with (Path(self.path) / ".metadata").open("rb") as file:
            return _MetadataUnpickler(file).load()


class _PortableProperties(TensorProperties):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """torch 2.15 added a sixth field, the strides, which earlier releases cannot unpack and nothing here needs."""
        super().__setstate__(state[:5])


class _MetadataUnpickler(pickle.Unpickler):
    """The library keeps its index as a pickle. Build only the records that belong in one."""

    _ALLOWED = frozenset(
        [
            *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
            *("_MEM_FORMAT_ENCODING", "_StorageInfo", "Size", "_get_layout"),
            *("PosixPath", "WindowsPath"),
        ]
    )

    def find_class(self, module: str, name: str) -> Any:
        if name == "TensorProperties":
            return _PortableProperties
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or (module.partition(".")[0] in ("torch", "pathlib") and name in self._ALLOWED):
            return super().find_class(module, name)
        raise ValueError(f"the checkpoint's .metadata names {module}.{name}, which has no place in one")
