"""Generating text for any number of prompts, with all ranks in step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.config import TransportConfig, require_positive
from ep_moe.integrations.transformers.decoding import Decoder, choose_decoder
from ep_moe.integrations.transformers.lockstep import spread_group
from ep_moe.integrations.transformers.steering import is_steered
from ep_moe.training.ranks import Ranks

_FIXED_OPTIONS = dict(num_beams=1, num_return_sequences=1, use_cache=True, cache_implementation=None)
_FIXED_OPTIONS |= dict(prefill_chunk_size=None, guidance_scale=None, token_healing=False)  # these add forward passes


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

    A collective: every rank calls it, with its own prompts or with none. On GPUs each decode step is one replay of a
    CUDA graph, over a transport with no host sync. A model that cannot be captured decodes eagerly, and logs why.

    Args:
        model: From `from_pretrained` or `parallelize`, or a whole model on one device.
        prompts: Token ids, with no padding.
        max_new_tokens: For each prompt.
        batch_size: The most prompts that a rank runs at once.
        graph: False decodes eagerly, over the model's own transport.
        timeout: The seconds that a rank waits for another in a step over `PeerMemory`.
        options: For `model.generate`, such as `do_sample` or `repetition_penalty`. Beam search is not supported.
    """
    group = spread_group(model)
    settings = dict(max_new_tokens=max_new_tokens, batch_size=batch_size, graph=graph)
    check = functools.partial(_check, model, prompts, settings, options)
    counts, all_settings = zip(*([check()] if group is None else Ranks(group).on_each(check)), strict=True)
    if any(theirs != settings for theirs in all_settings):
        raise ValueError(f"the ranks disagree on how to generate: {', '.join(map(str, all_settings))}")

    # Prompts of like length share a batch. The longest go first, so that a lack of memory shows at once.
    order = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
    answers: dict[int, list[int]] = {}
    for first in range(0, max(counts), batch_size):
        numbers = order[first : first + batch_size]
        start = choose_decoder(model, group, min(batch_size, max(counts) - first), graph, timeout)
        new_tokens = model.generate(
            **_left_padded([prompts[number] for number in numbers] or [[0]], model),
            **_FIXED_OPTIONS | options,
            max_new_tokens=max_new_tokens,
            custom_generate=functools.partial(_decode, start, group, not numbers),
        )
        answers |= zip(numbers, new_tokens, strict=False)
    return [answers[number] for number in range(len(prompts))]


def _check(model: Any, prompts: Any, settings: dict[str, Any], options: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    require_positive(max_new_tokens=settings["max_new_tokens"], batch_size=settings["batch_size"])
    if is_steered(model):  # this sorts the prompts into batches, and no hook runs in a graph's replay
        raise NotImplementedError("within record_routing, replay_routing or skip_padding, call model.generate instead")
    for name, value in _FIXED_OPTIONS.items():
        if options.get(name, value) != value:
            raise ValueError(f"generate needs {name}={value}; call model.generate instead")
    # A dry run, since transformers would refuse an option on this rank alone.
    model.generate(
        **_left_padded([[0]], model), **_FIXED_OPTIONS | options, max_new_tokens=1, custom_generate=_do_nothing
    )
    vocabulary = model.get_input_embeddings().num_embeddings
    for number, prompt in enumerate(prompts):
        if not isinstance(prompt, (list, tuple)) or not all(isinstance(token, int) for token in prompt):
            raise TypeError(f"prompt {number} must be a list of token ids, such as tokenizer(text).input_ids")
        if not prompt or min(prompt) < 0 or max(prompt) >= vocabulary:
            raise ValueError(f"prompt {number} must have at least one token, and ids from 0 to {vocabulary - 1}")
    return len(prompts), settings


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def _left_padded(prompts: list[Sequence[int]], model: Any) -> dict[str, Tensor]:
    """With each prompt's own first token, since a repetition penalty sees the padding too."""
    longest = max(map(len, prompts))
    ids = [[prompt[0]] * (longest - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return dict(
        input_ids=torch.tensor(ids, device=model.device), attention_mask=torch.tensor(mask, device=model.device)
    )


def _decode(
    start: Callable[..., Decoder],
    group: ProcessGroup | None,
    is_idle: bool,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **inputs: Any,
) -> list[list[int]]:
    """The loop that `model.generate` calls. A rank that is idle, or done, keeps stepping to serve the others."""
    (rows, prompt_length), steps = input_ids.shape, generation_config.max_new_tokens
    lengths, running = input_ids.new_zeros(rows), input_ids.new_full((rows,), not is_idle, dtype=torch.bool)
    with start(inputs, prompt_length + steps) as decoder:
        for step in range(1, steps + 1):
            logits = decoder.prefill(input_ids) if step == 1 else decoder.step(input_ids)
            scores = logits_processor(input_ids, logits.float())
            tokens = scores.softmax(-1).multinomial(1) if generation_config.do_sample else scores.argmax(-1, True)
            input_ids = torch.cat([input_ids, tokens], dim=1)
            lengths += running
            running &= ~stopping_criteria(input_ids, None)
            if step % decoder.steps_between_syncs == 0 and not _on_any_rank(running.any(), group):
                break
    return [row[:length] for row, length in zip(input_ids[:, prompt_length:].tolist(), lengths.tolist(), strict=True)]


def _on_any_rank(flag: Tensor, group: ProcessGroup | None) -> bool:
    if group is not None:
        dist.all_reduce(flag := flag.int(), group=group)
    return bool(flag)
