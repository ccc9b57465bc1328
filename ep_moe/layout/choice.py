"""The ways in which a user can say where a model's experts go, and the file of a placement for each layer."""

import os
from collections.abc import Callable, Mapping, Sequence

from ep_moe import files
from ep_moe.layout.placement import VERSION, Placement

PlacementChoice = Placement | Mapping[str, Placement] | Callable[[int, int], Placement] | files.FilePath


def choose_placements(choice: PlacementChoice, layers: Mapping[str, int], world_size: int) -> dict[str, Placement]:
    """One for each of `layers`, which maps names to numbers of experts."""
    source = "placement"
    if isinstance(choice, (str, os.PathLike)):
        source, choice = os.fspath(choice), read_placements(choice)
    with files.blaming(source):
        if isinstance(choice, Mapping):
            require_layers(choice, list(layers))
            chosen = {name: choice[name] for name in layers}
        else:
            chosen = {name: choice(count, world_size) if callable(choice) else choice for name, count in layers.items()}
    for name, placement in chosen.items():
        with files.blaming(f"{source}, for {name}" if name else source):
            require_fit(placement, layers[name], world_size)
    return chosen


def require_layers(given: Mapping[str, object], layers: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in layers]:
        raise ValueError(f"the model has no layer {unknown[0]}; its first is {layers[0] or 'unnamed'}")
    if missing := [name for name in layers if name not in given]:
        raise ValueError(f"nothing is given for {missing[0]}")


def require_fit(placement: object, num_experts: int, world_size: int) -> None:
    if not isinstance(placement, Placement):
        raise TypeError(f"placement must be a Placement, not {placement!r}")
    if (placement.num_experts, placement.world_size) != (num_experts, world_size):
        raise ValueError(
            f"the placement has {placement.num_experts} experts on {placement.world_size} ranks, "
            f"not {num_experts} on {world_size}"
        )


def read_placements(path: files.FilePath) -> Placement | dict[str, Placement]:
    """One for all layers, as `Placement.save` writes, or one for each."""
    key, value = files.read_json(path, VERSION, ["experts", "layers"])
    with files.blaming(path):
        if key == "experts":
            return Placement(value)
        if not isinstance(value, dict):
            raise ValueError("layers must map each layer's name to its ranks' experts")
        placements = {}
        for name, experts in value.items():
            with files.blaming(name):
                placements[name] = Placement(experts)
        return placements


def write_placements(path: files.FilePath, placements: Mapping[str, Placement]) -> None:
    files.write_json(path, VERSION, "layers", {name: placement.experts for name, placement in placements.items()})
