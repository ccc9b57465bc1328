"""Recording the routers' choices, and making the routers take them again, as reinforcement learning needs."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle
from transformers import GenerationMixin

from ep_moe.autograd import in_backward
from ep_moe.config import require_kind
from ep_moe.integrations.transformers.generation.lockstep import generation_setting
from ep_moe.integrations.transformers.routing.steering import Block, Forward, Steering, chosen_ids


class _Beams(NamedTuple):
    """The end of a beam search."""

    rows: Tensor  # For each sequence and new token, the row of the forward that chose it, or -1 past the end.
    prompt_length: int

    def follow(self, ids: Tensor) -> Tensor:
        """The choices for the sequences that the search returned, from those for the rows of its forwards."""
        positions = torch.arange(self.prompt_length + self.rows.shape[1] - 1, device=ids.device)
        steps = (positions - self.prompt_length + 1).clamp(min=0)
        rows = self.rows.to(ids.device).long()[:, steps]
        return ids[rows, positions].masked_fill((rows < 0)[:, :, None, None], -1)


class RoutingRecord(Steering):
    """What `record_routing` yields."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._forwards: list[tuple[Forward, dict[int, Tensor]]] = []
        self._beams: _Beams | None = None

    @property
    def ids(self) -> Tensor:
        """`[batch, positions, MoE layers, K]` for the latest sequences, with -1 on skipped padding."""
        if not self._forwards:
            raise RuntimeError("the model has not run within record_routing")
        if absent := [block.name for block in self.blocks for _, found in self._forwards if block.number not in found]:
            raise NotImplementedError(f"{absent[0]} did not run in every forward, so the record is not whole")
        parts = [torch.stack([found[block.number] for block in self.blocks], 2) for _, found in self._forwards]
        last, _ = self._forwards[-1]
        ids = parts[0].new_full((last.batch, last.start + last.length, *parts[0].shape[2:]), -1)
        for (forward, _), part in zip(self._forwards, parts, strict=True):  # A rejected draft is overwritten, or cut.
            target = ids[:, forward.start : forward.start + forward.length]
            target.copy_(part[:, : target.shape[1]])
        return ids if self._beams is None else self._beams.follow(ids)

    def begin(self, forward: Forward) -> None:
        if not forward.start:
            self._forwards.clear()
            self._beams = None
        self._forwards.append((forward._replace(attention_mask=None), {}))

    def hooks(self, block: Block) -> list[RemovableHandle]:
        def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if not in_backward() and (forward := self.current()) is not None:
                ids, found = chosen_ids(block, forward, args, kwargs), self._forwards[-1][1]
                if block.number in found:
                    raise NotImplementedError(f"{block.name} runs more than once in a forward")
                found[block.number] = ids.masked_fill(ids >= block.num_experts, -1).int().to(self._device)

        return [block.experts.register_forward_pre_hook(note, with_kwargs=True)]

    def generate(self, model: Any, stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Stands in for `model.generate`. Only a beam search's result says which rows led to its sequences."""
        settings = options | {"generation_config": args[1]} if len(args) > 1 else options
        if (generation_setting(model, settings, "num_beams") or 1) == 1:
            return stock(*args, **options)
        if generation_setting(model, settings, "use_cache") is False:
            raise NotImplementedError("record_routing follows a beam search only with use_cache=True")
        result = stock(*args, **options | {"return_dict_in_generate": True})
        # With inputs_embeds, the sequences lack the prompt, which is then the first forward.
        prompt_length = result.sequences.shape[1] - result.beam_indices.shape[1] or self._forwards[0][0].length
        self._beams = _Beams(result.beam_indices, prompt_length)
        return result if generation_setting(model, settings, "return_dict_in_generate") else result.sequences

    @property
    def _device(self) -> torch.device:
        return next(self.blocks[0].experts.parameters()).device


@contextmanager
def record_routing(model: nn.Module) -> Iterator[RoutingRecord]:
    """Record every MoE layer's choices, in a forward or over all of `model.generate`. Read the result's `ids`."""
    record = RoutingRecord(model)
    with record.applied(), ExitStack() as undo:
        for part in model.modules():
            if isinstance(part, GenerationMixin):
                undo.enter_context(_generating_through(record, part))
        yield record


@contextmanager
def _generating_through(record: RoutingRecord, model: Any) -> Iterator[None]:
    before = vars(model).get("generate")
    vars(model)["generate"] = functools.partial(record.generate, model, model.generate)
    try:
        yield
    finally:
        del vars(model)["generate"]
        if before is not None:
            vars(model)["generate"] = before


def replay_routing(model: nn.Module, ids: Tensor) -> AbstractContextManager[None]:
    """Within it, the routers take `ids [batch, positions, MoE layers, K]`, and give them today's weights.

    Where an id is -1, and past the last position, they choose for themselves, among the experts not yet given.
    """
    return _Replay(model, ids).applied()


class _Replay(Steering):
    def __init__(self, model: nn.Module, ids: Tensor) -> None:
        super().__init__(model)
        require_kind("ids", ids, Tensor)
        if ids.dim() != 4 or ids.shape[2] != len(self.blocks) or ids.is_floating_point():
            shape = f"[batch, positions, {len(self.blocks)}, K]"
            raise ValueError(f"ids must be integers {shape}, not {ids.dtype} {list(ids.shape)}")
        self.ids = ids.long()
        for block, its in zip(self.blocks, self.ids.unbind(2), strict=True):
            if ((its < -1) | (its >= block.num_experts)).any():
                raise ValueError(f"the ids of {block.name} must be from -1 to {block.num_experts - 1}")

    def begin(self, forward: Forward) -> None:
        if forward.batch != len(self.ids):
            raise ValueError(f"the batch has {forward.batch} sequences, but the replayed ids have {len(self.ids)}")

    def hooks(self, block: Block) -> list[RemovableHandle]:
        active: list[tuple[Forward, _GivenTopK]] = []

        def before_router(*_: object) -> None:
            if (forward := self.current()) is not None:
                ids = self.ids[:, forward.start : forward.start + forward.length, block.number]
                ids = torch.nn.functional.pad(ids, (0, 0, 0, forward.length - ids.shape[1]), value=-1)
                active.append((forward, _GivenTopK(ids, block.num_experts).__enter__()))

        def stop(*_: object) -> None:
            while active:
                active.pop()[1].__exit__(None, None, None)

        def before_experts(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            for forward, mode in active[:]:
                stop()
                ids = chosen_ids(block, forward, args, kwargs)
                if ids.shape != mode.ids.shape:
                    raise ValueError(
                        f"{block.name} chooses {ids.shape[2]} experts, but the ids have {mode.ids.shape[2]}"
                    )
                if (
                    mode.calls != 1
                    and ((ids != (given := mode.ids.to(ids.device))) & (given >= 0) & (ids < block.num_experts)).any()
                ):
                    raise NotImplementedError(f"the router of {block.name} is no plain top-k, so it cannot replay")

        return [
            block.module.register_forward_pre_hook(before_router),
            block.experts.register_forward_pre_hook(before_experts, with_kwargs=True, prepend=True),
            block.module.register_forward_hook(stop, always_call=True),
        ]


class _GivenTopK(TorchFunctionMode):
    """Families weight their choices in many ways, but nearly all choose by one `topk`. So only its answer changes."""

    def __init__(self, ids: Tensor, num_experts: int) -> None:
        super().__init__()
        self.ids, self.num_experts, self.calls = ids, num_experts, 0
        self._masked: tuple[Tensor, Tensor] | None = None

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function in (torch.masked_fill, Tensor.masked_fill):
            self._masked = result, args[0]
        if function not in (torch.topk, Tensor.topk):
            return result
        scores, own = args[0] if args else (kwargs or {})["input"], result.indices
        if (scores.shape[-1], own.shape[-1], own.numel()) != (self.num_experts, self.ids.shape[2], self.ids.numel()):
            return result  # This is a choice among groups.
        # A given expert may be in a group that is closed now.
        if self._masked is not None and scores is self._masked[0]:
            scores = self._masked[1]
        self.calls += 1
        chosen = _filled(self.ids.to(own.device).reshape(own.shape), own, result.values)
        return type(result)((scores.gather(-1, chosen), chosen))


def _filled(given: Tensor, own: Tensor, own_scores: Tensor) -> Tensor:
    """`given`, with each -1 replaced by the best of the router's `own` choices that the row does not have yet."""
    is_open = given < 0
    is_taken = (own[..., :, None] == given[..., None, :]).any(-1)
    by_score = own_scores.argsort(dim=-1, descending=True, stable=True)
    free_first = is_taken.gather(-1, by_score).byte().argsort(dim=-1, stable=True)
    candidates = own.gather(-1, by_score.gather(-1, free_first))
    filled = torch.where(is_open, candidates.gather(-1, (is_open.cumsum(-1) - 1).clamp(min=0)), given)
    return torch.where(is_open.all(-1, keepdim=True), own, filled)  # The router's own order keeps its sum's rounding.
