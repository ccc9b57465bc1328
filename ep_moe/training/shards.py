"""Tensors to and from `torch.distributed.checkpoint` files."""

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
from torch.distributed.checkpoint.metadata import TensorProperties


def write(folder: Path, tensors: dict[str, Tensor], group: ProcessGroup | None) -> None:
    """A collective. A plain tensor is taken to be equal on all ranks."""
    with _plain_errors(), _quiet_if_alone(group):
        planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
        dcp.save(tensors, storage_writer=_Writer(folder), planner=planner, process_group=group, no_dist=group is None)


def read(folder: Path, tensors: dict[str, Tensor], group: ProcessGroup | None) -> None:
    """Fill `tensors` in place. A collective."""
    with _plain_errors(), _quiet_if_alone(group):
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
        dcp.load(tensors, storage_reader=_Reader(folder), planner=planner, process_group=group, no_dist=group is None)


def describe(folder: Path, files: Collection[str]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    """Each stored tensor's shape and dtype, once all are seen to lie in `files`."""
    index: Any = _Reader(folder).read_metadata()
    others = {place.relative_path for place in index.storage_data.values()}.difference(files)
    if others:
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


class _Writer(dcp.FileSystemWriter):
    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        """When a write fails, as on a full disk, `torch.save` raises an error of its own that hides the cause."""
        try:
            return super().write_data(*args, **kwargs)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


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
