"""Expert parallelism as DeepSpeed and torchtitan do it, to compare with: a row for each assignment, and no overlap."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.activation import FusedActivation, SwiGLU
from ep_moe.operators.permutation import generate_permute_indices

_ALIGNMENT = 8


def usual_recipe(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    ids: Tensor,
    weights: Tensor,
    group: ProcessGroup,
    activation: FusedActivation = SwiGLU(),
) -> Tensor:
    """Sort, exchange counts and rows, permute, `grouped_mm`, and back again. Every rank has as many experts."""
    local, ranks, by_expert = len(w2), group.size(), ids.flatten().argsort(stable=True)
    counts = ids.flatten().float().histc(local * ranks, 0, local * ranks).int()
    dist.all_to_all_single(arriving := torch.empty_like(counts), counts, group=group)
    send, receive = torch.stack([counts, arriving]).view(2, ranks, local).sum(2).tolist()
    rows = _AllToAll.apply(x[by_expert // ids.shape[1]], send, receive, group)
    order, _, ends = generate_permute_indices(arriving, local, ranks, len(rows) + _ALIGNMENT * local, _ALIGNMENT)
    rows = torch.cat([rows, rows.new_zeros(1, x.shape[1])])  # The padding's -1 picks this row.
    parts = torch._grouped_mm(rows[order], w13.mT, offs=ends).chunk(activation.parts, dim=1)
    # Those frameworks compute a plain SwiGLU in two kernels.
    act = torch.nn.functional.silu(parts[0]) * parts[1] if activation == SwiGLU() else activation(*parts)
    results = torch.empty_like(rows)
    results[order] = torch._grouped_mm(act, w2.mT, offs=ends)
    returned = _AllToAll.apply(results[:-1], receive, send, group)
    by_token = torch.empty_like(returned)
    by_token[by_expert] = returned
    return (weights.to(x.dtype).unsqueeze(1) @ by_token.unflatten(0, ids.shape)).squeeze(1)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, send: list[int], receive: list[int], group: ProcessGroup) -> Tensor:
        ctx.adjoint, received = (receive, send, group), rows.new_empty(sum(receive), rows.shape[1])
        dist.all_to_all_single(received, rows.contiguous(), receive, send, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(grad, *ctx.adjoint), None, None, None
