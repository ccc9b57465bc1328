"""How a layer's experts are computed, as one value that every host passes on."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ep_moe.activation import FusedActivation, SwiGLU
from ep_moe.config import Precision, require_precision
from ep_moe.kernels import Backend, require_backend
from ep_moe.support import require_compatible

Activation = FusedActivation | Callable[[Tensor], Tensor]
PostExpert = Callable[[Tensor, Tensor], Tensor]


class ExpertOptions(NamedTuple):
    """`fused_experts` documents each option.

    A new option needs a field here, its conflicts in `support.py`, and its kernel. The custom operator takes every
    field after the two functions as it stands, so such a field must be a bool or a string.
    """

    activation: Activation = SwiGLU()
    post_expert: PostExpert | None = None
    interleaved: bool = False
    precision: Precision = "full"
    invariant: bool = False
    backend: Backend = "auto"

    @property
    def is_fused(self) -> bool:
        """Whether the kernels compute everything. If not, the caller's own code runs between or after the GEMMs."""
        return isinstance(self.activation, FusedActivation) and self.post_expert is None

    def check(self, **in_use: bool) -> None:
        """Raise unless the options are valid, and combine with each other and with the other features `in_use`."""
        require_precision(self.precision)
        require_backend(self.backend)
        if not callable(self.activation) or isinstance(self.activation, type):
            wanted = "a SwiGLU or another fused activation, or a function of the first projection"
            raise TypeError(f"activation must be {wanted}, not {self.activation!r}")
        if not (self.post_expert is None or callable(self.post_expert)):
            raise TypeError(f"post_expert must be a function, not {self.post_expert!r}")
        require_compatible(
            fp8=self.precision == "fp8",
            invariant=self.invariant,
            custom_activation=not isinstance(self.activation, FusedActivation),
            post_expert=self.post_expert is not None,
            **in_use,
        )
