"""Counting the memory of a program whose large tensors have shapes but no values."""

import dataclasses
import weakref
from collections import Counter
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ep_moe.cli.planning.terms import Footprint, Part


@dataclasses.dataclass(eq=False)
class Entry:
    part: Part
    nbytes: int
    is_held: bool = True


class Ledger(TorchDispatchMode):
    """Within it, every tensor's storage has an entry for as long as it lives.

    Whatever is computed from a fake tensor is fake. Token ids, positions and padding masks stay real, because
    transformers reads them to choose its attention. Any result of over `most_real_values` is fake too.
    """

    def __init__(self, fake_mode: FakeTensorMode, most_real_values: int) -> None:
        super().__init__()
        self.part = Part.ACTIVATIONS  # New storage is booked under this.
        self._fake_mode = fake_mode
        self._most_real_values = most_real_values
        self._entries: dict[int, Entry] = {}  # The keys are the ids of the live storages.
        self._history: list[tuple[Entry, int]] = []  # Each entry comes with 1, and when it is released with -1.

    def blank(self) -> "Ledger":
        """Another for the same fake tensors."""
        return Ledger(self._fake_mode, self._most_real_values)

    def hold(self, part: Part, nbytes: int) -> Entry:
        """For memory that no tensor stands for."""
        entry = Entry(part, nbytes)
        self._history.append((entry, 1))
        return entry

    def release(self, *entries: Entry | None) -> None:
        for entry in entries:
            if entry is not None and entry.is_held:
                entry.is_held = False
                self._history.append((entry, -1))

    def entry_of(self, tensor: Tensor) -> Entry:
        """A change to its part or its size applies to the storage's whole life."""
        storage = tensor.untyped_storage()
        key = id(storage)
        if key not in self._entries:
            self._entries[key] = self.hold(self.part, storage.nbytes())
            weakref.finalize(storage, lambda: self.release(self._entries.pop(key))).atexit = False
        return self._entries[key]

    def held_bytes(self) -> int:
        return sum(sign * entry.nbytes for entry, sign in list(self._history))

    def footprint(self) -> Footprint:
        held: Counter[Part] = Counter()
        most: Counter[Part] = Counter()
        total = 0
        peak = 0
        for entry, sign in list(self._history):
            held[entry.part] += sign * entry.nbytes
            most[entry.part] = max(most[entry.part], held[entry.part])
            total += sign * entry.nbytes
            peak = max(peak, total)
        return Footprint({part: most[part] for part in Part}, peak)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation is torch.ops.prim.device.default:  # This is every second call, and allocates nothing.
            return operation(*args)
        result = operation(*args, **kwargs) if FakeTensor in types else self._real_if_small(operation, args, kwargs)
        for tensor in _tensors(result):
            self.entry_of(tensor)
        return result

    def _real_if_small(self, operation: Any, args: Any, kwargs: Any) -> Any:
        with suppress(RuntimeError), self._fake_mode:  # An operation that needs the values raises.
            result = operation(*args, **kwargs)
            if any(tensor.numel() > self._most_real_values for tensor in _tensors(result)):
                return result
        return operation(*args, **kwargs)


def _tensors(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [value for value in tree_leaves(result) if isinstance(value, Tensor)]
