"""`launch` remembers which compiled kernel Triton chose, so it must tell apart all arguments that Triton does."""

import contextlib
import itertools
import weakref
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.backends.nvidia.driver import CudaLauncher, wrap_handle_tensordesc  # noqa: E402
from triton.compiler import make_backend  # noqa: E402
from triton.experimental.gluon import language as gl  # noqa: E402
from triton.runtime.jit import JITFunction, create_function_from_signature  # noqa: E402

from ep_moe.kernels.triton_ops import blocks, internals, runtime, tensor_maps  # noqa: E402
from ep_moe.kernels.triton_ops.tensor_maps import Described, Geometry, with_descriptors  # noqa: E402

TARGETS = {"nvidia": GPUTarget("cuda", 90, 32), "amd": GPUTarget("hip", "gfx942", 64)}
GPU = torch.device("cuda:0")
STREAM = 77


@pytest.fixture
def on_a_gpu(monkeypatch):
    driver = SimpleNamespace(active=SimpleNamespace(get_current_stream=lambda index: STREAM))
    monkeypatch.setattr(triton.runtime, "driver", driver)
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    monkeypatch.setattr(runtime, "_launchers", {})
    monkeypatch.setattr(tensor_maps, "_tensor_maps", {})
    monkeypatch.setattr(internals, "_specializers", {})
    monkeypatch.setattr(runtime, "hardware", lambda device: runtime.Hardware(1, (9, 0)))
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())


def one_of_each(value, CONSTANT: triton.language.constexpr):
    pass


def kernel_that_gives(launcher, dispatches=None, function=one_of_each):
    def dispatch(*args, **options):
        if dispatches is not None:
            dispatches.append(args)
        return SimpleNamespace(run=launcher, function="function", packed_metadata="metadata")

    return SimpleNamespace(fn=function, params=JITFunction(function).params, run=dispatch)


def remembered_functions():
    return [launcher.run for launcher in runtime._launchers.values()]


def arguments(has_tma):
    yield None
    for edge, step in itertools.product([-(2**31), 0, 2**31, 2**63], [-16, -1, 0, 1, 16]):
        yield edge + step
    for dtype in (torch.bfloat16, torch.float16, torch.int32):
        for size in (64, 2**31 - 4, 2**31 + 64):  # never touched, so they take no memory
            tensor = torch.empty(size // dtype.itemsize, dtype=dtype)
            yield from (tensor, tensor[1:], tensor[8:12])
    if has_tma:
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

        for dtype, box in itertools.product([torch.bfloat16, torch.float16], [[64, 64], [32, 64]]):
            base = torch.empty(64, 64, dtype=dtype)
            yield Described(base, blocks.geometry(base.shape, base.stride(), tuple(box)))
            yield Described(base, blocks.geometry((1, *base.shape), (4096, *base.stride()), (1, *box)))
            for swizzle in (64, 128):
                layout = gl.NVMMASharedLayout(swizzle, 16, 2)
                yield Described(base, Geometry(TensorDescriptor, base.shape, base.stride(), box, layout))


@pytest.mark.usefixtures("on_a_gpu")
@pytest.mark.parametrize(("vendor", "unspecialized"), [("nvidia", []), ("nvidia", ["value"]), ("amd", [])])
def test_each_launch_runs_the_kernel_that_triton_would_choose(vendor, unspecialized, monkeypatch):
    """Triton's own binder makes each key. A compiled kernel is only a record of the key that it was made for."""
    function = JITFunction(one_of_each, do_not_specialize=unspecialized)
    binder = create_function_from_signature(function.signature, function.params, make_backend(TARGETS[vendor]))
    ran = []
    dispatches = []

    def tritons_key(*args, num_warps=4, **_):
        knobs = triton.knobs.runtime.debug, triton.knobs.compilation.instrumentation_mode
        return str(binder(*with_descriptors(args))[1]), num_warps, knobs

    def dispatch(*args, **options):
        key = tritons_key(*args, **options)
        dispatches.append(key)
        ran.append(key)
        return SimpleNamespace(run=lambda *_: ran.append(key), function=0, packed_metadata=())

    kernel = SimpleNamespace(fn=one_of_each, params=function.params, run=dispatch)
    monkeypatch.setattr(runtime, "hardware", lambda device: runtime.Hardware(1, (0, 0) if vendor == "amd" else (9, 0)))
    monkeypatch.setattr(torch.version, "hip", "7.0" if vendor == "amd" else None)

    values = list(arguments(has_tma=vendor == "nvidia"))
    for debug, mode in [(False, ""), (True, ""), (False, "consan")]:
        monkeypatch.setattr(triton.knobs.runtime, "debug", debug)
        monkeypatch.setattr(triton.knobs.compilation, "instrumentation_mode", mode)
        for value, constant, options in itertools.product(values * 2, [1, 2], [{}, dict(num_warps=8)]):
            runtime.launch(kernel, GPU, (1,), value, constant, **options)
            assert ran.pop() == tritons_key(value, constant, **options)
    assert unspecialized or len(dispatches) == len(set(dispatches))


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
    assert remembered_functions() == [launcher.launch]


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
    assert remembered_functions() == [launcher]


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


def two_descriptors(first, count, second, CONSTANT: tl.constexpr):
    pass


SIGNATURE = dict(first="tensordesc<bf16[8,16]>", count="i32", second="tensordesc<bf16[8,16]>", CONSTANT="constexpr")
METADATA = [dict(swizzle=swizzle, elem_size=2, elem_type=9, block_size=[8, 16], fp4_padded=False) for swizzle in (0, 1)]


def describe(tensor, box=(8, 16)):
    return Described(tensor, blocks.geometry(tensor.shape, tensor.stride(), box))


@pytest.fixture
def encoded(on_a_gpu):
    """The tensor maps that the driver has made. Each is the record of what it was made from."""
    maps = []

    def fill(*args):
        maps.append(repr(args))
        return maps[-1]

    triton.runtime.driver.active.utils = SimpleNamespace(fill_tma_descriptor=fill, fill_tma_descriptor_tiled=fill)
    return maps


def kernel_with_descriptors(calls, metadata=METADATA, wrap=wrap_handle_tensordesc):
    """A kernel behind Triton's own wrapper, and its launcher. `calls` gets what reaches the C function, flattened."""

    def c_function(*args):
        calls.append([*args[:-1], *args[-1]] if isinstance(args[-1], list | tuple) else [*args])

    launcher = nvidia_launcher([])
    launcher.launch = wrap(c_function, SIGNATURE, metadata)
    return kernel_that_gives(launcher, function=two_descriptors), launcher


def test_remembered_tensor_maps_are_those_that_triton_would_make(encoded):
    calls = []
    kernel, launcher = kernel_with_descriptors(calls)
    base = torch.empty(64, 64, dtype=torch.bfloat16)
    descriptors = [describe(view) for view in (base, base[32:], base[:32], base[::2])]
    runtime.launch(kernel, GPU, (1,), descriptors[0], 3, descriptors[0], "constant")
    made = 0
    for first, second in itertools.product(descriptors, repeat=2):
        encoded.clear()
        runtime.launch(kernel, GPU, (5,), first, 3, second, "constant")
        made += len(encoded)
        launcher(
            5, 1, 1, STREAM, "function", "metadata", None, None, None, *with_descriptors([first, 3, second, "constant"])
        )
        assert calls[-2] == calls[-1]
    assert made == 2 * len(descriptors)


@pytest.mark.usefixtures("encoded")
@pytest.mark.parametrize("metadata", [METADATA, []], ids=["with TMA", "without"])
def test_remembered_tensor_maps_are_bounded_and_keep_no_tensor_alive(metadata, monkeypatch):
    monkeypatch.setattr(tensor_maps, "_MOST_TENSOR_MAPS", 4)
    calls = []
    kernel, _ = kernel_with_descriptors(calls, metadata)
    for rows in range(1, 20):
        tensor = torch.empty(rows, 64, dtype=torch.bfloat16)
        runtime.launch(kernel, GPU, (1,), describe(tensor), 3, describe(tensor), "constant")
        calls.clear()
        alive = weakref.ref(tensor)
        del tensor
        assert alive() is None
        assert len(tensor_maps._tensor_maps) <= 4


def wrap_and_add_an_argument(launcher, signature, metadata):
    def make_tensordesc_arg(arg, metadata):
        return [arg.shape]

    def inner(*args):
        *leading, first, count, second, constant = (*args[:-1], *args[-1]) if isinstance(args[-1], tuple) else args
        launcher(*leading, *make_tensordesc_arg(first, 0), count, *make_tensordesc_arg(second, 1), constant, "new")

    return inner


def wrap_in_another_way(launcher, signature, metadata):
    return lambda *args: launcher(*args)


@pytest.mark.usefixtures("on_a_gpu")
@pytest.mark.parametrize("wrap", [wrap_and_add_an_argument, wrap_in_another_way])
def test_an_unknown_wrapper_of_descriptors_is_not_skipped(wrap):
    kernel, launcher = kernel_with_descriptors([], wrap=wrap)
    descriptor = describe(torch.empty(64, 64, dtype=torch.bfloat16))
    runtime.launch(kernel, GPU, (1,), descriptor, 3, descriptor, "constant")
    assert remembered_functions() == [launcher.launch]


@triton.jit
def add_tiles(left, out, right):
    runtime.follow_previous_kernel()
    row = tl.program_id(0) * 32
    total = left.load([row, 0]) + right.load([row, 0])
    tl.store(out + (row + tl.arange(0, 32))[:, None] * 64 + tl.arange(0, 64)[None, :], total)


@pytest.mark.gpu
def test_a_remembered_launch_with_descriptors_gives_the_bits_of_tritons_dispatch(monkeypatch):
    device = torch.device("cuda", torch.cuda.current_device())
    if not runtime.hardware(device).uses_tma:
        pytest.skip("needs TMA")
    monkeypatch.setattr(runtime, "_launchers", {})
    monkeypatch.setattr(tensor_maps, "_tensor_maps", {})
    values = torch.randn(256, 128, device=device, dtype=torch.bfloat16)
    views = [values[:128, :64], values[128:, :64], values[:50, :64], values[:128, :40], values[::2, :64]]

    def add(left, right, remembered):
        out = values.new_empty(128, 64)
        left, right = (describe(view, (32, 64)) for view in (left, right))
        if remembered:
            runtime.launch(add_tiles, device, (4,), left, out, right)
        else:
            add_tiles[4,](left.descriptor(), out, right.descriptor())
        return out

    for left, right in itertools.product(views, repeat=2):
        values.normal_()
        assert torch.equal(add(left, right, remembered=True), add(left, right, remembered=False))
    assert tensor_maps._tensor_maps, "Triton's wrapper was not skipped"

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = add(views[0], views[1], remembered=True)
    tensor_maps._tensor_maps.clear()
    add(views[2], views[3], remembered=True)
    values.normal_()
    graph.replay()
    assert torch.equal(replayed, add(views[0], views[1], remembered=False))
