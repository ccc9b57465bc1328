"""Generating text for any number of prompts, with all ranks in step."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ep_moe.config import TransportConfig, require_positive
from ep_moe.distributed.ranks import Ranks
from ep_moe.integrations.private import transformers as private_names
from ep_moe.integrations.transformers.decoding import StartDecoder, choose_decoder
from ep_moe.integrations.transformers.generation.batching import padding_limit, plan_batches
from ep_moe.integrations.transformers.generation.choosing import FIXED_OPTIONS, Batch, Prepared, Request
from ep_moe.integrations.transformers.generation.lockstep import spread_group, uncounted_rows
from ep_moe.integrations.transformers.routing.steering import is_steered

_MODES = ("greedy_search", "sample", "assisted_generation")  # The last gives what the first two do.


class _Plan(NamedTuple):
    request: Request
    batches: list[list[int]]  # The numbers of each batch's prompts.


def generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int = 64,
    batch_size: int = 32,
    graph: bool = True,
    timeout: float = TransportConfig.timeout,
    **options: Any,
) -> list[list[int]]:
    """The new tokens for each of this rank's `prompts`, up to and including the one that ends it.

    A collective: every rank calls it, with its own prompts or with none. Each answer is what `model.generate` gives
    for that prompt alone. On GPUs each decode step is one replay of a CUDA graph, over a transport with no host sync.
    A model that cannot be captured decodes eagerly, and logs why.

    Args:
        model: From `from_pretrained` or `parallelize`, or a whole model on one device.
        prompts: Token ids, with no padding.
        max_new_tokens: For each prompt.
        batch_size: The most prompts that a rank runs at once.
        graph: False decodes eagerly, over the model's own transport.
        timeout: The seconds that a rank waits for another in a step over `PeerMemory`.
        options: For `model.generate`, such as `do_sample` or `repetition_penalty`. Beam search is not supported.
            `on_step` may be a function, which is called with no argument for each step of a batch.
    """
    private_names.GENERATION.require()
    # A model that is not spread generates by itself, even within a larger job.
    ranks = Ranks(spread_group(model), default_to_world=False)
    settings = dict(max_new_tokens=max_new_tokens, batch_size=batch_size, graph=graph)
    plans: list[_Plan] = []

    def plan() -> tuple[list[int], dict[str, Any]]:
        plans.append(_plan(model, prompts, batch_size, options | {"max_new_tokens": max_new_tokens}))
        return [len(numbers) for numbers in plans[0].batches], settings

    all_sizes, all_settings = zip(*ranks.on_each(plan), strict=True)
    if any(theirs != settings for theirs in all_settings):
        raise ValueError(f"the ranks disagree on how to generate: {', '.join(map(str, all_settings))}")

    request, batches = plans[0]
    answers: dict[int, list[int]] = {}
    for turn, sizes in enumerate(itertools.zip_longest(*all_sizes, fillvalue=0)):
        numbers = batches[turn] if turn < len(batches) else []
        batch = Batch(request, {number: prompts[number] for number in numbers})
        start = choose_decoder(model, ranks, max(sizes), graph, timeout)
        request.run(batch.prompts, functools.partial(_decode, batch, start, ranks, answers))
        ranks.on_each(batch.raise_failure)
    return [answers[number] for number in range(len(prompts))]


def _plan(model: Any, prompts: Any, batch_size: int, options: dict[str, Any]) -> _Plan:
    require_positive(max_new_tokens=options["max_new_tokens"], batch_size=batch_size)
    if is_steered(model):  # This sorts the prompts into batches, and no hook runs in a graph's replay.
        raise NotImplementedError("within record_routing, replay_routing or skip_padding, call model.generate instead")
    _check_prompts(prompts, model.get_input_embeddings().num_embeddings)
    for name, value in FIXED_OPTIONS.items():
        in_config = getattr(options.get("generation_config"), name, None)
        if options.get(name, value if in_config is None else in_config) != value:
            raise ValueError(f"generate needs {name}={value}; call model.generate instead")
    request = Request(model, options)
    mode = request.trial.config.get_generation_mode().value
    if mode not in _MODES:
        raise ValueError(f"generate is greedy or samples, but the options ask for {mode}; call model.generate instead")

    if request.streamer is not None:  # A streamer reads one text at a time.
        return _Plan(request, [[number] for number in range(len(prompts))])
    limit = 0 if request.has_callbacks else padding_limit(model, request.trial.inputs)
    return _Plan(request, plan_batches(list(map(len, prompts)), batch_size, limit - options["max_new_tokens"]))


def _check_prompts(prompts: Any, vocabulary: int) -> None:
    for number, prompt in enumerate(prompts):
        if not isinstance(prompt, (list, tuple)) or not all(isinstance(token, int) for token in prompt):
            raise TypeError(f"prompt {number} must be a list of token ids, such as tokenizer(text).input_ids")
        if not prompt or min(prompt) < 0 or max(prompt) >= vocabulary:
            raise ValueError(f"prompt {number} must have at least one token, and ids from 0 to {vocabulary - 1}")


def _decode(batch: Batch, start: StartDecoder, ranks: Ranks, answers: dict[int, list[int]], prepared: Prepared) -> None:
    """The loop that `model.generate` calls. A rank that is idle, or done, keeps stepping to serve the others."""
    ids = prepared.input_ids
    prompt_length = ids.shape[1]
    steps = prepared.config.max_new_tokens
    with uncounted_rows(batch.request.model, batch.running), start(prepared.inputs, prompt_length + steps) as decoder:
        for step in range(1, steps + 1):
            logits = decoder.prefill(ids) if step == 1 else decoder.step(ids)
            ids = batch.extend(ids, logits, prepared)
            if step % decoder.steps_between_syncs == 0 and not ranks.largest(batch.running.any()):
                break
    for number, row, length in zip(
        batch.numbers, ids[:, prompt_length:].tolist(), batch.lengths.tolist(), strict=False
    ):
        answers[number] = row[:length]
