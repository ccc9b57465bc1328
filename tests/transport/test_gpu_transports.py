"""The all-to-alls over real NCCL, and `PeerMemory` on real symmetric memory."""

import pytest
from processes import PROGRAMS, on_nodes, python, succeeded, torchrun

pytestmark = pytest.mark.gpu
kinds = pytest.mark.parametrize("kind", ["static", "peer_memory"])
PROGRAM = PROGRAMS / "gpu_transports.py"


@kinds
@pytest.mark.parametrize(
    ("ranks", "checks"),
    [
        (4, "waves no_sync graph conformance rebalanced_graph"),
        (2, "waves no_sync graph overlap conformance compiled invariance"),
        (2, "graph_trees"),
        (2, "rebalanced_graph rebalanced_training"),
        (2, "endurance"),
        (4, "endurance"),
    ],
)
def test_on_real_ranks(kind, ranks, checks):
    output = succeeded(torchrun(ranks, PROGRAM, kind, *checks.split()))
    assert output.count(" passed ") == ranks * len(checks.split())


@pytest.mark.parametrize(
    ("ranks", "check"), [(2, "waves"), (2, "invariance"), (4, "waves"), (4, "rebalanced_training")]
)
def test_exact_all_to_alls(ranks, check):
    assert succeeded(torchrun(ranks, PROGRAM, "all_to_all", check)).count(" passed ") == ranks


@pytest.mark.parametrize(
    ("kind", "checks"),
    [("all_to_all", "public_calls two_backends"), ("static", "public_calls"), ("peer_memory", "growing_buffers")],
)
def test_what_one_transport_asks_of_torch(kind, checks):
    output = succeeded(torchrun(2, PROGRAM, kind, *checks.split()))
    assert output.count(" passed ") == 2 * len(checks.split())


@pytest.mark.parametrize(
    ("ranks", "checks"),
    [
        (2, "nccls_bits bad_input two_streams one_sync quick_trial"),
        (2, "nccls_bits:fp8 nccls_bits:invariant nccls_bits:lora norm_after_each_expert"),
        (2, "conformance compiled"),
        (4, "nccls_bits rebalanced_training"),
    ],
)
def test_the_default_streams_through_peer_memory(ranks, checks):
    output = succeeded(torchrun(ranks, PROGRAM, "auto", *checks.split()))
    assert output.count(" passed ") == ranks * len(checks.split())


@pytest.mark.parametrize("kind", ["auto", "all_to_all", "static", "peer_memory"])
def test_borrowing(kind):
    checks = "borrowing", "borrowing:lora", "borrowing:fp8"
    assert succeeded(torchrun(2, PROGRAM, kind, *checks)).count(" passed ") == 2 * len(checks)


def test_eight_eager_ranks_at_the_same_time():
    output = succeeded(python(PROGRAMS / "concurrent_eager_ranks.py", CUDA_DEVICE_MAX_CONNECTIONS="32"))
    assert "2000 steps were right" in output


def test_two_nodes_of_two_ranks():
    checks = "two_nodes", "waves", "one_sync", "conformance", "invariance"
    assert "".join(map(succeeded, on_nodes([2, 2], PROGRAM, "two_level", *checks))).count(" passed ") == 4 * len(checks)


def test_eight_ranks_at_the_same_time():
    output = succeeded(python(PROGRAMS / "concurrent_ranks.py", CUDA_DEVICE_MAX_CONNECTIONS="32"))
    assert output.count("2000 replays were right") == 2


@kinds
@pytest.mark.parametrize(
    ("fault", "messages"),
    [
        ("limit", ["129 tokens exceed the transport's max_tokens of 128", "rank 1 refused the call"]),
        ("width", ["rank 1 disagrees on hidden_size"]),
        ("id", ["an expert id is outside"]),
        ("imbalance", ["rank 0 got more than the 384 assignments that max_imbalance=1.5"]),
        ("absent", ["rank 1 did not arrive within the timeout"]),
    ],
)
def test_a_fault_ends_the_ranks_and_names_the_cause(kind, fault, messages):
    if (kind, fault) == ("static", "absent"):
        pytest.skip("that is NCCL's own timeout")
    result = torchrun(2, PROGRAM, kind, f"fault:{fault}", timeout=200)
    assert result.returncode != 0
    assert all(text in result.stdout + result.stderr for text in messages), result
