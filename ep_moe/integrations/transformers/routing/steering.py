"""Hooks on a model's MoE blocks that know which forward they serve, also when activation checkpointing repeats it.

A recomputation may come after other forwards, or after the `with` block has ended. So each checkpointed call takes
its forward's inputs along, and puts the hooks back for as long as it runs.
"""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from ep_moe.autograd import in_backward
from ep_moe.integrations.private import transformers as private_names
from ep_moe.integrations.transformers.generation.lockstep import is_filler
from ep_moe.integrations.transformers.interface import expert_modules
from ep_moe.layer.shard import ExpertShard

# transformers and torch's `checkpoint_wrapper` keep a module's checkpoint function under these names.
_CHECKPOINT_FUNCTIONS = "_gradient_checkpointing_func", "checkpoint_fn"
_CHECKPOINTING = "torch.utils.checkpoint", "deepspeed.runtime.activation_checkpointing.checkpointing"
_steered: list[nn.Module] = []  # A decoder is in this list while its `with` block lasts.


class Forward(NamedTuple):
    """One call of the decoder."""

    batch: int
    start: int  # This many positions are in the cache.
    length: int
    attention_mask: Any


class Block(NamedTuple):
    number: int  # This counts the model's MoE blocks.
    name: str
    module: nn.Module  # It calls the router, and then the experts.
    experts: Any

    @property
    def num_experts(self) -> int:
        return self.experts.layout.num_experts if isinstance(self.experts, ExpertShard) else len(self.experts.down_proj)


class Steering(ABC):
    def __init__(self, model: nn.Module) -> None:
        private_names.ROUTING.require()
        names = {name: name.split(".base_layer")[0].rpartition(".")[0] for name in expert_modules(model)}
        if not names:
            raise ValueError(f"{type(model).__name__} has no modules of transformers' experts interface")
        self.model = model
        self.blocks = [
            Block(number, block, model.get_submodule(block), model.get_submodule(name))
            for number, (name, block) in enumerate(names.items())
        ]
        experts = {block.experts for block in self.blocks}
        models = (module for module in model.modules() if isinstance(module, PreTrainedModel))
        *_, self._decoder = (module for module in models if experts <= {*module.modules()})
        self._latest: Forward | None = None
        self._is_attached = False
        self._is_checkpointed = False

    @abstractmethod
    def hooks(self, block: Block) -> list[RemovableHandle]: ...

    def begin(self, forward: Forward) -> None:  # noqa: B027
        """Before each call of the decoder."""

    def current(self) -> Forward | None:
        """The forward that a hook is called in. None if it is not this object's to steer."""
        if self._is_checkpointed:
            return self._latest
        if in_backward():  # This recomputes a forward from outside the `with` block.
            return None
        if _will_be_recomputed():
            raise NotImplementedError(
                "this activation checkpointing would recompute with other routing; use transformers' own or "
                "checkpoint_wrapper, and turn it on before the forward"
            )
        return self._latest

    @contextmanager
    def applied(self) -> Iterator[None]:
        decoder = self._decoder

        def on_forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self._latest = None if is_filler() else _read_forward(module, args, kwargs)
            if self._latest is not None:
                self.begin(self._latest)
            # A Trainer sets the checkpoint functions late, so each forward looks for them.
            for part, name, checkpoint in checkpoint_functions():
                vars(part)[name] = _Checkpoint(self, part, checkpoint)

        def after_forward(*_: object) -> None:
            for part, name, checkpoint in checkpoint_functions():
                if isinstance(checkpoint, _Checkpoint):
                    vars(part)[name] = checkpoint.plain

        def checkpoint_functions() -> list[tuple[nn.Module, str, Any]]:
            return [
                (m, name, vars(m)[name]) for m in decoder.modules() for name in _CHECKPOINT_FUNCTIONS if name in vars(m)
            ]

        with (
            decoder.register_forward_pre_hook(on_forward, with_kwargs=True),
            decoder.register_forward_hook(after_forward, always_call=True),
            self._attached(decoder),
        ):
            _steered.append(decoder)
            try:
                yield
            finally:
                _steered.remove(decoder)

    def run_as_in(
        self, forward: Forward | None, part: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        before = self._latest, self._is_checkpointed
        self._latest = forward
        self._is_checkpointed = True
        try:
            with self._attached(part):
                return run(*args, **kwargs)
        finally:
            self._latest, self._is_checkpointed = before

    @contextmanager
    def _attached(self, part: nn.Module) -> Iterator[None]:
        was_attached = self._is_attached
        self._is_attached = True
        try:
            with ExitStack() as stack:
                inside = set() if was_attached else set(part.modules())
                for block in self.blocks:
                    if block.experts in inside:
                        for handle in self.hooks(block):
                            stack.enter_context(handle)
                yield
        finally:
            self._is_attached = was_attached


class _Checkpoint(NamedTuple):
    """In place of a module's checkpoint function."""

    steering: Steering
    part: nn.Module
    plain: Callable[..., Any]

    def __call__(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        bound = functools.partial(self.steering.run_as_in, self.steering._latest, self.part, run)
        return self.plain(bound, *args, **kwargs)


@torch.compiler.disable
def _will_be_recomputed() -> bool:
    """Whether this forward runs within an activation checkpoint, as autograd's own state shows.

    A reentrant checkpoint is an autograd function, whose forward turns forward-mode gradients off. Otherwise only
    inference mode does that. The other kind takes over the saved tensors, with hooks that name its module.
    """
    if not torch._C._is_fwd_grad_enabled():
        return not torch.is_inference_mode_enabled()
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", None) in _CHECKPOINTING


def is_steered(model: nn.Module) -> bool:
    return any(module in _steered for module in model.modules())


def _read_forward(decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Forward:
    given = dict(zip(inspect.signature(decoder.forward).parameters, args, strict=False)) | kwargs
    tokens = given["inputs_embeds"] if given.get("input_ids") is None else given["input_ids"]
    cache = given.get("cache") if given.get("past_key_values") is None else given["past_key_values"]
    start = 0 if cache is None else int(cache.get_seq_length())
    return Forward(tokens.shape[0], start, tokens.shape[1], given.get("attention_mask"))


def chosen_ids(block: Block, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """From the arguments of a block's experts: `[batch, length, K]`."""
    ids = args[1] if len(args) > 1 else kwargs["top_k_index"]
    if ids.shape[:-1].numel() != forward.batch * forward.length:
        raise NotImplementedError(f"{block.name} does not route each of the batch's tokens once")
    return ids.reshape(forward.batch, forward.length, -1)
