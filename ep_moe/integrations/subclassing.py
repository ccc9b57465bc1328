"""Adding behaviour to another library's module without replacing it."""

import functools
from typing import Any, TypeVar, cast

from torch import nn

Kind = TypeVar("Kind", bound=nn.Module)


def extend_class(module: nn.Module, kind: type[Kind], *behind: type) -> Kind:
    """Make another library's module a `kind` in place, so that its name, hooks and checkpoint keys stay."""
    bases: Any = kind, type(module), *behind
    module.__class__ = _subclass(*bases)
    return cast(Kind, module)


@functools.cache
def _subclass(kind: type, original: type, *behind: type) -> type:
    return type(original.__name__, (kind, original, *behind), {"__module__": original.__module__})
