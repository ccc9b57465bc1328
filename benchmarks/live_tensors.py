"""The peak memory of tensors on a CPU, where torch has no `max_memory_allocated`."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveTensors(TorchDispatchMode):
    """It counts the `present` tensors and what this thread allocates, so each simulated rank has its own figure."""

    def __init__(self, present: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.peak_bytes = 0
        self._storages: weakref.WeakValueDictionary[int, UntypedStorage] = weakref.WeakValueDictionary()
        self._sizes: dict[int, int] = {}
        self._at_most = 0  # It leaves out no allocation, but has yet to learn of the latest releases.
        self._open_kernels = 0
        for storage in _storages(list(present)):
            self._note(storage)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:  # It comes here again with the local tensors.
            return NotImplemented
        result = operation(*args, **kwargs or {})
        given = {id(storage): storage for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if id(storage) not in given:
                self._note(storage)
        for key, storage in given.items():
            if key in self._storages:  # FSDP2 resizes a storage with no operation.
                self._note(storage)
        self._update_peak()
        return result

    @contextmanager
    def as_one_kernel(self) -> Iterator[None]:
        """Within it, only what outlives the block counts."""
        self._open_kernels += 1
        try:
            yield
        finally:
            self._open_kernels -= 1
        self._update_peak()

    def _update_peak(self) -> None:
        if self._at_most > self.peak_bytes and not self._open_kernels:
            self._sizes = {key: storage.nbytes() for key, storage in list(self._storages.items())}
            self._at_most = sum(self._sizes.values())
            self.peak_bytes = max(self.peak_bytes, self._at_most)

    def _note(self, storage: UntypedStorage) -> None:
        key = id(storage)
        known = self._sizes.get(key, 0) if key in self._storages else 0
        self._at_most += max(storage.nbytes() - known, 0)
        self._storages[key] = storage
        self._sizes[key] = max(storage.nbytes(), known)


def _storages(values: Any) -> list[UntypedStorage]:
    """A DTensor finds its result's shape with fake tensors, which take no memory."""
    tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor))
    return [tensor.untyped_storage() for tensor in tensors if not (tensor.is_meta or isinstance(tensor, FakeTensor))]
