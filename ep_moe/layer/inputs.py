"""The door of `MoE`: checking its inputs, and flattening them to one row a token."""

import torch
from torch import Tensor

from ep_moe.config import MoEConfig, require_kind


def flat_inputs(
    config: MoEConfig, x: Tensor, mask: Tensor | None, ids: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`x [T, H]` with zeros on padding, a boolean `mask [T]`, and int64 `ids [T, K]`."""
    require_kind("x", x, Tensor)
    if x.shape[-1:] != (config.hidden_size,):
        raise ValueError(f"x must be [..., {config.hidden_size}], not {tuple(x.shape)}")
    if mask is not None:
        _require_beside(x, "mask", mask, x.shape[:-1])
        mask = mask.bool().flatten().contiguous()
    if ids is not None:
        _require_beside(x, "ids", ids, (*x.shape[:-1], config.top_k))
        if ids.dtype == torch.bool:
            raise TypeError("ids must be integers, not torch.bool")
        ids = ids.long().reshape(-1, config.top_k).contiguous()
    return without_padding(x.reshape(-1, config.hidden_size), mask), mask, ids


def without_padding(rows: Tensor, mask: Tensor | None) -> Tensor:
    """A selection and not a product, so that no NaN gets through, forward or backward."""
    return rows if mask is None else rows.where(mask[:, None], 0)


def _require_beside(x: Tensor, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    require_kind(name, tensor, Tensor)
    if tensor.shape != shape:
        raise ValueError(f"{name} must be {tuple(shape)} for x {tuple(x.shape)}, not {tuple(tensor.shape)}")
    if tensor.is_floating_point():  # an additive attention mask is 0 on the tokens, so it would mean the opposite
        raise TypeError(f"{name} must not be floating point, but is {tensor.dtype}")
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device}, but x is on {x.device}")
