"""The default transport of a group of one rank. Nothing travels, so the experts run as they do on one device."""

import dataclasses

from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.config import TransportConfig
from ep_moe.kernels import Kernels
from ep_moe.transport.base import Transport
from ep_moe.transport.header import Signature
from ep_moe.transport.local import LocalPlan, LocalTransport
from ep_moe.transport.traffic import Traffic


def has_nothing_to_do(config: TransportConfig) -> bool:
    """Whether a transport with these settings would leave a lone rank's rows as they are."""
    return config.chunks == 1 and not config.fp8 and config.waves in ("auto", 1)


class LoneRank(LocalTransport):
    """Unlike one device, it has a group, and counts its traffic. It never syncs with the host."""

    def __init__(self, num_experts: int, group: ProcessGroup) -> None:
        Transport.__init__(self, num_experts, group, borrow=False)

    @property
    def traffic(self) -> Traffic:
        total = self.counter.total()
        return dataclasses.replace(total, assignments=total.computed)

    def plan(self, ops: Kernels, ids: Tensor, weights: Tensor, signature: Signature) -> LocalPlan:
        plan = super().plan(ops, ids, weights, signature)
        self.counter.on_host.rows += ids.shape[0]
        self.counter.add_computed(plan.grouping.offsets[-1])
        return plan
