"""A layer's runners across ranks: one for each size of CUDA graph, and one for the batches that run eagerly."""

import bisect
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.config import TransportConfig
from ep_moe.formats import Matrices
from ep_moe.integrations.host_options import build_runner
from ep_moe.options import ExpertOptions
from ep_moe.pipeline.runner import ExpertRunner
from ep_moe.transport.workspace import is_available

# Memory is set aside for a rank that gets this many times its even share of a full batch.
_MOST_IMBALANCE = 4


class Parameters(NamedTuple):
    """This rank's experts, in the order in which a runner takes them."""

    w13: Matrices
    w2: Matrices
    b13: Tensor | None
    b2: Tensor | None


class RunnersBySize:
    """A graph needs a transport with no host sync, whose cost grows with its `max_tokens`, used or not.

    So there is one for each power of two below `most_captured`, and one for that count. Building them is a collective.
    """

    def __init__(
        self,
        options: ExpertOptions,
        num_experts: int,
        top_k: int,
        group: ProcessGroup,
        device: torch.device,
        most_captured: int,
    ) -> None:
        self.num_experts = num_experts
        self.ranks = group.size()
        self.sizes = [2**power for power in range(max(most_captured - 1, 0).bit_length())]
        if most_captured:
            self.sizes.append(most_captured)
        has_peer_memory = bool(self.sizes) and device.type == "cuda" and is_available(group, device)
        transports = [
            TransportConfig("peer_memory" if has_peer_memory else "static", max_tokens=size, borrow=False)
            for size in self.sizes
        ]
        transports.append(TransportConfig())
        self.runners = [build_runner("vLLM", options, each, num_experts, top_k, group) for each in transports]
        # A call may be too small or too even to borrow, so the peak of memory is that of a call without loans.
        self._without_loans = build_runner("vLLM", options, TransportConfig(borrow=False), num_experts, top_k, group)

    def for_tokens(self, most_on_a_rank: int) -> ExpertRunner:
        return self.runners[bisect.bisect_left(self.sizes, most_on_a_rank)]

    def rehearse(self, x: Tensor, ids: Tensor, weights: Tensor, parameters: Parameters, most_tokens: int) -> None:
        """Run every transport on made-up tokens that are like the given ones. A collective.

        That allocates the buffers before a graph needs them, and lets vLLM see our peak of memory. Its own dummy tokens
        are all alike, so they would leave most ranks without a row.
        """
        top_k = ids.shape[1]

        def run(runner: ExpertRunner, tokens: int, experts: Tensor) -> None:
            choices = torch.arange(tokens * top_k, device=ids.device) % len(experts)
            chosen = experts[choices].view(tokens, top_k)
            zeros = x.new_zeros(tokens, x.shape[1])
            runner(zeros, chosen, weights.new_zeros(tokens, top_k), *parameters)

        all_experts = torch.arange(self.num_experts, dtype=ids.dtype, device=ids.device)
        for size in reversed(self.sizes):  # The largest comes first, so that the smaller ones can use its buffers.
            run(self.for_tokens(size), size, all_experts)
        largest = self.for_tokens(most_tokens)
        runners = (self._without_loans, largest) if largest is self.runners[-1] else (largest,)
        for crowded in all_experts.tensor_split(min(_MOST_IMBALANCE, self.ranks, self.num_experts)):
            for runner in runners:
                run(runner, most_tokens, crowded)
