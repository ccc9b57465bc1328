"""What defines an MoE layer."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from ep_moe.activation import FusedActivation, SwiGLU
from ep_moe.support import require_compatible

MOST_CHUNKS = 1024
MOST_EXPERTS = 65536
MOST_WAVES = 16
WaveCount = int | Literal["auto"]
Borrow = bool | Literal["auto"]
Precision = Literal["full", "fp8"]
EXACT_KINDS = "auto", "all_to_all", "two_level"  # These sync with the host to learn their sizes.
FIXED_KINDS = "static", "peer_memory"


def require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive integer, not {size!r}")


def require_positive_number(**numbers: float) -> None:
    for name, number in numbers.items():
        if not 0 < number < math.inf:
            raise ValueError(f"{name} must be positive and finite, not {number}")


def require_at_most(limit: int, **sizes: int) -> None:
    require_positive(**sizes)
    for name, size in sizes.items():
        if size > limit:
            raise ValueError(f"{name} is {size}, over the limit of {limit}")


def require_waves(waves: WaveCount) -> None:
    if waves != "auto" and not (type(waves) is int and 1 <= waves <= MOST_WAVES):
        raise ValueError(f"waves must be 'auto' or a count from 1 to {MOST_WAVES}, not {waves!r}")


def require_borrow(borrow: Borrow) -> None:
    if not (isinstance(borrow, bool) or borrow == "auto"):
        raise ValueError(f"borrow must be 'auto', True or False, not {borrow!r}")


def require_precision(precision: Precision) -> None:
    if precision not in ("full", "fp8"):
        raise ValueError(f"precision must be 'full' or 'fp8', not {precision!r}")


def require_imbalance(bound: float | None) -> None:
    if bound is not None and not (isinstance(bound, (int, float)) and 1 <= bound < math.inf):
        raise ValueError(f"max_imbalance must be a number of at least 1, not {bound!r}")


def require_kind(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")


@dataclass(frozen=True)
class RouterConfig:
    """How logits become each token's experts and weights.

    The default is softmax, top-k, renormalise, which equals top-k followed by softmax.

    Attributes:
        score: Turns logits into scores.
        normalize: Make each token's chosen scores sum to 1. An `MoEConfig` turns None into `top_k > 1`, because a
            single normalized score is a constant, from which the router cannot learn.
        scale: Multiplies the weights last.
        logit_bias: Add a trained bias to the logits.
        selection_bias: Keep a bias that steers the choice and not the weights, for loss-free balancing.
        num_groups: Equal, contiguous groups of experts, each ranked by the sum of its two best scores.
        top_groups: How many of the best groups a token may choose from.
        capacity_factor: Drop what a rank sends one expert beyond this multiple of an even share.
    """

    score: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool | None = None
    scale: float = 1.0
    logit_bias: bool = False
    selection_bias: bool = False
    num_groups: int = 1
    top_groups: int = 1
    capacity_factor: float | None = None
    normalize_is_default: ClassVar[bool] = False  # true of an instance whose `normalize` came from `for_top_k`

    def __post_init__(self) -> None:
        if self.score not in ("softmax", "sigmoid"):
            raise ValueError(f"score must be 'softmax' or 'sigmoid', not {self.score!r}")
        require_positive(num_groups=self.num_groups, top_groups=self.top_groups)
        if self.top_groups > self.num_groups:
            raise ValueError(f"top_groups ({self.top_groups}) exceeds num_groups ({self.num_groups})")
        require_positive_number(scale=self.scale)
        if self.capacity_factor is not None:
            require_positive_number(capacity_factor=self.capacity_factor)

    def for_top_k(self, top_k: int) -> "RouterConfig":
        """With `normalize` decided. A default stays marked as one, so that it follows a later change of `top_k`."""
        if self.normalize is not None and not self.normalize_is_default:
            return self
        decided = replace(self, normalize=top_k > 1)
        object.__setattr__(decided, "normalize_is_default", True)
        return decided


@dataclass(frozen=True)
class SharedExpertConfig:
    """An expert that every token visits. If `gated`, a learned sigmoid scales its output."""

    intermediate_size: int
    gated: bool = False

    def __post_init__(self) -> None:
        require_positive(intermediate_size=self.intermediate_size)


@dataclass(frozen=True)
class TransportConfig:
    """How tokens travel between ranks.

    Attributes:
        kind: `AllToAll`, `TwoLevelAllToAll`, `StaticAllToAll` or `PeerMemory`. "auto" is the second if the group
            spans machines and it would send less. Otherwise it is the first, with its rows streamed through peer memory
            where that works.
        max_tokens: The most tokens that a rank passes in one call. The last two kinds need it; the rest ignore it.
        chunks: Run each call's tokens in this many parts, one after another, to bound the memory.
        fp8: Dispatch tokens in e4m3, with a scale for each 128 values. Results and gradients travel unrounded.
        timeout: The seconds that `PeerMemory` waits for a rank. The other kinds have the process group's timeout.
        waves: Run a rank's experts in this many groups, and move rows while they work. It changes no result.
        max_imbalance: Keep room for only this multiple of an even share of the assignments, and raise if a rank gets
            more. For the last two kinds, which otherwise keep room for the worst routing; the rest ignore it.
        borrow: Let idle ranks run copies of the busiest experts for one call. "auto" does so where it pays, True
            whenever it evens the load, and False never.
    """

    kind: Literal["auto", "all_to_all", "two_level", "static", "peer_memory"] = "auto"
    max_tokens: int | None = None
    chunks: int = 1
    fp8: bool = False
    timeout: float = 600.0
    waves: WaveCount = "auto"
    max_imbalance: float | None = None
    borrow: Borrow = "auto"

    def __post_init__(self) -> None:
        if self.kind not in (kinds := (*EXACT_KINDS, *FIXED_KINDS)):
            raise ValueError(f"kind must be one of {', '.join(kinds)}, not {self.kind!r}")
        require_at_most(MOST_CHUNKS, chunks=self.chunks)
        require_positive_number(timeout=self.timeout)
        require_waves(self.waves)
        require_imbalance(self.max_imbalance)
        require_borrow(self.borrow)
        if self.max_tokens is not None:
            require_positive(max_tokens=self.max_tokens)


@dataclass(frozen=True)
class MoEConfig:
    """An `MoE` layer. `activation`, `interleaved`, `invariant` and `precision` are as in `fused_experts`."""

    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    router: RouterConfig = RouterConfig()
    activation: FusedActivation = SwiGLU()
    interleaved: bool = False
    expert_bias: bool = False
    shared_expert: SharedExpertConfig | None = None
    transport: TransportConfig = TransportConfig()
    invariant: bool = False
    precision: Precision = "full"

    def __post_init__(self) -> None:
        require_positive(hidden_size=self.hidden_size, intermediate_size=self.intermediate_size, top_k=self.top_k)
        require_at_most(MOST_EXPERTS, num_experts=self.num_experts)
        for name, kind in (("router", RouterConfig), ("transport", TransportConfig)):
            require_kind(name, getattr(self, name), kind)
        if not isinstance(self.activation, FusedActivation):
            found = type(self.activation).__name__
            raise TypeError(f"activation must be a SwiGLU or another fused activation, not {found}")
        object.__setattr__(self, "router", self.router.for_top_k(self.top_k))
        if self.shared_expert is not None:
            require_kind("shared_expert", self.shared_expert, SharedExpertConfig)
        require_precision(self.precision)
        require_compatible(invariant=self.invariant, capacity=self.router.capacity_factor is not None)
        group_size, left_over = divmod(self.num_experts, self.router.num_groups)
        if left_over:
            raise ValueError(f"num_groups ({self.router.num_groups}) must divide num_experts ({self.num_experts})")
        eligible = group_size * self.router.top_groups
        if self.top_k > eligible:
            raise ValueError(f"top_k ({self.top_k}) exceeds the {eligible} experts that a token can choose from")

    @property
    def experts_per_row(self) -> int:
        """The most experts that one row on the wire may serve."""
        return 1 if self.invariant else self.top_k
