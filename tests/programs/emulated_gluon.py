"""The part of Gluon that the Hopper kernels use, on Triton's interpreter. Import this before them.

A warp group is a thread. Shared memory is bytes with the real swizzle. TMA stores and MMAs read it as late as they
may, so a stage that is handed back too soon gives a wrong result. Register layouts and fences are not modelled.
"""

import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder

NARROW = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn}
changed, mine = threading.Condition(), threading.local()


def number(value):
    value = getattr(value, "value", value)
    return value.handle.data.item() if isinstance(value, tl.tensor) else value


def block(data, dtype):
    return tl.tensor(TensorHandle(np.ascontiguousarray(data), dtype), tl.block_type(dtype, list(data.shape)))


def floats(data, dtype):
    data = np.array(data)
    return torch.from_numpy(data).view(NARROW[dtype]).float().numpy() if dtype in NARROW else data.astype(np.float32)


def rounded(data, dtype):
    if dtype not in NARROW:
        return data.astype(interpreter._get_np_dtype(dtype))
    return torch.from_numpy(np.array(data)).to(NARROW[dtype]).view(torch.uint8).numpy().view(f"u{dtype.itemsize}")


class Shared:
    """`places` has each element's index in `memory`. `start` is the first byte."""

    def __init__(self, memory, start, dtype, shape, layout, places=None):
        self.memory, self.start, self.dtype, self.layout = memory, start, dtype, layout
        self.shape = [number(size) for size in shape]
        self.values = memory[start:].view(interpreter._get_np_dtype(dtype))
        self.places = swizzled(tuple(self.shape), dtype.itemsize, number(layout).width) if places is None else places

    def index(self, i):
        assert 0 <= number(i) < self.shape[0]
        start = self.start + number(i) * self.places[0].size * self.dtype.itemsize
        return Shared(self.memory, start, self.dtype, self.shape[1:], self.layout)

    def reinterpret(self, dtype, shape, layout):
        view = Shared(self.memory, self.start, number(dtype), shape, layout)
        assert view.places.size * view.dtype.itemsize <= self.places.size * self.dtype.itemsize
        return view

    def permute(self, order):
        places = self.places.transpose(order)
        return Shared(self.memory, self.start, self.dtype, places.shape, self.layout, places)

    def slice(self, start, length, dim=0):
        places = self.places.take(range(number(start), number(start) + number(length)), dim)
        return Shared(self.memory, self.start, self.dtype, places.shape, self.layout, places)

    def load(self, layout=None):
        return block(self.values[self.places], self.dtype)

    def store(self, values):
        assert (values.dtype, list(values.handle.data.shape)) == (self.dtype, self.shape)
        self.values[self.places] = values.handle.data


@functools.cache
def swizzled(shape, itemsize, width):
    """A matrix is stored as strips `width` bytes wide, in which a line's place moves its 16-byte pieces."""
    if not width:
        return np.arange(np.prod(shape)).reshape(shape)
    *_, rows, columns = shape
    row, byte = np.arange(rows)[:, None], np.arange(columns) * itemsize
    at = byte // width * rows * width + row * width + byte % width
    at = (at ^ (at >> 7) % (width // 16) << 4) // itemsize
    return (np.arange(0, np.prod(shape), at.size)[:, None, None] + at).reshape(shape)


class Barriers(list):
    index = lambda self, i: self[number(i)]  # noqa: E731


class Barrier:
    def init(self, count):
        self.count = self.missing = number(count)
        self.bytes = self.phase = 0

    def arrive(self, count=1, expected=0):
        with changed:
            self.missing, self.bytes = self.missing - count, self.bytes + number(expected)
            assert self.missing >= 0
            if not (self.missing or self.bytes):
                self.missing, self.phase = self.count, self.phase ^ 1
                changed.notify_all()

    def wait(self, phase, pred=True):
        if not number(pred):
            return
        with changed:
            assert changed.wait_for(lambda: self.phase != number(phase), 60), "deadlock"


def allocate_shared_memory(dtype, shape, layout):
    if number(layout) is Barrier:
        return Barriers(Barrier() for _ in range(number(shape[0])))
    size = np.prod([number(size) for size in shape]) * number(dtype).itemsize
    return Shared(np.full(size, 0xFF, np.uint8), 0, number(dtype), shape, layout)


class TensorDescriptor:
    def __init__(self, base, shape, strides, block_shape, layout):
        assert all(stride * base.itemsize % 16 == 0 for stride in strides[:-1])
        assert (strides[-1], base.data_ptr() % 16) == (1, 0)
        self.base, self.shape, self.strides, self.block_shape, self.layout = base, shape, strides, block_shape, layout
        self.dtype = interpreter._implicit_cvt(base).dtype.element_ty

    def locate(self, at):
        """A box's pointers, and which of them are within the tensor."""
        offset, inside = 0, True
        for index, first, size, stride in zip(np.indices(self.block_shape), at, self.shape, self.strides, strict=True):
            index = index + number(first)
            offset, inside = offset + index * stride, inside & (index >= 0) & (index < size)
        addresses = (self.base.data_ptr() + offset * self.base.itemsize).astype(np.uint64)
        return block(addresses, tl.pointer_type(self.dtype)), block(inside, tl.int1)


def tma_load(source, at, barrier, box):
    box.store(tl.load(*source.locate(at)))
    barrier.arrive(0, -box.places.size * box.dtype.itemsize)


def tma_store(target, at, box):
    pointers, inside = target.locate(at)
    mine.stores.append(lambda: tl.store(pointers, box.load(), inside))


def finish(pending, left):
    while len(pending) > number(left):
        pending.pop(0)()


def warpgroup_mma(left, right, total, use_acc=True, is_async=False):
    result = block(np.full_like(total.handle.data, np.nan), tl.float32)

    def multiply():
        a, b = (floats((x.load() if isinstance(x, Shared) else x).handle.data, x.dtype) for x in (left, right))
        result.handle.data[:] = a @ b + (total.handle.data if number(use_acc) else 0)

    mine.mmas.append(multiply)
    return result if is_async else warpgroup_mma_wait(0, [result])


def warpgroup_mma_wait(left, deps):
    finish(mine.mmas, left)
    return deps[0] if len(deps) == 1 else tuple(deps)


def warp_specialize(roles, warps, registers):
    def run(role):
        mine.stores, mine.mmas = [], []
        role[0](*role[1])
        assert not mine.stores + mine.mmas

    with ThreadPoolExecutor(len(roles)) as pool:
        errors = [future.exception() for future in [pool.submit(run, role) for role in roles]]
    for error in sorted(filter(None, errors), key=lambda error: "deadlock" in str(error)):
        raise error


def look_up_bits(code, data):
    """`lop3`: at each place, three operands' bits choose one bit of the table."""
    *words, table = code.rstrip(";").split(", ")[1:]
    operands = [data[int(word[1:]) - 1].view("u4") if word[0] == "$" else np.uint32(int(word, 16)) for word in words]
    result = np.zeros_like(operands[0])
    for entry in range(8):
        if int(table, 16) >> entry & 1:
            a, b, c = (operand if entry & bit else ~operand for operand, bit in zip(operands, (4, 2, 1), strict=True))
            result |= a & b & c
    return result


def inline_asm_elementwise(code, constraints, arguments, dtype, *_):
    code, data = number(code), [argument.handle.data for argument in arguments]
    if code.startswith("fence"):
        return None
    if code.startswith("cp.async.bulk.wait_group"):
        return finish(mine.stores, 0)
    if "smid" in code:
        return tl.program_id(0)
    if code.startswith("cvt.rn.f16x2.e4m3x2"):
        return block(floats(np.ascontiguousarray(data[0]).view("u1"), tl.float8e4nv).astype("f2").view("i4"), dtype)
    if code.startswith("cvt.rn"):
        even, odd = (rounded(x, tl.bfloat16 if "bf16" in code else tl.float16).view("u2").astype("u4") for x in data)
        return block((even | odd << 16).view("i4"), dtype)
    if number(constraints) == "=f,f" and code.startswith("mov.b32"):
        return arguments[0]
    if code.startswith("mov.b32"):  # a register's halves, to two neighbours
        return block(np.ascontiguousarray(data[0][..., ::2]).view("i2"), dtype)
    if code.startswith("tanh"):
        return block(np.tanh(data[0]), dtype)
    if code.startswith("max.xorsign.abs"):  # whose sign nothing uses
        return block(rounded(np.fmax(*(abs(floats(x, number(dtype))) for x in data)), number(dtype)), number(dtype))
    if code.startswith("lop3"):
        return block(look_up_bits(code, data).view("i4"), dtype)
    left, right = (floats(np.ascontiguousarray(x).view("u2"), tl.bfloat16) for x in np.broadcast_arrays(*data))
    assert code.startswith(("mul.bf16x2", "sub.bf16x2")), code
    return block(rounded(left - right if code.startswith("sub") else left * right, tl.bfloat16).view("i4"), dtype)


def mma_v2(left, right, total):
    return block(
        floats(left.handle.data, left.dtype) @ floats(right.handle.data, right.dtype) + total.handle.data, tl.float32
    )


def cast(source, dtype, *_, plain=interpreter_builder.cast_impl):
    """The interpreter's own truncates."""
    if source.dtype not in NARROW and dtype.scalar not in NARROW:
        return plain(source, dtype)
    return TensorHandle(rounded(floats(source.data, source.dtype), dtype.scalar), dtype.scalar)


def to_tensor(value, *rest, plain=interpreter.interpreter_semantic.to_tensor):
    """Assigning a tuple makes tensors of its numbers, as in compiled code."""
    return (
        tuple(plain(x, False) if type(x) is int else x for x in value) if type(value) is tuple else plain(value, *rest)
    )


def jit(function=None, **_):
    if function is None:
        return jit
    # The interpreter looks for `tl`. And a loop's variable is a tensor, as in compiled code.
    function.__globals__.update(tl=tl, range=lambda *bounds: map(interpreter._implicit_cvt, range(*bounds)))
    return triton.jit(function)


def module(name, **members):
    sys.modules[name] = made = ModuleType(name)
    vars(made).update(members)
    parent, _, last = name.rpartition(".")
    setattr(sys.modules[parent], last, made)


def nothing(*_, **__):
    return None


interpreter_builder.cast_impl = interpreter_builder.create_fp_to_fp = cast
interpreter.interpreter_semantic.to_tensor = to_tensor
triton.runtime.jit._normalize_ty = lambda annotation: str(annotation).rpartition(".")[2]
tl.constexpr.__rmod__ = lambda self, other: tl.constexpr(other % self.value)
tl.block_type.layout, tl.inline_asm_elementwise = None, inline_asm_elementwise
triton.runtime.jit.mangle_type(0)  # its first call looks into the real Gluon
module("triton.experimental")
for name in [name for name in sys.modules if name.startswith("triton.experimental.")]:
    del sys.modules[name]
module(GLUON := "triton.experimental.gluon", jit=jit, constexpr_function=lambda function: function)
module(f"{GLUON}.nvidia")
module(f"{GLUON}.nvidia.hopper", TensorDescriptor=TensorDescriptor)
module(
    f"{GLUON}.language", __getattr__=lambda name: getattr(tl, name), shared_memory_descriptor=Shared, barrier=nothing,
    allocate_shared_memory=allocate_shared_memory, warp_specialize=warp_specialize, num_warps=lambda: 4,
    arange=lambda first, end, layout: tl.arange(first, end), convert_layout=lambda values, *_, **__: values,
    to_tensor=interpreter._implicit_cvt, zeros=lambda shape, dtype, layout: tl.zeros(shape, dtype),
    full=lambda shape, value, dtype, layout: tl.full(shape, value, dtype),
    NVMMASharedLayout=lambda width, *_: SimpleNamespace(width=width),
    SwizzledSharedLayout=lambda *_: SimpleNamespace(width=0),
    **dict.fromkeys(["BlockedLayout", "SliceLayout", "DotOperandLayout"], nothing),
    **dict.fromkeys(["DistributedLinearLayout", "NVMMADistributedLayout"], nothing),
)  # fmt: skip
module(f"{GLUON}.language.nvidia")
module(f"{GLUON}.language.nvidia.ampere", mma_v2=mma_v2)
module(
    f"{GLUON}.language.nvidia.hopper", fence_async_shared=nothing, warpgroup_mma=warpgroup_mma,
    warpgroup_mma_wait=warpgroup_mma_wait,
    mbarrier=SimpleNamespace(
        MBarrierLayout=lambda: Barrier, init=Barrier.init, wait=Barrier.wait, arrive=Barrier.arrive,
        expect=lambda barrier, size: barrier.arrive(1, size),
    ),
    tma=SimpleNamespace(
        tensor_descriptor=TensorDescriptor, async_load=tma_load, async_store=tma_store,
        store_wait=lambda left: finish(mine.stores, left),
    ),
    async_copy=SimpleNamespace(
        async_load=lambda box, pointers, present=None: box.store(tl.load(pointers, present)),
        mbarrier_arrive=lambda barrier, increment_count: barrier.arrive(128),
    ),
)  # fmt: skip
