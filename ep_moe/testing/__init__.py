"""Testing your own code at several ranks, with no GPU."""

from ep_moe.testing.conformance import check_transport
from ep_moe.testing.decorator import on_ranks

__all__ = ["check_transport", "on_ranks"]
