"""The standalone SwiGLU on interleaved columns, with flexpoint scaling."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.kernels.integers import cdiv, power_of_two
from ep_moe.kernels.triton_ops import runtime
from ep_moe.kernels.triton_ops.activation import activate, activate_with_slopes, clamp, constants
from ep_moe.kernels.triton_ops.blocks import deinterleave, load_columns, row_pointers, store_columns
from ep_moe.kernels.triton_ops.runtime import follow_previous_kernel, launch
from ep_moe.kernels.types import CHECKSUM_STRIDE, Flexpoint, as_integers, dtype_max


def swiglu(a: Tensor, out: Tensor, activation: SwiGLU, flex: Flexpoint) -> None:
    a, grid, blocks = _prepare(a)
    actual_bits = None if flex.actual_scale is None else flex.actual_scale.view(torch.int32)
    launch(
        _swiglu,
        a.device,
        grid,
        a,
        out,
        len(a),
        flex.row_count,
        flex.input_scale,
        flex.expected_scale,
        actual_bits,
        flex.saturate,
        dtype_max(out.dtype),
        constants(activation),
        a.stride(0),
        out.shape[1],
        *blocks,
    )
    if flex.checksum is not None:  # This is a pass of its own, because fused with the cast to fp8 it crashes ptxas.
        bits = as_integers(out)
        total = flex.checksum.view(torch.int32)
        launch(_checksum, a.device, grid, bits, total, len(a), flex.row_count, out.shape[1], CHECKSUM_STRIDE)


def swiglu_backward(a: Tensor, grad: Tensor, activation: SwiGLU, flex: Flexpoint, out_dtype: torch.dtype) -> Tensor:
    a, grid, blocks = _prepare(a)
    grad_a = a.new_empty(a.shape)
    launch(
        _swiglu_backward,
        a.device,
        grid,
        a,
        grad.contiguous(),
        grad_a,
        len(a),
        flex.row_count,
        flex.input_scale,
        flex.expected_scale,
        flex.saturate,
        dtype_max(out_dtype),
        constants(activation),
        a.stride(0),
        grad.shape[1],
        *blocks,
    )
    return grad_a


def _prepare(a: Tensor) -> tuple[Tensor, tuple[int], tuple[int, int]]:
    """`a` with adjacent columns, a persistent grid, and the block of outputs."""
    width = a.shape[1] // 2
    block_n = min(power_of_two(width), 128)
    block_m = 4096 // a.itemsize // block_n
    tiles = cdiv(len(a), block_m) * cdiv(width, block_n)
    programs = min(max(tiles, 1), 32 * runtime.hardware(a.device).sms)
    return a if a.stride(1) == 1 else a.contiguous(), (programs,), (block_m, block_n)


def _name(specialization: Any) -> str:
    """Such as `swiglu_fp8e4nv_to_bf16`."""
    return f"swiglu_{specialization.signature['a'][1:]}_to_{specialization.signature['out'][1:]}"


def _metadata(grid: tuple[int, ...], kernel: Any, args: dict[str, Any]) -> dict[str, object]:
    """What profilers show for a launch. With a row count, the bytes are an upper bound."""
    moved = sum(args[name].numel() * args[name].itemsize for name in ("a", "grad", "out") if name in args)
    return {"name": f"{kernel.name} [M={args['rows']}, N={args['N']}]", "bytes": moved}


@triton.jit
def _counted(rows: tl.tensor, row_count: tl.tensor) -> tl.tensor:
    if row_count is not None:
        rows = tl.maximum(tl.minimum(rows, tl.load(row_count)), 0).to(rows.dtype)
    return rows


@triton.jit
def _load_inputs(
    a: tl.tensor, present: tl.tensor, n: tl.tensor, input_scale: tl.tensor, N: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    both = load_columns(a, present, 2 * n, 2 * N, 2 * BLOCK_N).to(tl.float32)
    if input_scale is not None:
        both *= tl.load(input_scale)
    return deinterleave(both)


@triton.jit(do_not_specialize=["rows"], repr=_name, launch_metadata=_metadata)
def _swiglu(
    a: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    input_scale: tl.tensor,
    expected_scale: tl.tensor,
    actual_scale_bits: tl.tensor,
    SATURATE: tl.constexpr,
    LARGEST: tl.constexpr,
    ACTIVATION: tl.constexpr,
    STRIDE: tl.constexpr,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    follow_previous_kernel()
    rows = _counted(rows, row_count)
    absmax = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if expected_scale is not None:
        inverse_scale = tl.div_rn(1.0, tl.load(expected_scale))
    for tile in range(tl.program_id(0), tl.cdiv(rows, BLOCK_M) * PIECES, tl.num_programs(0)):
        row, n = tile // PIECES * BLOCK_M + tl.arange(0, BLOCK_M), tile % PIECES * BLOCK_N
        gate, up = _load_inputs(row_pointers(a, row, STRIDE), row < rows, n, input_scale, N, BLOCK_N)
        result = activate(gate, up, ACTIVATION)
        absmax = tl.maximum(absmax, tl.abs(result), propagate_nan=tl.PropagateNan.ALL)
        if expected_scale is not None:
            result *= inverse_scale
            if SATURATE:
                result = clamp(result, LARGEST)
        store_columns(row_pointers(out, row, N), row < rows, n, N, result)
    if actual_scale_bits is not None:  # positive floats are ordered as their bits are
        absmax = tl.where(absmax == absmax, absmax, float("inf"))
        tl.atomic_max(actual_scale_bits, (tl.max(absmax) / LARGEST + 1e-30).to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit(do_not_specialize=["rows"])
def _checksum(
    bits: tl.tensor, total: tl.tensor, rows: tl.tensor, row_count: tl.tensor, N: tl.constexpr, STRIDE: tl.constexpr
) -> None:
    BLOCK: tl.constexpr = 1024
    follow_previous_kernel()
    length = _counted(rows, row_count).to(tl.int64) * N
    digest = tl.zeros((BLOCK,), tl.int64)
    for block in range(tl.program_id(0), tl.cdiv(length, BLOCK).to(tl.int32), tl.num_programs(0)):
        index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        digest += tl.load(bits + index, index < length, 0).to(tl.int32) * (index.to(tl.int32) * STRIDE + 1)
    tl.atomic_add(total, tl.sum(digest).to(tl.int32))


@triton.jit(do_not_specialize=["rows"], launch_metadata=_metadata)
def _swiglu_backward(
    a: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    input_scale: tl.tensor,
    expected_scale: tl.tensor,
    SATURATE: tl.constexpr,
    LARGEST: tl.constexpr,
    ACTIVATION: tl.constexpr,
    STRIDE: tl.constexpr,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    follow_previous_kernel()
    counted = _counted(rows, row_count)
    for tile in range(tl.program_id(0), tl.cdiv(rows, BLOCK_M) * PIECES, tl.num_programs(0)):
        row, n = tile // PIECES * BLOCK_M + tl.arange(0, BLOCK_M), tile % PIECES * BLOCK_N
        gate, up = _load_inputs(row_pointers(a, row, STRIDE), row < counted, n, input_scale, N, BLOCK_N)
        result, by_gate, by_up = activate_with_slopes(gate, up, ACTIVATION)
        outer = load_columns(row_pointers(grad, row, N), row < counted, n, N, BLOCK_N).to(tl.float32)
        if input_scale is not None:
            outer *= tl.load(input_scale)
        if expected_scale is not None:
            outer /= tl.load(expected_scale)
            if SATURATE:
                outer = tl.where(tl.abs(result / tl.load(expected_scale)) > LARGEST, 0.0, outer)
        both = tl.interleave(outer * by_gate, outer * by_up)
        store_columns(row_pointers(out, row, 2 * N), row < rows, 2 * n, 2 * N, both)
