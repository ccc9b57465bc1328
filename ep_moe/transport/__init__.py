"""Carrying tokens to the ranks that hold their experts, and the results back.

The names below are for writing a transport of your own, which `ep_moe.testing.check_transport` can then check.
"""

from ep_moe.distributed.pending import Pending
from ep_moe.kernels.types import Grouping, UnreducedRows
from ep_moe.transport.base import Plan, Transport
from ep_moe.transport.header import Signature

__all__ = ["Grouping", "Pending", "Plan", "Signature", "Transport", "UnreducedRows"]
