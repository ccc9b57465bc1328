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
    def hooks(self, block: Block) -> list[RemovableHandle]:
        def drop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
            forward = self.current()
            if forward is None or not isinstance(mask := forward.attention_mask, Tensor) or mask.dim() != 2:
                return None
            ids = chosen_ids(block, forward, args, kwargs)
            is_padding = mask[:, forward.start : forward.start + forward.length, None].to(ids.device) == 0
            ids = ids.masked_fill(is_padding, block.num_experts).flatten(0, 1)  # To transformers, that is no expert.
            return ((args[0], ids, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | dict(top_k_index=ids))

        return [block.experts.register_forward_pre_hook(drop, with_kwargs=True, prepend=True)]
