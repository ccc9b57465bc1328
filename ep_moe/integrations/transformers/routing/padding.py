"""Keeping a batch's padding away from the experts."""

from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ep_moe.integrations.transformers.routing.steering import Block, Steering, chosen_ids


def skip_padding(model: nn.Module) -> AbstractContextManager[None]:
    """Within it, the tokens that a two-dimensional `attention_mask` leaves out travel nowhere and get no expert.

    That changes only the padding's own outputs, so no loss may use those.
    """
    return _SkipPadding(model).applied()


class _SkipPadding(Steering):
    def skipped(self, block: Block, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
        """The chosen ids `[batch, length, K]`, and which of them to drop. None keeps all."""
        forward = self.current()
        if forward is None or not isinstance(mask := forward.attention_mask, Tensor) or mask.dim() != 2:
            return None
        ids = chosen_ids(block, forward, args, kwargs)
        return ids, mask[:, forward.start : forward.start + forward.length, None].to(ids.device) == 0

    def hooks(self, block: Block) -> list[RemovableHandle]:
        def drop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
            found = self.skipped(block, args, kwargs)
            if found is None:
                return None
            ids, is_dropped = found
            ids = ids.masked_fill(is_dropped, block.num_experts).flatten(0, 1)  # To transformers, that is no expert.
            return ((args[0], ids, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | dict(top_k_index=ids))

        return [block.experts.register_forward_pre_hook(drop, with_kwargs=True, prepend=True)]


class SkipPositions(_SkipPadding):
    """`skip_padding` for chosen positions. A forward that cannot skip them runs them."""

    def of(self, is_skipped: Tensor) -> AbstractContextManager[None]:
        """For one batch's forward and backward, given its `[batch, length]` booleans."""
        self._is_skipped = is_skipped.unsqueeze(-1)
        return self.applied()

    def skipped(self, block: Block, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
        try:
            forward = self.current()
            if forward is None or (forward.batch, forward.length, 1) != self._is_skipped.shape:
                return None
            return chosen_ids(block, forward, args, kwargs), self._is_skipped
        except NotImplementedError:
            return None
