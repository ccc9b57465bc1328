"""An RMS norm of each expert's outputs."""

from typing import NamedTuple

from torch import Tensor


class Norm(NamedTuple):
    """`rms_norm(outputs * scale_before, eps)` or `rms_norm(outputs, eps) * scale_after`. The other scale is None."""

    scale_before: Tensor | None  # [E, H], in any floating-point dtype
    scale_after: Tensor | None
    eps: Tensor  # [E]

    @property
    def scale(self) -> Tensor:
        scale = self.scale_after if self.scale_before is None else self.scale_before
        assert scale is not None
        return scale


class ThroughNorm(NamedTuple):
    """The results of `normalize_backward`."""

    grad_outputs: Tensor  # [A, H] the gradient of the experts' outputs, which has the routing weights in it
    grad_weights: Tensor  # [T, K] that of the routing weights, with zeros for the assignments of other experts
    scale_terms: Tensor | None  # [A, H] An expert's rows of this add up to the gradient of its scale.
