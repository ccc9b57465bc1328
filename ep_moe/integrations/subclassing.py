"""Adding behaviour to another library's object without replacing it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn, SupportsIndex, TypeVar, cast

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from ep_moe.layer.model import expert_shards

Kind = TypeVar("Kind")
Method = TypeVar("Method", bound=Callable[..., Any])


def overrides(method: Method) -> Method:
    """Mark a method that replaces one of the host's, so that `require_overridden` checks it."""
    vars(method)["overrides_host"] = True
    return method


def require_overridden(subclass: type, base: type) -> None:
    """Raise if `base` lacks a method that `subclass` overrides. After a rename, ours would silently never run."""
    for name, member in vars(subclass).items():
        if getattr(member, "overrides_host", False) and not hasattr(base, name):
            library = base.__module__.partition(".")[0]
            raise NotImplementedError(
                f"ep_moe replaces {base.__name__}.{name}, which this release of {library} lacks; "
                f"upgrade ep_moe, or install an earlier {library}"
            )


def extend_class(instance: object, kind: type[Kind], *behind: type) -> Kind:
    """Make `instance` a `kind` in place, so that its name, hooks and checkpoint keys stay."""
    if isinstance(instance, kind):
        return instance
    own: Any = type(instance)
    if isinstance(instance, nn.Module) and is_parametrized(instance):
        # torch edits a parametrized module's class, and needs that class on top.
        extended = _subclass(_Recipe(kind, _recipe_of(own.__base__), behind))
        instance.__class__ = type(own.__name__, (extended,), dict(vars(own)))
    else:
        instance.__class__ = _subclass(_Recipe(kind, _recipe_of(own), behind))
    return cast(Kind, instance)


@contextmanager
def overriding(instance: object, **attributes: object) -> Iterator[None]:
    """Set attributes for a while. Unlike a method of ours, that takes effect under a subclass that skips `super`."""
    before = {name: vars(instance)[name] for name in attributes if name in vars(instance)}
    vars(instance).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(instance)[name]
        vars(instance).update(before)


def forbid_save_pretrained(model: nn.Module) -> None:
    """If the model's experts are spread over ranks."""
    for part in model.modules():
        if hasattr(part, "save_pretrained") and any(shard.is_split for shard in expert_shards(part).values()):
            vars(part)["save_pretrained"] = _refuse_to_save


def _refuse_to_save(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        "save_pretrained would write this rank's experts and lose the others; "
        "call ep_moe.integrations.transformers.export(model, folder) on every rank, or use that module's Trainer"
    )


class _Recipe(NamedTuple):
    """How an extended class is made. The class has its original's name, so pickle cannot find it and stores this."""

    kind: type
    original: "type | _Recipe"
    behind: tuple[type, ...]


def _recipe_of(kind: type) -> type | _Recipe:
    return vars(kind).get("_extension_recipe", kind)


@functools.cache
def _subclass(recipe: _Recipe) -> type:
    original = _subclass(recipe.original) if isinstance(recipe.original, _Recipe) else recipe.original
    require_overridden(recipe.kind, original)

    def __reduce_ex__(self: Any, protocol: SupportsIndex) -> Any:
        reduced = object.__reduce_ex__(self, 2)
        if type(self) is not extended:
            return reduced
        return (_new_instance, (recipe,), *reduced[2:])

    members = {"__module__": original.__module__, "__reduce_ex__": __reduce_ex__, "_extension_recipe": recipe}
    extended = type(original.__name__, (recipe.kind, original, *recipe.behind), members)
    return extended


def _new_instance(recipe: _Recipe) -> object:
    return object.__new__(_subclass(recipe))
