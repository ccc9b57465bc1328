"""What a plan is asked, and what it answers."""

import enum
import math
from typing import Literal, NamedTuple

Job = Literal["inference", "lora", "full"]
_RESERVED_BYTES = 2 * 2**30  # CUDA's context, the kernels and NCCL's buffers lie outside torch's allocator.
_RESERVED_SHARE = 0.05  # The allocator cannot use every gap between its tensors.


class Cluster(NamedTuple):
    gpus: int
    nodes: int
    memory: int  # This is one GPU's, in bytes.
    streams: bool  # Whether rows travel through buffers in peer memory, as they do within one machine.

    @property
    def room(self) -> int:
        """The bytes that a plan may fill."""
        return int(self.memory * (1 - _RESERVED_SHARE)) - _RESERVED_BYTES


class Workload(NamedTuple):
    job: Job
    sequences: int  # A rank runs these at once.
    length: int
    new_tokens: int
    lora_rank: int
    imbalance: float  # The busiest rank's assignments over the mean.
    may_shrink: bool  # Whether a plan may run fewer sequences at once.


class Settings(NamedTuple):
    """The options of the command that a plan chooses."""

    ep: int
    quantize: str | None = None
    fsdp: bool = False
    recompute: bool = False


def equal_shares(gpus: int, expert_counts: list[int]) -> int:
    """The most ranks, among the divisors of `gpus`, that can hold equal shares of every layer's experts."""
    return math.gcd(gpus, *expert_counts)


class Part(enum.StrEnum):
    DENSE = "dense weights"
    EXPERTS = "experts"
    ADAPTER = "adapter"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer state"
    UPDATE = "optimizer's temporaries"
    HOST = "DDP's or FSDP's buffers"
    ACTIVATIONS = "activations"
    LOGITS = "logits"
    CACHE = "KV cache"
    TRANSPORT = "transport buffers"


class Footprint(NamedTuple):
    """The busiest rank's memory, in bytes."""

    parts: dict[Part, int]  # Each has its own maximum. They come at different times, so their sum exceeds the peak.
    peak: int


class Plan(NamedTuple):
    """If nothing fits, it has the settings that need the least."""

    workload: Workload
    settings: Settings
    footprint: Footprint
    fits: bool
