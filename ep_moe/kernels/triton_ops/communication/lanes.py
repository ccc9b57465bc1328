"""Kernels written for one warp, as in CUDA: a scalar may differ from lane to lane, and each warp branches by itself.

Triton's own programs keep all their warps in step, so each would wait for the slowest one's memory. A transfer has few
SMs, and needs hundreds of independent warps on them. Code that uses this module has no tensor and so no barrier.
Under the interpreter, a program is one warp, and a value that differs between lanes is a block of 32.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from ep_moe.kernels.triton_ops.runtime import COMPILED

LANES = tl.constexpr(32)


@triton.jit
def my_lane() -> tl.tensor:
    if COMPILED:
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
    else:
        lane = tl.arange(0, LANES)
    return lane


@triton.jit
def my_warp() -> tl.tensor:
    """Its number within the program."""
    warp = 0
    if COMPILED:
        thread = tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, True, 1)
        warp = value_of(thread // LANES, 0)  # The shuffle tells the compiler that all lanes have this value.
    return warp


@triton.jit
def value_of(values: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """The 32-bit value that `lane` has, in every lane."""
    if COMPILED:
        SHUFFLE: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        bits = tl.inline_asm_elementwise(
            SHUFFLE, "=r,r,r", [values.to(tl.int32, bitcast=True), lane], tl.int32, False, 1
        )
    else:
        bits = tl.sum(tl.where(my_lane() == lane, values.to(tl.int32, bitcast=True), 0))
    return bits.to(values.dtype, bitcast=True)


@triton.jit
def least(values: tl.tensor) -> tl.tensor:
    """The least of the lanes' int32 `values`. What one lane has seen of memory, all have seen afterwards."""
    if COMPILED:
        REDUCE: tl.constexpr = "bar.warp.sync -1; redux.sync.min.s32 $0, $1, -1;"
        result = tl.inline_asm_elementwise(REDUCE, "=r,r", [values], tl.int32, False, 1)
    else:
        result = tl.min(values)
    return result


@triton.jit
def lanes_with(condition: tl.tensor) -> tl.tensor:
    """The set of lanes for which `condition` holds, as bits. It is 0 if there is none."""
    if COMPILED:
        VOTE: tl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; }"
        bits = tl.inline_asm_elementwise(VOTE, "=r,r", [condition.to(tl.int32)], tl.int32, False, 1)
    else:
        bits = tl.sum(condition.to(tl.int32) << my_lane())
    return bits


@triton.jit
def first_of(bits: tl.tensor) -> tl.tensor:
    """The lowest lane of a set that is not empty."""
    if COMPILED:
        lane = tl.inline_asm_elementwise("brev.b32 $0, $1; clz.b32 $0, $0;", "=r,r", [bits], tl.int32, True, 1)
    else:
        lane = tl.min(tl.where((bits >> my_lane()) & 1 == 1, my_lane(), LANES))
    return lane


@triton.jit
def without_first(bits: tl.tensor) -> tl.tensor:
    return bits ^ (1 << first_of(bits))


@triton.jit
def converge() -> None:
    """Order every lane's earlier writes before any lane's later release."""
    if COMPILED:
        tl.inline_asm_elementwise("bar.warp.sync -1; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def store_word(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Each lane stores 32 or 64 bits. Triton's own store of a scalar is made by one thread of the program."""
    if COMPILED:
        if values.dtype.primitive_bitwidth == 64:
            WIDE: tl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $3, 0; @p st.global.b64 [$1], $2; mov.b32 $0, 0; }"
            tl.inline_asm_elementwise(WIDE, "=r,l,l,r", [pointers, values, mask.to(tl.int32)], tl.int32, False, 1)
        else:
            STORE: tl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $3, 0; @p st.global.b32 [$1], $2; mov.b32 $0, 0; }"
            bits = values.to(tl.int32, bitcast=True)
            tl.inline_asm_elementwise(STORE, "=r,l,r,r", [pointers, bits, mask.to(tl.int32)], tl.int32, False, 1)
    else:
        tl.store(pointers, values, mask)


@triton.jit
def store_byte(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if COMPILED:
        STORE: tl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $3, 0; @p st.global.u8 [$1], $2; mov.b32 $0, 0; }"
        arguments = pointers, values.to(tl.int32), mask.to(tl.int32)
        tl.inline_asm_elementwise(STORE, "=r,l,r,r", arguments, tl.int32, False, 1)
    else:
        tl.store(pointers, values, mask)


# CUDA promises atomics on a peer's memory only over NVLink. Ordered stores and loads work over PCIe too.


@triton.jit
def store_release(pointers: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    if COMPILED:
        STORE: tl.constexpr = (
            "{ .reg .pred p; setp.ne.u32 p, $3, 0; @p st.release.sys.global.b64 [$1], $2; mov.b32 $0, 0; }"
        )
        tl.inline_asm_elementwise(STORE, "=r,l,l,r", [pointers, value, mask.to(tl.int32)], tl.int32, False, 1)
    else:
        tl.store(pointers + tl.zeros_like(mask.to(tl.int32)), value, mask)


@triton.jit
def load_acquire(pointers: tl.tensor, FROM_PEER: tl.constexpr = True) -> tl.tensor:
    if COMPILED:
        LOAD: tl.constexpr = "ld.acquire." + ("sys" if FROM_PEER else "gpu") + ".global.b64 $0, [$1];"
        values = tl.inline_asm_elementwise(LOAD, "=l,l", [pointers], tl.int64, False, 1)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def is_last_to_finish(counter: tl.tensor, warps: tl.tensor) -> tl.tensor:
    """Count this warp among `warps`. The last one has seen the writes of all, and leaves the counter at zero."""
    converge()
    if COMPILED:
        COUNT: tl.constexpr = (
            "{ .reg .pred p; setp.eq.u32 p, $3, 0; mov.b32 $0, 0; @p atom.acq_rel.sys.global.inc.u32 $0, [$1], $2; }"
        )
        before = tl.inline_asm_elementwise(COUNT, "=&r,l,r,r", [counter, warps - 1, my_lane()], tl.int32, False, 1)
        before = value_of(before, 0)
        converge()
    else:
        before = tl.load(counter)
        tl.store(counter, (before + 1) % warps)
    return before == warps - 1


@triton.jit
def nanoseconds(polls: tl.tensor) -> tl.tensor:
    if COMPILED:  # noqa: SIM108
        now = globaltimer()
    else:  # The interpreter has no clock, and takes about a millisecond to poll.
        now = polls.to(tl.int64) * 1_000_000
    return now


@triton.jit
def is_overdue(start: tl.tensor, polls: tl.tensor, timeout: tl.tensor) -> tl.tensor:
    """Whether `timeout` nanoseconds have passed since `start`. All lanes get the same answer."""
    return lanes_with(nanoseconds(polls) - start > timeout) != 0


@triton.jit
def pause() -> None:
    """Keep hundreds of waiting warps from crowding the word that they poll."""
    if COMPILED:
        tl.inline_asm_elementwise("nanosleep.u32 400; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def abort() -> None:
    """End the kernel, and with it the process's CUDA context. An assert would be a call, which slows a GEMM."""
    if COMPILED:
        tl.inline_asm_elementwise("trap; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)
    else:
        raise RuntimeError("ep_moe: a transfer stopped before its end")
