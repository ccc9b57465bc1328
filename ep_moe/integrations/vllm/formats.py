"""vLLM's formats of experts as ours. Its parameters keep the checkpoint's layout, so ours are views of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ep_moe.formats import FP8_BLOCK, MXFP4_BLOCK, Fp8Weight, Matrices, Mxfp4Weight

Lookup = Callable[[str], Tensor]  # It gives a parameter of one projection: "weight" is `w13_weight` or `w2_weight`.


class Format(NamedTuple):
    """How to serve the layers of one of vLLM's methods.

    Attributes:
        name: The format, as the log names it.
        view: Makes a projection of its parameters, with no copy.
        unsupported_reason: Says why we cannot serve a method of this class, or gives None.
        width_multiple: A rank's part of the intermediate size is padded with zeros to a multiple of this.
    """

    name: str
    view: Callable[[Lookup], Matrices]
    unsupported_reason: Callable[[Any], str | None] = lambda method: None
    width_multiple: int = 1

    def read(self, layer: Any, projection: str) -> Matrices:
        return self.view(lambda name: getattr(layer, f"{projection}_{name}"))


def _plain(parameter: Lookup) -> Matrices:
    return parameter("weight")


def _fp8(parameter: Lookup) -> Matrices:
    return Fp8Weight(parameter("weight"), parameter("weight_scale_inv"))


def _fp8_reason(method: Any) -> str | None:
    if tuple(method.weight_block_size or ()) != (FP8_BLOCK, FP8_BLOCK):
        return f"its fp8 scales are not for blocks of {FP8_BLOCK} x {FP8_BLOCK}"
    width = method.moe.intermediate_size_per_partition
    if width % FP8_BLOCK:
        return f"a rank's intermediate size of {width} cuts through its fp8 blocks; try --enable-expert-parallel"
    return None


def _mxfp4(parameter: Lookup) -> Matrices:
    return Mxfp4Weight(parameter("weight").unflatten(2, (-1, MXFP4_BLOCK // 2)), parameter("weight_scale"))


_MXFP4 = Format("MXFP4", _mxfp4, width_multiple=MXFP4_BLOCK)

# The keys are the names of vLLM's classes. A subclass may hold other parameters, so it needs an entry of its own.
FORMATS = {
    "UnquantizedFusedMoEMethod": Format("unquantized", _plain),
    "Fp8MoEMethod": Format("fp8", _fp8, _fp8_reason),
    "GptOssMxfp4MoEMethod": _MXFP4,
    "Mxfp4MoEMethod": _MXFP4,
}
