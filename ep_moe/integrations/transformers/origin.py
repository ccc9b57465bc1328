"""What an export needs to know of the checkpoint that a model was loaded from."""

from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor

from ep_moe.formats import PackedWeight


@dataclass(frozen=True)
class Origin:
    hub_options: dict[str, Any] = field(default_factory=dict)
    unused: dict[str, Tensor | PackedWeight] = field(default_factory=dict)

    def __deepcopy__(self, memo: object) -> Self:
        return self
