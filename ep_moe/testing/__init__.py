"""Testing your own code at several ranks, with no GPU."""

from ep_moe.testing.conformance import MOST_TOKENS, check_transport
from ep_moe.testing.decorator import on_ranks

__all__ = ["MOST_TOKENS", "check_transport", "on_ranks"]
