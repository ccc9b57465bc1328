"""Decoding a token or two: no sort and no tensor cores, only two launches that stream each assignment's weights."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.activation import FusedActivation
from ep_moe.formats import Matrices
from ep_moe.kernels.choice import choose_matvec
from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.triton_ops import runtime
from ep_moe.kernels.triton_ops.activation import activate, constants
from ep_moe.kernels.triton_ops.blocks import within
from ep_moe.kernels.triton_ops.gemm import fp8_matvec
from ep_moe.kernels.triton_ops.runtime import WITH_ASSERTS, follow_previous_kernel, launch

_MAX_REGISTERS = 128  # With no cap, Triton 3.9 decodes a token 4 to 9% slower on an H100.


def swiglu_matvec(
    x: Tensor, ids: Tensor, w13: Sequence[Matrices], bias: Tensor | None, activation: FusedActivation, interleaved: bool
) -> Tensor:
    tokens, top_k = ids.shape
    tiling = choose_matvec("swiglu_matvec", runtime.hardware(x.device), x.dtype, w13, top_k, activation.parts).tiling
    gate = w13[0]
    up = w13[-1]
    if not (isinstance(gate, Tensor) and isinstance(up, Tensor)):
        return fp8_matvec.swiglu_matvec(tiling, x, ids, w13, bias, activation, interleaved)
    experts, height, hidden = gate.shape
    inter = height * len(w13) // activation.parts
    act = x.new_empty(tokens, top_k, inter)
    if len(w13) == 1 and not interleaved:
        up = up[:, height - inter :]  # With no gate these are the same rows, and the compiler drops their loads.
    grid = (tokens * top_k * cdiv(inter, tiling.block_n),)
    launch(
        _swiglu_matvec,
        x.device,
        grid,
        x.contiguous(),
        ids,
        gate,
        gate.stride(),
        up,
        up.stride(),
        bias,
        act,
        constants(activation),
        activation.parts,
        interleaved,
        experts,
        top_k,
        hidden,
        inter,
        tiling.block_n,
        tiling.block_k,
        num_warps=tiling.warps,
        **WITH_ASSERTS,
    )
    return act


def matvec_sum(
    act: Tensor, ids: Tensor, weights: Tensor, w2: Matrices, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    tokens, top_k = ids.shape
    tiling = choose_matvec("matvec_sum", runtime.hardware(act.device), dtype, (w2,), top_k).tiling
    if not isinstance(w2, Tensor):
        return fp8_matvec.matvec_sum(tiling, act, ids, weights, w2, bias, dtype)
    experts, hidden, inter = w2.shape
    out = w2.new_empty(tokens, hidden)
    grid = (tokens * cdiv(hidden, tiling.block_n),)
    launch(
        _matvec_sum,
        act.device,
        grid,
        act,
        ids,
        weights,
        w2,
        w2.stride(),
        bias,
        out,
        experts,
        top_k,
        hidden,
        inter,
        tiling.block_n,
        tiling.block_k,
        num_warps=tiling.warps,
        maxnreg=_MAX_REGISTERS,
    )
    return out


@triton.jit
def _load_block(w: tl.tensor, STRIDES: tl.constexpr, n: tl.tensor, k: tl.tensor, mask: tl.tensor) -> tl.tensor:
    pointers = w + n.to(tl.int64)[:, None] * STRIDES[1] + k.to(tl.int64)[None, :] * STRIDES[2]
    return tl.load(pointers, mask, 0.0, eviction_policy="evict_first")


@triton.jit
def _project(
    x: tl.tensor, w: tl.tensor, STRIDES: tl.constexpr, n: tl.tensor, present: tl.tensor, k: tl.tensor, H: tl.constexpr
) -> tl.tensor:
    block = _load_block(w, STRIDES, n, k, present[:, None] & (k < H)[None, :])
    columns = tl.broadcast_to(k[None, :], block.shape)
    return block.to(tl.float32) * tl.load(x + columns, columns < H, 0.0).to(tl.float32)


@triton.jit
def _swiglu_matvec(
    x: tl.tensor,
    ids: tl.tensor,
    gate_w: tl.tensor,
    GATE_STRIDES: tl.constexpr,
    up_w: tl.tensor,
    UP_STRIDES: tl.constexpr,
    bias: tl.tensor,
    act: tl.tensor,
    ACTIVATION: tl.constexpr,
    PARTS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    H: tl.constexpr,
    I: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = (I + BLOCK_N - 1) // BLOCK_N
    follow_previous_kernel()
    assignment, first = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES * BLOCK_N
    expert = tl.load(ids + assignment).to(tl.int64)
    tl.device_assert((expert >= -1) & (expert < EXPERTS), "ep_moe: an expert id is outside [-1, number of experts)")
    if (expert >= 0) & (expert < EXPERTS):
        x += assignment // TOP_K * H
        gate_w += expert * GATE_STRIDES[0]
        up_w += expert * UP_STRIDES[0]
        n = first + tl.arange(0, BLOCK_N)
        if INTERLEAVED:
            row = 2 * first + tl.arange(0, 2 * BLOCK_N)
            both = tl.zeros((2 * BLOCK_N, BLOCK_K), tl.float32)
            for k in range(0, H, BLOCK_K):
                both += _project(x, gate_w, GATE_STRIDES, row, row < 2 * I, k + tl.arange(0, BLOCK_K), H)
            gate, up = tl.split(tl.sum(both, 1).reshape(BLOCK_N, 2))
            gate_row, up_row = 2 * n, 2 * n + 1
        else:
            gates, ups = tl.zeros((BLOCK_N, BLOCK_K), tl.float32), tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
            for k in range(0, H, BLOCK_K):
                gates += _project(x, gate_w, GATE_STRIDES, n, n < I, k + tl.arange(0, BLOCK_K), H)
                ups += _project(x, up_w, UP_STRIDES, n, n < I, k + tl.arange(0, BLOCK_K), H)
            gate, up = tl.sum(gates, 1), tl.sum(ups, 1)
            gate_row, up_row = n, (PARTS - 1) * I + n
        if bias is not None:
            gate += tl.load(bias + expert * PARTS * I + gate_row, n < I, 0.0).to(tl.float32)
            up += tl.load(bias + expert * PARTS * I + up_row, n < I, 0.0).to(tl.float32)
        tl.store(act + assignment * I + n, activate(gate, up, ACTIVATION), n < I)


@triton.jit
def _load_assignments(
    w: tl.tensor, STRIDES: tl.constexpr, experts: tl.tuple, n: tl.tensor, k: tl.tensor, H: tl.constexpr, I: tl.constexpr
) -> tl.tuple:
    blocks = ()  # type: tl.tuple
    for j in tl.static_range(len(experts)):
        mask = within(n, H, experts[j])[:, None] & (k < I)[None, :]
        blocks += (_load_block(w + experts[j] * STRIDES[0], STRIDES, n, k, mask),)
    return blocks


@triton.jit
def _matvec_sum(
    act: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    w: tl.tensor,
    STRIDES: tl.constexpr,
    bias: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    H: tl.constexpr,
    I: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = (H + BLOCK_N - 1) // BLOCK_N
    token, n = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES * BLOCK_N + tl.arange(0, BLOCK_N)
    # `_swiglu_matvec` has already waited for everything but `act`, so the first weights can load while it runs.
    experts, scales = (), ()  # type: tl.tuple, tl.tuple
    for j in tl.static_range(TOP_K):
        expert = tl.load(ids + token * TOP_K + j).to(tl.int64)
        experts += (tl.where(expert < EXPERTS, expert, -1),)
        scales += (tl.where(expert >= 0, tl.load(weights + token * TOP_K + j).to(tl.float32), 0.0),)
    blocks = _load_assignments(w, STRIDES, experts, n, tl.arange(0, BLOCK_K), H, I)
    follow_previous_kernel()

    total = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for first in range(0, I, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)
        next_blocks = _load_assignments(w, STRIDES, experts, n, k + BLOCK_K, H, I)
        columns = tl.broadcast_to(k[None, :], total.shape)  # loaded in the weights' shape, to share their layout
        for j in tl.static_range(TOP_K):
            inputs = tl.load(act + (token * TOP_K + j) * I + columns, within(columns, I, experts[j]), 0.0)
            total += blocks[j].to(tl.float32) * inputs.to(tl.float32) * scales[j]
        blocks = next_blocks
    result = tl.sum(total, 1)
    if bias is not None:
        for j in tl.static_range(TOP_K):
            result += scales[j] * tl.load(bias + experts[j] * H + n, within(n, H, experts[j]), 0.0).to(tl.float32)
    tl.store(out + token * H + n, result, n < H)
