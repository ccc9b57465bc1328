"""Adding behaviour to another library's object without replacing it."""

import functools
from typing import Any, NoReturn, TypeVar, cast

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from ep_moe.layer.shard import expert_shards

Kind = TypeVar("Kind")


def extend_class(instance: object, kind: type[Kind], *behind: type) -> Kind:
    """Make `instance` a `kind` in place, so that its name, hooks and checkpoint keys stay."""
    if isinstance(instance, kind):
        return instance
    own: Any = type(instance)
    front: Any = kind
    if isinstance(instance, nn.Module) and is_parametrized(instance):  # torch edits this class, and needs it on top
        instance.__class__ = type(own.__name__, (_subclass(front, own.__base__, *behind),), dict(vars(own)))
    else:
        instance.__class__ = _subclass(front, own, *behind)
    return cast(Kind, instance)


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


@functools.cache
def _subclass(kind: type, original: type, *behind: type) -> type:
    return type(original.__name__, (kind, original, *behind), {"__module__": original.__module__})
