"""One layer's experts under each of vLLM's kinds of parallelism."""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from vllm import envs
from vllm.distributed import get_ep_group, get_tp_group
from vllm.forward_context import get_forward_context

from ep_moe.integrations.vllm.runners import Parameters, RunnersBySize
from ep_moe.kernels.integers import cdiv
from ep_moe.options import ExpertOptions
from ep_moe.pipeline.runner import ExpertRunner


def sends_tokens(moe: Any) -> bool:
    """Whether the tokens of a layer with this `FusedMoEConfig` travel on our transports.

    With only tensor-parallel ranks, each rank has every token, and vLLM sums the ranks' outputs. That sum would round
    otherwise than a trainer's, so an invariant layer sends its tokens even then.
    """
    return moe.moe_parallel_config.use_all2all_kernels or (moe.use_ep and envs.VLLM_BATCH_INVARIANT)


class EpMoeExperts:
    """Unless the layer is sequence-parallel, vLLM sums our outputs over the tensor-parallel ranks.

    Nothing is put on the device before the first call, because sleep mode discards what is allocated during loading.
    """

    def __init__(self, moe: Any, options: ExpertOptions) -> None:
        self.moe = moe
        self.runner = ExpertRunner(options)
        self.sends_tokens = sends_tokens(moe)
        self._local_ids: Tensor | None = None
        self._runners: RunnersBySize | None = None

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None, parameters: Parameters
    ) -> Tensor:
        """`ids` are global, with -1 on padding. `expert_map` gives each expert's local id, or -1."""
        if self.sends_tokens:
            return self._across_ranks(x, ids, weights, parameters)
        if expert_map is not None:
            if self._local_ids is None:
                self._local_ids = pad(expert_map, (0, 1), value=-1)  # Padding reads this last entry.
            ids = self._local_ids[ids]
        return self.runner(x, ids, weights, *parameters)

    def _across_ranks(self, x: Tensor, ids: Tensor, weights: Tensor, parameters: Parameters) -> Tensor:
        """A collective, which an idle rank joins with its dummy batch."""
        if self._runners is None:
            self._runners = self._build_runners(x, ids, weights, parameters)
        runner = self._runners.for_tokens(self._most_sent(_largest_batch(len(x) * self.moe.sp_size)))
        start, end = self._own_rows(len(x))
        if end - start == len(x):
            return runner(x, ids, weights, *parameters)
        output = runner(x[start:end], ids[start:end], weights[start:end], *parameters)
        return pad(output, (0, 0, start, len(x) - end))  # These zeros leave vLLM's sum over the ranks exact.

    def _build_runners(self, x: Tensor, ids: Tensor, weights: Tensor, parameters: Parameters) -> RunnersBySize:
        """vLLM's first call is eager, and is the one by which it measures the memory that is left for its cache."""
        moe = self.moe
        runners = RunnersBySize(
            self.runner.options,
            moe.num_experts,
            moe.experts_per_token,
            get_ep_group().device_group,
            x.device,
            most_captured=self._most_sent(moe.max_capture_size or 0),
        )
        runners.rehearse(x, ids, weights, parameters, self._most_sent(moe.max_num_tokens))
        return runners

    def _most_sent(self, batch: int) -> int:
        """The most tokens that one rank sends, of a data-parallel rank's `batch`."""
        if self.runner.options.invariant and not self.moe.is_sequence_parallel:
            return batch
        return cdiv(batch, get_tp_group().world_size)

    def _own_rows(self, tokens: int) -> tuple[int, int]:
        """Where the tensor-parallel ranks have the same tokens, only one of them may send each.

        In an invariant layer the first rank sends them all. vLLM adds a rank's part of the shared expert before it
        sums over the ranks, so the rounding would otherwise depend on a token's place in the batch.
        """
        if self.moe.is_sequence_parallel:
            return 0, tokens
        share = self._most_sent(tokens)
        start = min(get_tp_group().rank_in_group * share, tokens)
        return start, min(start + share, tokens)


def _largest_batch(own: int) -> int:
    """Of all data-parallel ranks in this step, with padding. Every rank finds the same, and on the host."""
    metadata = get_forward_context().dp_metadata
    return own if metadata is None else int(metadata.num_tokens_across_dp_cpu.max())
