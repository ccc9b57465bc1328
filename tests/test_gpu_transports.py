"""`StaticAllToAll` over real NCCL, and `PeerMemory` on real symmetric memory."""

import pytest
from processes import PROGRAMS, succeeded, torchrun

pytestmark = pytest.mark.gpu
kinds = pytest.mark.parametrize("kind", ["static", "peer_memory"])
PROGRAM = PROGRAMS / "gpu_transports.py"


@kinds
@pytest.mark.parametrize(
    ("ranks", "checks"),
    [
        (4, "no_sync graph conformance rebalanced_graph"),
        (2, "no_sync graph overlap conformance compiled"),
        (2, "graph_trees"),
        (2, "rebalanced_graph rebalanced_training"),
        (2, "endurance"),
        (4, "endurance"),
    ],
)
def test_on_real_ranks(kind, ranks, checks):
    output = succeeded(torchrun(ranks, PROGRAM, kind, *checks.split()))
    assert output.count(" passed ") == ranks * len(checks.split())


def test_rebalancing_over_exact_all_to_alls():
    assert succeeded(torchrun(4, PROGRAM, "all_to_all", "rebalanced_training")).count(" passed ") == 4


@kinds
@pytest.mark.parametrize(
    ("fault", "messages"),
    [
        ("limit", ["129 tokens exceed the transport's max_tokens of 128", "rank 1 refused the call"]),
        ("width", ["rank 1 disagrees on hidden_size"]),
        ("id", ["an expert id is outside"]),
        ("absent", ["rank 1 did not arrive within the timeout"]),
    ],
)
def test_a_fault_ends_the_ranks_and_names_the_cause(kind, fault, messages):
    if (kind, fault) == ("static", "absent"):
        pytest.skip("that is NCCL's own timeout")
    result = torchrun(2, PROGRAM, kind, f"fault:{fault}", timeout=200)
    assert result.returncode != 0
    assert all(text in result.stdout + result.stderr for text in messages), result
