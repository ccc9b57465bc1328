"""Experts that a quantization library has stored as linear layers, in a family whose checkpoints stack them.

llm-compressor and ModelOpt do so, because they quantize only linear layers. transformers has no rule for those keys.
"""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

_KEY = re.compile(r"(?P<module>.*)\.(?P<expert>\d+)\.(?P<projection>gate|up|down)_proj\.weight")


class Linear(NamedTuple):
    """One expert's matrix, which is stored as `[out, in]`."""

    module: str  # This is the key of the module of experts.
    expert: int
    projection: str

    @classmethod
    def of_key(cls, key: str) -> "Linear | None":
        match = _KEY.fullmatch(key)
        return match and cls(match["module"], int(match["expert"]), match["projection"])

    def stack_keys(self) -> list[str]:
        """Its stack may have any of these keys. An up projection shares one with its gate, if it has a gate."""
        stacks = dict(gate=["gate_up_proj"], up=["gate_up_proj", "up_proj"], down=["down_proj"])
        return [f"{self.module}.{stack}" for stack in stacks[self.projection]]

    def part_of(self, stack_key: str) -> int:
        return int(self.projection == "up" and stack_key.endswith(".gate_up_proj"))


def require_stackable(key: str, module: Any) -> None:
    if module.has_bias or (module.has_gate and not module.is_concatenated):
        raise NotImplementedError(
            f"{key} is a linear layer of one expert, which is not read for experts with biases or alternating rows"
        )


def stacked(parts: list[list[Tensor]], module: Any) -> Tensor:
    """The parameter of `module`, from each part's matrices in the order of the experts."""
    stack = torch.cat([torch.stack(matrices) for matrices in parts], 1)
    return stack.mT.contiguous() if module.is_transposed else stack


def unstacked(stack: Tensor, keys: list[list[str]], module: Any) -> dict[str, Tensor]:
    """The reverse of `stacked`, with each part's keys in the order of the experts."""
    parts = (stack.mT if module.is_transposed else stack).chunk(len(keys), 1)
    return {key: part[expert] for names, part in zip(keys, parts, strict=True) for expert, key in enumerate(names)}
