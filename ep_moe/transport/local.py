"""The transport of a device that holds all the experts. It only sorts and sums."""

import functools

from torch import Tensor

from ep_moe.distributed.pending import Pending, Ready
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import Grouping, UnreducedRows
from ep_moe.layout.placement import Placement
from ep_moe.layout.slots import Slots
from ep_moe.transport.base import Plan, Transport
from ep_moe.transport.handshake import Signature


class LocalTransport(Transport):
    """It has no group. Rows and routing weights arrive as the very tensors that were passed."""

    def __init__(self, num_experts: int) -> None:
        self.num_experts, self.max_tokens, self.chunks, self.fp8 = num_experts, None, 1, False
        self.most_waves = 1
        self.slots = Slots(Placement.contiguous(max(num_experts, 1), 1), rank=0, movable=False)

    def plan(self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature | None) -> Plan:
        return Plan(ops.group_by_key(ids, self.num_experts), weights, ())

    def dispatch(self, ops: Kernels, plan: Plan, rows: Tensor, keep: bool) -> Pending[Tensor]:
        return Ready(rows)

    def combine(self, ops: Kernels, plan: Plan, terms: UnreducedRows) -> Pending[Tensor]:
        return Ready(ops.sum_rows(*terms))

    def combine_reduced(self, ops: Kernels, plan: Plan, rows: Tensor) -> Pending[Tensor]:
        return Ready(rows)

    def empty_plan(self, ids: Tensor, weights: Tensor) -> Plan:
        tokens, top_k = ids.shape
        return Plan(Grouping.empty(ids, tokens * top_k, tokens, top_k, self.num_experts), weights, ())


local_transport = functools.cache(LocalTransport)
