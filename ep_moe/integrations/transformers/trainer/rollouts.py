"""TRL's rollouts in vLLM, with the experts of all ranks."""

import functools
from typing import Any

from ep_moe.integrations.private import transformers as private_names
from ep_moe.integrations.transformers.exporting.streaming import require_streamable, whole_weights


def send_all_experts(generation: Any) -> None:
    """Takes TRL's `VLLMGeneration`, which would send each parameter as this rank holds it.

    Every way in which it updates the engine reads the weights from one method, on all ranks.
    """
    private_names.TRL_ROLLOUTS.require()
    require_streamable(generation.model)
    generation._iter_named_params = functools.partial(whole_weights, generation.model)
