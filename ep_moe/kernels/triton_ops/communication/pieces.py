"""A piece of a row in one warp's registers: loading it, summing it, and sending it. See `lanes` for the style.

A piece is a tuple of 32-bit words. Each lane has 16 bytes of each run of 512. On Hopper a piece leaves by bulk copies
from shared memory, since few SMs fill NVLink that way, and stores from registers need many.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ep_moe.kernels.triton_ops.communication.lanes import LANES, converge, my_lane, my_warp
from ep_moe.kernels.triton_ops.runtime import COMPILED

WARPS = tl.constexpr(16 if COMPILED else 1)
RUNS = tl.constexpr(8 if COMPILED else 1)
_RUN_BYTES = tl.constexpr(16 * LANES.value)
PIECE_BYTES = tl.constexpr(RUNS.value * _RUN_BYTES.value)
# A warp stages this many runs for one bulk copy. A kernel may declare at most 48 KiB of shared memory.
_STAGED_RUNS = tl.constexpr(4)
_STAGE_BYTES = tl.constexpr(_STAGED_RUNS.value * _RUN_BYTES.value)
_DECLARE_STAGES = tl.constexpr(
    f"{{ .shared .align 128 .b8 stages[{WARPS.value * _STAGE_BYTES.value}]; mov.u32 $0, stages; }}"
)


@triton.jit
def as_bytes(address: tl.tensor) -> tl.tensor:
    """The functions here take pointers to bytes."""
    return address.to(tl.pointer_type(tl.int8))


@triton.jit
def claim_stage() -> tl.tensor:
    """This warp's shared memory for `send_piece`. A kernel calls this once."""
    stage = 0
    if COMPILED and cuda_capability_geq(9):
        stage = tl.inline_asm_elementwise(_DECLARE_STAGES, "=r", [], tl.int32, False, 1) + my_warp() * _STAGE_BYTES
    return stage


@triton.jit
def load_piece(address: tl.tensor, size: tl.tensor) -> tl.tuple:
    """The words past `size` bytes are zero."""
    words = ()  # type: tl.tuple
    for run in tl.static_range(RUNS):
        offset = run * _RUN_BYTES + 16 * my_lane()
        if COMPILED:
            words += _load_vector(address + offset, offset < size)
        else:
            pointers = (address + offset).to(tl.pointer_type(tl.int32))
            for i in tl.static_range(4):
                words += (tl.load(pointers + i, offset < size, 0),)
    return words


@triton.jit
def _load_vector(address: tl.tensor, mask: tl.tensor) -> tl.tuple:
    LOAD: tl.constexpr = (
        "{ .reg .pred p; setp.ne.u32 p, $5, 0; mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0; "
        "@p ld.global.cg.v4.b32 {$0, $1, $2, $3}, [$4]; }"
    )
    arguments = address, mask.to(tl.int32)
    return tl.inline_asm_elementwise(
        LOAD, "=&r,=&r,=&r,=&r,l,r", arguments, (tl.int32, tl.int32, tl.int32, tl.int32), False, 1
    )


@triton.jit
def zero_sum(DTYPE: tl.constexpr) -> tl.tuple:
    total = ()  # type: tl.tuple
    for _ in tl.static_range(RUNS * 16 * 8 // DTYPE.primitive_bitwidth):
        total += (tl.zeros(my_lane().shape, tl.float32),)
    return total


@triton.jit
def add_piece(total: tl.tuple, words: tl.tuple, weight: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """One step of `sum_piece`, with the same roundings."""
    result = ()  # type: tl.tuple
    for i in tl.static_range(len(words)):
        if DTYPE.primitive_bitwidth == 32:
            result += (total[i] + words[i].to(tl.float32, bitcast=True) * weight,)
        else:
            low, high = _widen(words[i], DTYPE)
            result += (total[2 * i] + low * weight, total[2 * i + 1] + high * weight)
    return result


@triton.jit
def _widen(word: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    if DTYPE.is_bf16():
        low = (word << 16).to(tl.float32, bitcast=True)
        high = (word & -65536).to(tl.float32, bitcast=True)
    else:
        low = word.to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
        high = (word >> 16).to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
    return low, high


@triton.jit
def round_sum(total: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    words = ()  # type: tl.tuple
    for i in tl.static_range(4 * RUNS):
        if DTYPE.primitive_bitwidth == 32:
            words += (total[i].to(tl.int32, bitcast=True),)
        else:
            words += (_narrow(total[2 * i], total[2 * i + 1], DTYPE),)
    return words


@triton.jit
def _narrow(low: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if COMPILED:
        ROUND: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
        word = tl.inline_asm_elementwise(ROUND, "=r,f,f", [low, high], tl.int32, True, 1)
    else:
        word = low.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32)
        word |= high.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32) << 16
    return word


@triton.jit
def send_piece(address: tl.tensor, words: tl.tuple, size: tl.tensor, stage: tl.tensor) -> None:
    """Start to write the piece's first `size` bytes. They have arrived only after `finish_sends`."""
    if COMPILED and cuda_capability_geq(9):
        for part in tl.static_range(RUNS // _STAGED_RUNS):
            if part * _STAGE_BYTES < size:
                length = tl.minimum(size - part * _STAGE_BYTES, _STAGE_BYTES)
                _copy_in_bulk(address + part * _STAGE_BYTES, words, part * _STAGED_RUNS, length, stage)
    else:
        for run in tl.static_range(RUNS):
            offset = run * _RUN_BYTES + 16 * my_lane()
            _store_vector(address + offset, words, 4 * run, offset < size)


@triton.jit
def _store_vector(address: tl.tensor, words: tl.tuple, FIRST: tl.constexpr, mask: tl.tensor) -> None:
    if COMPILED:
        STORE: tl.constexpr = (
            "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p st.global.v4.b32 [$1], {$3, $4, $5, $6}; mov.b32 $0, 0; }"
        )
        arguments = address, mask.to(tl.int32), words[FIRST], words[FIRST + 1], words[FIRST + 2], words[FIRST + 3]
        tl.inline_asm_elementwise(STORE, "=r,l,r,r,r,r,r", arguments, tl.int32, False, 1)
    else:
        for i in tl.static_range(4):
            tl.store(address.to(tl.pointer_type(tl.int32)) + i, words[FIRST + i], mask)


@triton.jit
def _copy_in_bulk(
    address: tl.tensor, words: tl.tuple, FIRST_RUN: tl.constexpr, size: tl.tensor, stage: tl.tensor
) -> None:
    AWAIT_STAGE: tl.constexpr = "cp.async.bulk.wait_group.read 0; mov.b32 $0, 0;"
    STORE: tl.constexpr = "st.shared.v4.b32 [$1], {$2, $3, $4, $5}; mov.b32 $0, 0;"
    FENCE: tl.constexpr = "fence.proxy.async.shared::cta; mov.b32 $0, 0;"
    COPY: tl.constexpr = (
        "{ .reg .pred p; setp.eq.u32 p, $4, 0; @p cp.async.bulk.global.shared::cta.bulk_group [$1], [$2], $3; "
        "cp.async.bulk.commit_group; mov.b32 $0, 0; }"
    )
    tl.inline_asm_elementwise(AWAIT_STAGE, "=r", [], tl.int32, False, 1)
    converge()
    for run in tl.static_range(_STAGED_RUNS):
        place = stage + run * _RUN_BYTES + 16 * my_lane()
        vector = words[4 * (FIRST_RUN + run) : 4 * (FIRST_RUN + run + 1)]
        tl.inline_asm_elementwise(STORE, "=r,r,r,r,r,r", (place,) + vector, tl.int32, False, 1)  # noqa: RUF005
    tl.inline_asm_elementwise(FENCE, "=r", [], tl.int32, False, 1)
    converge()
    tl.inline_asm_elementwise(COPY, "=r,l,r,r,r", [address, stage, size, my_lane()], tl.int32, False, 1)


@triton.jit
def finish_sends() -> None:
    """Wait until a release may vouch for this thread's bulk copies."""
    if COMPILED and cuda_capability_geq(9):
        AWAIT: tl.constexpr = "cp.async.bulk.wait_group 0; fence.proxy.async.global; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(AWAIT, "=r", [], tl.int32, False, 1)
