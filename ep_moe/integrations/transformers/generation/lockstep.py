"""transformers' own `generate`, on ranks that need different numbers of forward passes."""

import contextvars
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ep_moe.distributed.ranks import Ranks
from ep_moe.dtensors import is_dtensor
from ep_moe.integrations.subclassing import overrides
from ep_moe.integrations.transformers.records import model_record
from ep_moe.layer.model import expert_shards

_is_filler = contextvars.ContextVar("is_filler", default=False)
is_filler = _is_filler.get  # A filler forward only serves the other ranks, with a token that means nothing.


def spread_group(model: nn.Module) -> ProcessGroup | None:
    """The ranks that share the model's experts, if there are several."""
    return next((shard.layout.group for shard in expert_shards(model).values() if shard.is_split), None)


class InLockstep:
    """Before each forward, a rank tells the others that it has one to run. One that is done serves theirs.

    This serves `model.generate`, with all its modes. `prompts.py` has our own `generate`, which is faster for plain
    decoding. `synced_gpus` covers only the decoding loop, not a chunked prefill, guidance or token healing.
    """

    def generate(self: Any, *args: Any, **options: Any) -> Any:
        stock = super().generate  # type: ignore[misc]
        group = spread_group(self)
        record = model_record(self)
        if group is None or record.is_generating or callable(options.get("custom_generate")):
            return stock(*args, **options)
        is_sharded = any(is_dtensor(p) or hasattr(p, "ds_id") for p in self.parameters())
        turns = _Turns(Ranks(None if options.get("synced_gpus") or is_sharded else group))
        turns.ranks.on_each(lambda: _check(self, options))
        record.is_generating = True
        try:
            with self.register_forward_pre_hook(turns.begin, prepend=True), self.register_forward_hook(turns.end):
                result = stock(*args, **options | dict(synced_gpus=False))
        except Exception as error:
            turns.fail(error)
            raise
        finally:
            record.is_generating = False
        contextvars.copy_context().run(_serve_the_others, self, turns.ranks)
        return result


class WithoutContinuousBatching:
    """Its scheduler runs each rank's forward passes in a thread, at that rank's own pace."""

    @overrides
    def generate_batch(self, *_: object, **__: object) -> NoReturn:
        self.init_continuous_batching()

    @overrides
    def init_continuous_batching(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            "generate_batch and continuous batching let each rank go at its own pace, but the experts need all ranks "
            "in step; call ep_moe.integrations.transformers.generate(model, prompts) on every rank"
        )


@torch.no_grad()
def _serve_the_others(model: Any, ranks: Ranks) -> None:
    _is_filler.set(True)
    filler = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    with uncounted_rows(model, is_counted=filler[0].bool()):
        while any(ranks.on_each(lambda: False)):
            model(input_ids=filler, use_cache=False)


@contextmanager
def uncounted_rows(model: nn.Module, is_counted: Tensor) -> Iterator[None]:
    """Within it, a hook on the experts, such as a `LoadMeter`'s, sees no choices in the batch's other rows.

    `is_counted [batch]` is read in each forward, also in a graph's replay. Experts with no hook are spared the work.
    """

    def hide(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        ids = args[1] if len(args) > 1 else kwargs["top_k_index"]
        if ids.numel() and len(ids) % len(is_counted) == 0:
            ids = ids.reshape(len(is_counted), -1).where(is_counted[:, None].to(ids.device), -1).view(ids.shape)
        return ((args[0], ids, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"top_k_index": ids})

    with ExitStack() as hooks:
        for shard in expert_shards(model).values():
            if shard.choice_observers or shard._forward_pre_hooks:
                hooks.enter_context(shard.register_forward_pre_hook(hide, with_kwargs=True, prepend=True))
        yield


class _Turns:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.is_in_forward = False

    @torch.compiler.disable
    def begin(self, *_: object) -> None:
        self.is_in_forward = True
        self.ranks.on_each(lambda: True)

    def end(self, *_: object) -> None:
        self.is_in_forward = False

    def fail(self, error: Exception) -> None:
        """Raise on the others too. Inside a forward they are not listening, and the experts' exchange tells them."""

        def reraise() -> None:
            raise error

        if not self.is_in_forward:
            self.ranks.on_each(reraise)


def generation_setting(model: Any, options: dict[str, Any], name: str) -> Any:
    """The value that `model.generate(**options)` goes by."""
    if name in options:
        return options[name]
    given = getattr(options.get("generation_config"), name, None)
    return getattr(model.generation_config, name, None) if given is None else given


def _check(model: Any, options: dict[str, Any]) -> None:
    assistant = options.get("assistant_model") or nn.Module()
    if generation_setting(model, options, "assistant_early_exit") or spread_group(assistant):
        raise NotImplementedError(
            "ranks cannot keep in step with assistant_early_exit or a parallelized assistant_model"
        )
    if generation_setting(model, options, "cache_implementation") == "paged":
        raise NotImplementedError("ranks cannot keep in step with cache_implementation='paged'; use another cache")
