"""`launch` remembers which compiled kernel Triton chose, so it must tell apart all arguments that Triton does."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.backends.nvidia.driver import CudaLauncher  # noqa: E402
from triton.compiler import make_backend  # noqa: E402
from triton.experimental.gluon import language as gl  # noqa: E402
from triton.runtime.jit import JITFunction, create_function_from_signature  # noqa: E402

from ep_moe.kernels.triton_ops import blocks, runtime  # noqa: E402

TARGETS = {"nvidia": GPUTarget("cuda", 90, 32), "amd": GPUTarget("hip", "gfx942", 64)}
GPU = torch.device("cuda:0")
STREAM = 77


@pytest.fixture
def on_a_gpu(monkeypatch):
    driver = SimpleNamespace(active=SimpleNamespace(get_current_stream=lambda index: STREAM))
    monkeypatch.setattr(triton.runtime, "driver", driver)
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    monkeypatch.setattr(runtime, "_launchers", {})
    monkeypatch.setattr(runtime, "hardware", lambda device: runtime.Hardware(1, (9, 0)))
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())


def one_of_each(value, CONSTANT: triton.language.constexpr):
    pass


def kernel_that_gives(launcher, dispatches=None):
    def dispatch(*args, **options):
        if dispatches is not None:
            dispatches.append(args)
        return SimpleNamespace(run=launcher, function="function", packed_metadata="metadata")

    return SimpleNamespace(fn=one_of_each, params=JITFunction(one_of_each).params, run=dispatch)


def arguments(with_descriptors):
    yield None
    for edge, step in itertools.product([-(2**31), 0, 2**31, 2**63], [-16, -1, 0, 1, 16]):
        yield edge + step
    for dtype in (torch.bfloat16, torch.float16, torch.int32):
        for size in (64, 2**31 - 4, 2**31 + 64):  # never touched, so they take no memory
            tensor = torch.empty(size // dtype.itemsize, dtype=dtype)
            yield from (tensor, tensor[1:], tensor[8:12])
    if with_descriptors:
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
        from triton.tools.ragged_tma import create_ragged_descriptor

        for dtype, box in itertools.product([torch.bfloat16, torch.float16], [[64, 64], [32, 64]]):
            base = torch.empty(64, 64, dtype=dtype)
            yield blocks.Descriptor(base, base.shape, base.stride(), box)
            yield create_ragged_descriptor(base, box)
            for swizzle in (64, 128):
                yield TensorDescriptor(base, base.shape, base.stride(), box, gl.NVMMASharedLayout(swizzle, 16, 2))


@pytest.mark.usefixtures("on_a_gpu")
@pytest.mark.parametrize("vendor", TARGETS)
def test_each_launch_runs_the_kernel_that_triton_would_choose(vendor, monkeypatch):
    """Triton's own binder makes each key. A compiled kernel is only a record of the key that it was made for."""
    function = JITFunction(one_of_each)
    binder = create_function_from_signature(function.signature, function.params, make_backend(TARGETS[vendor]))
    ran = []
    dispatches = []

    def tritons_key(*args, num_warps=4, **_):
        knobs = triton.knobs.runtime.debug, triton.knobs.compilation.instrumentation_mode
        return str(binder(*args)[1]), num_warps, knobs

    def dispatch(*args, **options):
        key = tritons_key(*args, **options)
        dispatches.append(key)
        ran.append(key)
        return SimpleNamespace(run=lambda *_: ran.append(key), function=0, packed_metadata=())

    kernel = SimpleNamespace(fn=one_of_each, params=function.params, run=dispatch)
    monkeypatch.setattr(runtime, "hardware", lambda device: runtime.Hardware(1, (0, 0) if vendor == "amd" else (9, 0)))
    monkeypatch.setattr(torch.version, "hip", "7.0" if vendor == "amd" else None)

    values = list(arguments(with_descriptors=vendor == "nvidia"))
    for debug, mode in [(False, ""), (True, ""), (False, "consan")]:
        monkeypatch.setattr(triton.knobs.runtime, "debug", debug)
        monkeypatch.setattr(triton.knobs.compilation, "instrumentation_mode", mode)
        for value, constant, options in itertools.product(values * 2, [1, 2], [{}, dict(num_warps=8)]):
            runtime.launch(kernel, GPU, (1,), value, constant, **options)
            assert ran.pop() == tritons_key(value, constant, **options)
    assert len(dispatches) == len(set(dispatches))


def nvidia_launcher(calls, scratch=0):
    """Triton's own launcher, with a record in place of its C function. Building one would need a GPU's driver."""
    launcher = CudaLauncher.__new__(CudaLauncher)
    vars(launcher).update(
        launch=lambda *args: calls.append(args),
        num_ctas=1,
        global_scratch_size=scratch,
        global_scratch_align=1,
        profile_scratch_size=0,
        profile_scratch_align=1,
        launch_cooperative_grid=False,
        launch_pdl=True,
        gsan_enabled=False,
        arg_annotations=["annotations"],
        kernel_signature=b"signature",
    )
    return launcher


@pytest.mark.usefixtures("on_a_gpu")
def test_a_remembered_launch_skips_tritons_launcher_and_passes_what_it_would():
    calls = []
    launcher = nvidia_launcher(calls)
    kernel = kernel_that_gives(launcher)
    for _ in range(2):
        runtime.launch(kernel, GPU, (5, 6), 32, "constant")
    launcher(5, 6, 1, STREAM, "function", "metadata", None, None, None, 32, "constant")
    ours, tritons = calls
    assert ours == tritons
    assert [known.run for known in runtime._launchers.values()] == [launcher.launch]


class CountingLauncher:
    """Stands for a later release whose launcher passes something new each time."""

    global_scratch_size = profile_scratch_size = 0

    def __init__(self):
        self.launch = print
        self.counter = itertools.count()

    def __call__(self, x, y, z, stream, *rest):
        self.launch(x, y, z, stream, next(self.counter), *rest)


@pytest.mark.usefixtures("on_a_gpu")
@pytest.mark.parametrize("launcher", [nvidia_launcher([], scratch=128), CountingLauncher()], ids=["scratch", "state"])
def test_a_launcher_that_does_more_than_forward_is_not_skipped(launcher):
    runtime.launch(kernel_that_gives(launcher), GPU, (1,), 32, "constant")
    assert [known.run for known in runtime._launchers.values()] == [launcher]


@pytest.mark.usefixtures("on_a_gpu")
def test_a_profiler_sees_every_launch():
    dispatches = []
    kernel = kernel_that_gives(nvidia_launcher([]), dispatches)
    runtime.launch(kernel, GPU, (1,), 32, "constant")
    triton.knobs.runtime.launch_enter_hook.add(print)
    try:
        for _ in range(2):
            runtime.launch(kernel, GPU, (1,), 32, "constant")
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(print)
    runtime.launch(kernel, GPU, (1,), 32, "constant")
    assert len(dispatches) == 3
