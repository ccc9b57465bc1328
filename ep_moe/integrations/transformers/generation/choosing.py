"""Choosing a batch's next tokens by transformers' own processors and criteria, as if no prompt were padded."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import StopStringCriteria
from transformers.generation import logits_process

from ep_moe.integrations.transformers.generation.batching import left_padded
from ep_moe.integrations.transformers.generation.lockstep import generation_setting

# These would add forward passes, or change the cache.
FIXED_OPTIONS: dict[str, Any] = dict(
    num_beams=1,
    num_return_sequences=1,
    use_cache=True,
    cache_implementation=None,
    prefill_chunk_size=None,
    guidance_scale=None,
    token_healing=False,
)
# Like the warpers, these give the same scores with `left_padded` prompts, and so run on a whole batch at once.
_BLIND_TO_PADDING = {
    "ExponentialDecayLengthPenalty",
    "ForcedEOSTokenLogitsProcessor",
    "InfNanRemoveLogitsProcessor",
    "LogitNormalization",
    "MinNewTokensLengthLogitsProcessor",
    "RepetitionPenaltyLogitsProcessor",
    "SuppressTokensLogitsProcessor",
}


class Prepared(NamedTuple):
    """What `model.generate` hands to its loop."""

    input_ids: Tensor
    processors: Sequence[Any]
    criteria: Any
    config: Any
    inputs: dict[str, Any]


class Request:
    """The options of one call of `generate`. Building it raises if transformers would refuse one."""

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        self.model = model
        self.options = FIXED_OPTIONS | options | {"stop_strings": None}
        # transformers gives neither a streamer nor a tokenizer to a loop that is not its own.
        self.streamer = self.options.pop("streamer", None)
        self.on_step = self.options.pop("on_step", None)
        self.stop_strings = _stop_strings(generation_setting(model, options, "stop_strings"), options.get("tokenizer"))
        # The caller's own code may keep state, or read positions, so it gets no padding and no needless call.
        self.has_callbacks = bool(options.get("logits_processor") or options.get("stopping_criteria"))
        self.trial = self.prepare([[0]])

    def run(self, prompts: Sequence[Sequence[int]], loop: Callable[[Prepared], None], **changes: Any) -> None:
        def custom_generate(
            model: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **model_kwargs: Any,
        ) -> None:
            loop(Prepared(input_ids, logits_processor, stopping_criteria, generation_config, model_kwargs))

        batch = left_padded(prompts, self.model.device)
        self.model.generate(**batch, **self.options | changes, custom_generate=custom_generate)

    def prepare(self, prompts: Sequence[Sequence[int]], **changes: Any) -> Prepared:
        """Runs no forward pass."""
        found: list[Prepared] = []
        self.run(prompts, found.append, **changes)
        return found[0]

    def sees_padding(self, processor: object) -> bool:
        name = type(processor).__name__
        if type(processor).__module__ != logits_process.__name__:
            return True
        if name == "MinLengthLogitsProcessor":  # transformers derives it from min_new_tokens, if that is given.
            return self.trial.config.min_new_tokens is None
        return not (name in _BLIND_TO_PADDING or name.endswith("Warper"))


def _stop_strings(strings: Any, tokenizer: Any) -> Any:
    if strings is None:
        return None
    if tokenizer is None:
        raise ValueError("stop_strings need the model's tokenizer; pass it to generate as tokenizer")
    return StopStringCriteria(tokenizer, strings)


class _Peers(NamedTuple):
    """A batch's prompts of one length, with the processors that they would have by themselves."""

    rows: slice
    padding: int
    processors: Sequence[Any]


class Batch:
    """The state of some prompts' answers. With no prompts, it has one row that is finished from the start."""

    def __init__(self, request: Request, prompts: dict[int, Sequence[int]]) -> None:
        """`prompts` are by their number in the caller's list, the longest first."""
        self.request = request
        self.numbers = list(prompts)
        self.prompts = list(prompts.values()) or [[0]]
        self.running = torch.full((len(self.prompts),), bool(prompts), device=request.model.device)
        self.lengths = torch.zeros_like(self.running, dtype=torch.long)
        self._failure: Exception | None = None
        self._is_over = not prompts
        self._is_per_length = [request.sees_padding(processor) for processor in request.trial.processors]
        self._peers = self._group_by_length()

    def _group_by_length(self) -> list[_Peers]:
        peers = []
        first = 0
        for length, group in itertools.groupby(self.prompts, len):
            prompts = list(group)
            processors: Sequence[Any] = ()
            if any(self._is_per_length):
                processors = self.request.prepare(prompts, **self._constraint(first)).processors
            peers.append(_Peers(slice(first, first + len(prompts)), len(self.prompts[0]) - length, processors))
            first += len(prompts)
        return peers

    def _constraint(self, first: int) -> dict[str, Any]:
        """`prefix_allowed_tokens_fn` gets a prompt's number in the caller's list, and is not asked past its end."""
        allowed = self.request.options.get("prefix_allowed_tokens_fn")
        if allowed is None:
            return {}

        def by_number(row: int, ids: Tensor) -> list[int]:
            return allowed(self.numbers[first + row], ids) if self.running[first + row] else [0]

        return {"prefix_allowed_tokens_fn": by_number}

    def extend(self, ids: Tensor, logits: Tensor, prepared: Prepared) -> Tensor:
        """`ids` with a token more. An error ends the batch, but is only kept, since the other ranks need this one."""
        if not self._is_over:
            try:
                return self._extend(ids, logits, prepared)
            except Exception as error:
                self._failure = error
                self._is_over = True
                self.running.zero_()
        return torch.cat([ids, ids[:, -1:]], dim=1)

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _extend(self, ids: Tensor, logits: Tensor, prepared: Prepared) -> Tensor:
        streamer = self.request.streamer
        if streamer is not None and ids is prepared.input_ids:
            streamer.put(ids.cpu())
        scores = self._process(ids, logits.float(), prepared.processors)
        tokens = scores.softmax(-1).multinomial(1) if prepared.config.do_sample else scores.argmax(-1, keepdim=True)
        ids = torch.cat([ids, tokens], dim=1)
        self.lengths += self.running
        self.running &= ~prepared.criteria(ids, None)
        if self.request.stop_strings is not None:
            self.running &= ~self._has_stop_string(ids)
        if self.request.on_step is not None:
            self.request.on_step()
        if streamer is not None or self.request.has_callbacks:  # Otherwise the host does not wait for the GPU.
            self._is_over = not self.running.any()
        if streamer is not None:
            streamer.put(tokens[:, 0].cpu())
            if self._is_over:
                streamer.end()
        return ids

    def _process(self, ids: Tensor, scores: Tensor, processors: Sequence[Any]) -> Tensor:
        for place, processor in enumerate(processors):
            if self._is_per_length[place]:
                parts = [
                    each.processors[place](ids[each.rows, each.padding :], scores[each.rows]) for each in self._peers
                ]
                scores = torch.cat(parts)
            else:
                scores = processor(ids, scores)
        return scores

    def _has_stop_string(self, ids: Tensor) -> Tensor:
        criterion = self.request.stop_strings
        if ids.shape[1] - self._peers[-1].padding >= criterion.maximum_token_len:  # It looks no further back.
            return criterion(ids, None)
        return torch.cat([criterion(ids[each.rows, each.padding :], None) for each in self._peers])
