"""The transport of a device that holds all the experts. It only sorts and sums."""

import functools

import torch
from torch import Tensor

from ep_moe.distributed.pending import Pending, Ready
from ep_moe.kernels import Kernels
from ep_moe.kernels.types import Grouping, UnreducedRows
from ep_moe.layout.expert_layout import ExpertLayout
from ep_moe.transport.base import Plan, Transport
from ep_moe.transport.handshake import Handshake
from ep_moe.transport.header import Signature

LocalPlan = Plan[tuple[()]]


class _NoHandshake(Handshake):
    """One device has no other rank to tell of an error."""

    def __init__(self) -> None:
        pass

    def share_error(self, error: Exception, device: torch.device) -> None:
        pass

    def abandon(self, error: BaseException) -> None:
        pass


class LocalTransport(Transport):
    """It has no group, and only the pipeline sees it. Everywhere else, one device is a transport of None."""

    moves_rows = False

    def __init__(self, num_experts: int) -> None:
        self.num_experts = num_experts
        self.max_tokens = None
        self.chunks = 1
        self.fp8 = False
        self.waves = 1
        self.borrow = False
        self.most_waves = 1
        self.layout = ExpertLayout(max(num_experts, 1))  # A rank may hold no expert, but a placement needs one.
        self.slots = self.layout.slots
        self.handshake = _NoHandshake()

    def check(self, ids: Tensor, invariant: bool) -> None:
        """It has room for any call."""

    def plan(self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature) -> LocalPlan:
        return Plan(ops.group_by_key(ids, self.num_experts), weights, ())

    def dispatch(self, ops: Kernels, plan: LocalPlan, rows: Tensor, keep: bool) -> Pending[Tensor]:
        return Ready(rows)

    def combine(self, ops: Kernels, plan: LocalPlan, outputs: UnreducedRows) -> Pending[Tensor]:
        return Ready(ops.sum_rows(*outputs))

    def combine_reduced(self, ops: Kernels, plan: LocalPlan, rows: Tensor) -> Pending[Tensor]:
        return Ready(rows)

    def empty_plan(self, ids: Tensor, weights: Tensor) -> LocalPlan:
        tokens, top_k = ids.shape
        return Plan(Grouping.empty(ids, tokens * top_k, tokens, top_k, self.num_experts), weights, ())


local_transport = functools.cache(LocalTransport)
