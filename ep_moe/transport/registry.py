"""Transports by key, since a custom operator's arguments cannot be objects."""

import itertools
import weakref
from typing import Generic, Protocol, TypeVar


class _HasKey(Protocol):
    key: str


Entry = TypeVar("Entry", bound=_HasKey)


class Registry(Generic[Entry]):
    """It keeps no entry alive."""

    def __init__(self) -> None:
        self._serial_numbers = itertools.count()
        self._alive: weakref.WeakValueDictionary[int, Entry] = weakref.WeakValueDictionary()

    def enrol(self, entry: Entry, shared_key: str | None) -> str:
        """Returns its key. Entries that share a key can stand in for each other, so they share compiled code."""
        number = next(self._serial_numbers)
        self._alive[number] = entry
        return shared_key or str(number)

    def find(self, key: str) -> Entry:
        """The newest entry with that `key`. An older one may belong to a destroyed group of the same name."""
        return next(entry for entry in reversed(list(self._alive.values())) if entry.key == key)
