import contextlib
import os
import re

import haste
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # fewer page faults when a model loads
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def pytest_configure(config):
    """launch/test.sh leaves out the slow tests, unless its caller has selected tests."""
    option = config.option
    # pytest gives the same empty string for `-m ''`, which selects all tests, as for no -m at all.
    has_marker_option = option.markexpr or "-m" in config.invocation_params.args
    has_selection = has_marker_option or option.file_or_dir or option.keyword or getattr(option, "lf", False)
    if os.environ.get("EP_MOE_QUICK_BY_DEFAULT") and not has_selection:
        option.markexpr = "not slow"


def is_slow_by_rule(item):
    if item.get_closest_marker("download"):
        return True
    marker = item.get_closest_marker("slow_unless")
    return marker is not None and not re.search(marker.args[0], item.callspec.id)


@pytest.hookimpl(tryfirst=True)  # The marks must be there before -m reads them.
def pytest_collection_modifyitems(items):
    for item in filter(is_slow_by_rule, items):
        item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("triton") or (getattr(item, "callspec", None) and "triton" in item.callspec.id):
        pytest.importorskip("triton")


def pytest_sessionstart():
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        haste.share_the_cores(int(worker.removeprefix("gw")), int(os.environ["PYTEST_XDIST_WORKER_COUNT"]))
        haste.collect_garbage_less_often()
    with contextlib.suppress(ImportError, AttributeError):  # no Triton, or one with other internals
        haste.trim_the_interpreter()


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    return request.param


@pytest.fixture(params=["all_to_all", "streamed", "static", "peer_memory"])
def kind(request):
    from transports import KINDS

    if request.param == "peer_memory":
        pytest.importorskip("triton")
    return KINDS[request.param]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_hopper_kernel_is_lost(monkeypatch):
    """A fallback would let a broken kernel pass its tests."""

    def reraise(kernels, error):
        raise error

    for module in ("ep_moe.kernels", "ep_moe.kernels.fallback"):
        monkeypatch.setattr(f"{module}.report_loss", reraise)


@pytest.fixture
def poisoned_memory():
    """Fresh tensors hold NaN or the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
