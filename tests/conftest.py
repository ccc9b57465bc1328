import contextlib
import dataclasses
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(max(torch.get_num_threads() // int(workers), 1))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("triton") or (getattr(item, "callspec", None) and "triton" in item.callspec.id):
        pytest.importorskip("triton")


def pytest_sessionstart():
    """The interpreter spends a fifth of its time on overflow checks, whose result it then ignores."""
    with contextlib.suppress(ImportError):
        from triton.runtime.interpreter import interpreter_builder as builder

        builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    return request.param


@pytest.fixture(params=["all_to_all", "static", "peer_memory"])
def kind(request):
    from transports import KINDS

    if request.param == "peer_memory":
        pytest.importorskip("triton")
    return KINDS[request.param]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def poisoned_memory():
    """Fresh tensors hold NaN or the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
