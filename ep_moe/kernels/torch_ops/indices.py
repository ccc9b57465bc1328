"""Index tables."""

import torch
from torch import Tensor

from ep_moe.kernels.checks import invalid_ids, require
from ep_moe.kernels.types import Grouping


def group_by_key(keys: Tensor, num_groups: int, strict: bool = True) -> Grouping:
    """Stably sort the assignments of `keys [T, K]`, each in `[-1, num_groups)`. Those with -1 are left out.

    Any other key is an error, or unless `strict` is left out too.
    """
    invalid = invalid_ids(keys, num_groups)
    if strict:
        require(~invalid, "an expert id is outside [-1, number of experts)")
    flat = keys.masked_fill(invalid, -1).flatten()
    last_if_absent = torch.where(flat < 0, num_groups, flat)
    assignments = last_if_absent.argsort(stable=True)
    order = torch.arange(len(flat), device=keys.device)
    positions = torch.empty_like(order).scatter_(0, assignments, order)
    offsets = torch.bincount(last_if_absent + 1, minlength=num_groups + 2).cumsum(0)[:-1]
    return Grouping(assignments.int(), positions.masked_fill(flat < 0, -1).view(keys.shape).int(), offsets.int())


def group_presorted(tokens: Tensor, offsets: Tensor, num_tokens: int, top_k: int) -> Grouping:
    """The grouping of assignments that are sorted already. Each takes its token's first free `k`."""
    if offsets[0] < 0 or offsets[-1] > len(tokens) or (offsets.diff() < 0).any():
        raise ValueError("expert_offsets must not decrease, and must lie within sorted_tok_ids")
    first = int(offsets[0])
    end = int(offsets[-1])
    by_token, order = tokens[first:end].long().sort(stable=True)
    if ((by_token < 0) | (by_token >= num_tokens)).any():
        raise ValueError("a token id is outside hidden_states")
    k = torch.arange(end - first, device=tokens.device) - torch.searchsorted(by_token, by_token)
    if (k >= top_k).any():
        raise ValueError("a token has more than topk assignments")
    assignments = offsets.new_zeros(len(tokens))
    positions = offsets.new_full((num_tokens, top_k), -1)
    assignments[first + order] = (by_token * top_k + k).int()
    positions[by_token, k] = (first + order).int()
    return Grouping(assignments, positions, offsets)


def permute_indices(counts: Tensor, max_len: int, alignment: int, min_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """`generate_permute_indices` for `counts [ranks, experts]`, with no group smaller than `min_size`."""
    counts = counts.long()
    sizes = ((counts.sum(0) + alignment - 1) // alignment * alignment).clamp(min=min_size)
    ends = sizes.cumsum(0)
    if (counts < 0).any():
        raise ValueError(f"token counts must not be negative, but one is {int(counts.min())}")
    if sizes.sum() > max_len:
        raise ValueError(f"max_len is {max_len}, but the padded groups need {int(sizes.sum())} entries")
    runs = counts.flatten()
    sources = runs.cumsum(0) - runs
    targets = (ends - sizes + counts.cumsum(0) - counts).flatten()
    rows = torch.arange(int(runs.sum()), device=counts.device)
    indices = torch.full((max_len,), -1, dtype=torch.int32, device=counts.device)
    indices[rows + (targets - sources).repeat_interleave(runs)] = rows.int()
    return indices, sizes.int(), ends.int()
