"""The default transport: exact-size all-to-alls over NCCL or gloo, for one host sync a forward.

A token travels once to each rank that holds any of its experts. Beside the rows go records, one for each
assignment and sorted by expert, that name a slot among those rows and carry its routing weight.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from ep_moe.kernels.checks import check_ids, invalid_ids
from ep_moe.kernels.permutation import generate_permute_indices
from ep_moe.kernels.types import Grouping, accumulator_dtype
from ep_moe.transport.base import Delivery, Transport
from ep_moe.transport.handshake import Agreement, Signature, Splits, agree, constant


class _Plan(NamedTuple):
    ops: ModuleType
    exchange: Callable[[Tensor, Splits], Tensor]
    agreement: Agreement
    positions: Tensor  # [T, K] where each token sits in the rows sent, once for each destination; otherwise -1

    def send(self, x: Tensor) -> Tensor:
        splits = self.agreement.rows
        return self.exchange(self.ops.spread_rows(x, self.positions, sum(splits.send)), splits)

    def bring_back(self, rows: Tensor) -> Tensor:
        return self.ops.sum_rows(self.exchange(rows, self.agreement.rows.reversed()), self.positions)


class AllToAll(Transport):
    """Expert parallelism over `group`, where rank r holds the r-th contiguous block of experts.

    If the ranks do not divide `num_experts`, the first ones hold one more. `local_experts` is this rank's block,
    and `traffic` counts what it has sent.
    """

    def __init__(self, num_experts: int, group: ProcessGroup) -> None:
        super().__init__(num_experts, group)
        blocks = [self.experts_on(rank) for rank in range(group.size())]
        # Each table maps -1 to "none" through one more entry at the end of what is indexed.
        self._rank_of_expert = (*(rank for rank, block in enumerate(blocks) for _ in block), -1)
        self._experts_by_rank = tuple(e for block in blocks for e in [*block, -1][: len(blocks[0])])

    def dispatch(self, ops: ModuleType, x: Tensor, ids: Tensor, weights: Tensor, needs_backward: bool) -> Delivery:
        ranks, top_k = self.group.size(), ids.shape[1]
        invalid = invalid_ids(ids, self.num_experts)
        valid_ids = ids.masked_fill(invalid, -1)
        by_expert = ops.group_by_key(valid_ids, self.num_experts)
        by_rank, remote_slots = _one_row_per_destination(
            ops, constant(self._rank_of_expert, x.device)[valid_ids], ranks
        )
        counts = pad(by_expert.offsets.diff(), (0, 1))[constant(self._experts_by_rank, x.device)].view(ranks, -1)

        gradients = [needs_backward and tensor.requires_grad for tensor in (x, weights)]
        signature = Signature(self.num_experts, x.shape[1], top_k, x.dtype, gradients[0], gradients[1], needs_backward)
        agreement = agree(
            self.group,
            signature,
            by_rank.offsets.diff(),
            counts,
            invalid.any(),
            lambda: check_ids(ids, self.num_experts),
        )
        self.traffic.assignments += sum(agreement.records.send)
        self.traffic.rows += sum(agreement.rows.send)

        plan = _Plan(ops, self.exchange, agreement, by_rank.positions)
        sent_slots = by_expert.slots[: sum(agreement.records.send)]
        rows, weights, slots = _Dispatch.apply(
            x, weights.to(accumulator_dtype(x.dtype)), plan, sent_slots, remote_slots
        )
        local = len(self.local_experts)
        order, _, ends = generate_permute_indices(
            agreement.counts[:, :local], local, ranks, len(slots), alignment=1, pad_empty=False, backend=ops.NAME
        )
        return Delivery(rows, weights, Grouping.from_slots(slots[order], pad(ends, (1, 0)), len(rows), top_k), plan)

    def combine(self, rows: Tensor, plan: _Plan) -> Tensor:
        return _Combine.apply(rows, plan)

    def exchange(self, items: Tensor, splits: Splits) -> Tensor:
        """The all-to-all that every row and record passes through."""
        received = items.new_empty(sum(splits.receive), items.shape[1])
        dist.all_to_all_single(received, items.contiguous(), splits.receive, splits.send, group=self.group)
        self.traffic.bytes += (len(items) - splits.send[self.group.rank()]) * items.shape[1] * items.itemsize
        return received


def _one_row_per_destination(ops: ModuleType, destinations: Tensor, ranks: int) -> tuple[Grouping, Tensor]:
    """Group tokens by the ranks in `destinations [T, K]`, and renumber each slot within the rows its rank gets."""
    top_k = destinations.shape[1]
    k = torch.arange(top_k, dtype=torch.int32, device=destinations.device)
    first_alike = (destinations[:, :, None] == destinations[:, None, :]).byte().argmax(2)
    by_rank = ops.group_by_key(destinations.masked_fill(first_alike != k, -1), ranks)
    row = by_rank.positions.gather(1, first_alike) - by_rank.offsets[destinations]
    return by_rank, row * top_k + k


class _Dispatch(torch.autograd.Function):
    """Returns the rows received, their weights `[R, K]`, and the slot of each record in order of arrival."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, plan: _Plan, sent_slots: Tensor, remote_slots: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, agreement, top_k = plan.send(x), plan.agreement, weights.shape[1]
        weight_bits = weights.contiguous().view(-1, 1).view(torch.int32)
        records = plan.exchange(
            torch.cat([weight_bits, remote_slots.view(-1, 1)], dim=1)[sent_slots], agreement.records
        )
        first_row = agreement.rows_from.cumsum(0, dtype=torch.int32) - agreement.rows_from
        slots = records[:, -1] + top_k * first_row.repeat_interleave(agreement.counts.sum(1), output_size=len(records))
        received_weights = weights.new_zeros(len(rows), top_k)
        received_weights.view(-1, 1).view(torch.int32)[slots] = records[:, :-1]
        ctx.plan, ctx.sent_slots, ctx.slots = plan, sent_slots, slots
        needed = ctx.needs_input_grad
        ctx.mark_non_differentiable(*(out for i, out in enumerate((rows, received_weights)) if not needed[i]))
        return rows, received_weights, slots

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_rows: Tensor, grad_received: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        plan, grad_weights = ctx.plan, None
        grad_x = plan.bring_back(grad_rows) if ctx.needs_input_grad[0] else None
        if ctx.needs_input_grad[1]:
            returned = plan.exchange(grad_received.reshape(-1, 1)[ctx.slots], plan.agreement.records.reversed())
            grad_weights = returned.new_zeros(plan.positions.shape)
            grad_weights.view(-1, 1)[ctx.sent_slots] = returned
        return grad_x, grad_weights, None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, plan: _Plan) -> Tensor:
        ctx.plan = plan
        return plan.bring_back(rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.plan.send(grad), None
