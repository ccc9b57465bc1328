"""Transports by key, since a custom operator's arguments cannot be objects."""

import itertools
import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ep_moe.transport.base import Transport

_serial_numbers = itertools.count()
_alive: "weakref.WeakValueDictionary[int, Transport]" = weakref.WeakValueDictionary()


def enrol(transport: "Transport", shared_key: str | None) -> str:
    """Returns its key. Transports that share one can stand in for each other, so their layers share compiled code."""
    number = next(_serial_numbers)
    _alive[number] = transport
    return shared_key or str(number)


def find(key: str) -> "Transport":
    """The newest with that `key`: an older one may belong to a destroyed group of the same name."""
    return next(transport for transport in reversed(list(_alive.values())) if transport.key == key)
