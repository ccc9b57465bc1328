"""The most memory that tensors take at once, on any device."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakMemory(TorchDispatchMode):
    """It counts what this thread allocates, so each simulated rank has its own figure."""

    def __init__(self):
        super().__init__()
        self.peak_bytes = 0
        self._sizes = {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        given = {storage.data_ptr() for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            address = storage.data_ptr()
            if address not in given and address not in self._sizes:
                self._sizes[address] = storage.nbytes()
                weakref.finalize(storage, self._sizes.pop, address)
        self.peak_bytes = max(self.peak_bytes, sum(list(self._sizes.values())))
        return result


def _storages(values):
    return [value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
