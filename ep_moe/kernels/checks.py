"""Checks on values that may live on a GPU."""

import torch
from torch import Tensor


def require(condition: Tensor, message: str) -> None:
    """Raise ValueError unless `condition` holds everywhere. On a GPU, assert on the device, with no host sync."""
    if condition.is_cuda:
        torch.ops.aten._assert_async.msg(condition.all(), f"ep_moe: {message}")
    elif not condition.all():
        raise ValueError(message)


def invalid_ids(ids: Tensor, num_experts: int) -> Tensor:
    return (ids < -1) | (ids >= num_experts)


def first_bad_id(ids: Tensor, num_experts: int) -> ValueError | None:
    """The error for the first id that names no expert. Syncs with the host."""
    found = invalid_ids(ids, num_experts).nonzero()
    if not len(found):
        return None
    token, k = found[0].tolist()
    return ValueError(f"ids[{token}, {k}] is {int(ids[token, k])}, but there are {num_experts} experts (-1 means none)")


def check_ids(ids: Tensor, num_experts: int) -> None:
    error = first_bad_id(ids, num_experts)
    if error is not None:
        raise error
