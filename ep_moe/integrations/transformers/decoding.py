"""The forward passes of one batch's generation: eager, or with each decode step as a CUDA graph."""

import functools
import logging
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import DynamicCache, StaticCache, StaticLayer, StaticSlidingWindowLayer

from ep_moe.distributed.ranks import Ranks
from ep_moe.integrations.transformers.records import model_record
from ep_moe.kernels.integers import cdiv
from ep_moe.layer.capture import capture_unsupported_reason, without_host_sync, without_idle_transports
from ep_moe.layer.model import expert_shards

_CACHE_BLOCK = 64  # Attention kernels want aligned lengths, and cuDNN plans anew for each.


class Decoder(ExitStack):
    """Runs the model as transformers does. `inputs` are the arguments that `model.generate` has prepared."""

    steps_between_syncs = 1

    def __init__(self, model: Any, inputs: dict[str, Any], length: int) -> None:
        super().__init__()
        self.model = model
        self.inputs = inputs

    def prefill(self, ids: Tensor) -> Tensor:
        """The logits of each row's next token."""
        return self._advance(ids, is_first_iteration=True)

    def step(self, ids: Tensor) -> Tensor:
        """The same, once `ids` have grown by a token."""
        return self._advance(ids, next_sequence_length=1)

    def _advance(self, ids: Tensor, **phase: Any) -> Tensor:
        outputs = self._forward(ids, **phase)
        self.inputs = self.model._update_model_kwargs_for_generation(outputs, self.inputs)
        return outputs.logits[:, -1]

    def _forward(self, ids: Tensor, **phase: Any) -> Any:
        return self.model(**self.model.prepare_inputs_for_generation(ids, **phase, **self.inputs), return_dict=True)


class GraphDecoder(Decoder):
    """Keeps every input at a fixed address. The first step runs eagerly, which loads the kernels and the buffers."""

    steps_between_syncs = 8  # The host runs ahead meanwhile.

    def __init__(
        self, model: Any, ranks: Ranks, rows: int, timeout: float, inputs: dict[str, Any], length: int
    ) -> None:
        self.length = cdiv(length, _CACHE_BLOCK) * _CACHE_BLOCK
        self.cache = _static_cache(model, self.length)
        # The argument's name depends on the release of transformers.
        inputs = {name: self.cache if isinstance(value, DynamicCache) else value for name, value in inputs.items()}
        super().__init__(model, inputs, length)
        self.ranks = ranks
        self.rows = rows
        self.timeout = timeout
        self._run: Callable[[], Tensor] = self._first_step

    def prefill(self, ids: Tensor) -> Tensor:
        self.enter_context(without_idle_transports(self.model))
        logits = super().prefill(ids)
        self.tokens = ids[:, -1:].clone()
        self.inputs["position_ids"] = self.inputs["position_ids"][..., -1:].clone()
        mask = self.inputs.get("attention_mask")
        if mask is not None:  # The causal mask hides the tokens still to come.
            self.inputs["attention_mask"] = torch.nn.functional.pad(mask, (0, self.length - mask.shape[1]), value=1)
        self.transports = self.enter_context(without_host_sync(self.model, self.rows, ids.device, self.timeout))
        self.callback(vars(self).pop, "_run")  # NCCL does not shut down while a graph holds one of its collectives.
        return logits

    def step(self, ids: Tensor) -> Tensor:
        self.tokens.copy_(ids[:, -1:])
        return self._run()

    def _eager_step(self) -> Tensor:
        logits = self._forward(self.tokens, next_sequence_length=1).logits[:, -1]
        self.inputs["position_ids"] += 1
        return logits

    def _first_step(self) -> Tensor:
        before = self._host_state()
        logits = self._eager_step()
        reason = None if self._host_state() == before else "its cache keeps state on the host"
        if reason is None:
            try:
                self._run = capture(self._eager_step, logits.device)
            except RuntimeError as error:
                reason = f"its step cannot be captured ({str(error).splitlines()[0]})"
        reasons = self.ranks.on_each(lambda: reason)
        reason = next(filter(None, reasons), None)
        if reason:
            self._run = self._eager_step
        _announce(self.model, self.ranks, reason, self.transports)
        return logits

    def _host_state(self) -> Any:
        """What a graph would freeze."""
        return tree_map_only(Tensor, Tensor.data_ptr, [dict(vars(layer)) for layer in self.cache.layers])


StartDecoder = Callable[[dict[str, Any], int], Decoder]


def choose_decoder(model: Any, ranks: Ranks, rows: int, graph: bool, timeout: float) -> StartDecoder:
    """For a batch in which no rank has more than `rows` prompts. Call it with the inputs and the longest length."""

    def start(inputs: dict[str, Any], length: int) -> Decoder:
        if graph and has_graphs(model.device):
            reason = _unsupported_reason(model, inputs) or capture_unsupported_reason(expert_shards(model).values())
            if not reason:
                return GraphDecoder(model, ranks, rows, timeout, inputs, length)
            _announce(model, ranks, reason)
        return Decoder(model, inputs, length)

    return start


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """`step` as the replay of a CUDA graph. A host sync in it raises before it can spoil the stream."""
    graph = torch.cuda.CUDAGraph()
    mode = torch.cuda.get_sync_debug_mode()
    stream = _capture_stream(device)
    # The outer context restores the current stream if the capture ends in an error.
    with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        try:
            result = step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


@functools.cache  # cuBLAS keeps a workspace for each stream that it has seen.
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _unsupported_reason(model: Any, inputs: dict[str, Any]) -> str | None:
    attention = model.config.get_text_config(decoder=True)._attn_implementation
    if attention not in ("sdpa", "eager"):
        return f"its attention is {attention}, not sdpa or eager"
    has_cache = any(isinstance(value, DynamicCache) for value in inputs.values())
    if not (model._can_compile_fullgraph and has_cache and "position_ids" in inputs):
        return "transformers cannot run it with static shapes"
    return None


def _static_cache(model: Any, length: int) -> StaticCache:
    """A sliding layer counts its tokens on the host. A full one serves instead, since the mask applies the window."""
    cache = StaticCache(config=model.config, max_cache_len=length)
    cache.layers = [StaticLayer(length) if type(layer) is StaticSlidingWindowLayer else layer for layer in cache.layers]
    return cache


def _announce(model: Any, ranks: Ranks, reason: str | None, transports: str = "") -> None:
    """Once for each model, and on one rank."""
    record = model_record(model)
    if reason:
        notice = f"{type(model).__name__} decodes eagerly, which is several times slower: {reason}"
    else:
        notice = f"Each decode step is a CUDA graph, with {transports}"
    if record.decoding_notice != notice and ranks.is_first:
        record.decoding_notice = notice
        logging.getLogger("ep_moe").log(logging.WARNING if reason else logging.INFO, notice)
