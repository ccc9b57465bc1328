"""One checkpoint for all stages of a pipeline, equal to the one that the whole model would write."""

from collections import Counter
from typing import Any

Saved = dict[str, Any]  # This is an optimizer's state apart from its tensors, by parameter name.


def join_stages(stages: list[tuple[list[str], Saved | None]]) -> Saved | None:
    """From each stage's keys and optimizer."""
    shared = [key for key, count in Counter(key for keys, _ in stages for key in keys).items() if count > 1]
    if shared:
        raise ValueError(
            f"several stages have {shared[0].removeprefix('model.')}, and only one would be saved; keep the whole "
            "model's names in each stage, as by deleting the other layers from a ModuleDict"
        )
    optimizers = [saved for _, saved in stages if saved is not None]
    if not optimizers:
        return None
    settings = [
        (saved["kind"], [repr(group | {"params": 0, "param_names": 0}) for group in saved["groups"]])
        for saved in optimizers
    ]
    if any(stage != settings[0] for stage in settings):
        raise ValueError("the stages' optimizers must be of one class, with the same groups and settings")
    groups = [
        parts[0] | {"params": [name for part in parts for name in part["params"]]}
        for parts in zip(*(saved["groups"] for saved in optimizers), strict=True)
    ]
    fields = {name: values for saved in optimizers for name, values in saved["fields"].items()}
    return {"kind": optimizers[0]["kind"], "fields": fields, "groups": groups}


def without_parameters(saved: Saved, keys: set[str]) -> Saved:
    groups = [group | {"params": [n for n in group["params"] if f"model.{n}" not in keys]} for group in saved["groups"]]
    return saved | {"groups": groups}
