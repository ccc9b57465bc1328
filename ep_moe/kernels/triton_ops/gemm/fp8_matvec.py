"""`matvec` for block fp8 weights.

A program streams a few rows that share their scales. It rounds its input as the GEMMs do, and folds both scales into
it, so that a weight costs only its conversion and one multiply-add.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.activation import FusedActivation
from ep_moe.formats import FP8_BLOCK, Fp8Weight, Matrices
from ep_moe.kernels.choice.tilings import FP8_MATVEC_RUN, Tiling
from ep_moe.kernels.triton_ops import fp8
from ep_moe.kernels.triton_ops.activation import activate, constants
from ep_moe.kernels.triton_ops.runtime import WITH_ASSERTS, follow_previous_kernel, launch

_RUN = tl.constexpr(FP8_MATVEC_RUN)


def swiglu_matvec(
    tiling: Tiling,
    x: Tensor,
    ids: Tensor,
    w13: Sequence[Matrices],
    bias: Tensor | None,
    activation: FusedActivation,
    interleaved: bool,
) -> Tensor:
    tokens, top_k = ids.shape
    experts, height, hidden = w13[0].shape
    inter = height * len(w13) // activation.parts
    act = x.new_empty(tokens, top_k, inter, dtype=torch.float32)
    grid = (tokens * top_k * inter // tiling.block_n,)
    launch(
        _swiglu_fp8_matvec,
        x.device,
        grid,
        x.contiguous(),
        ids,
        *_operands(w13[0]),
        *_operands(w13[-1]),
        bias,
        act,
        constants(activation),
        activation.parts,
        interleaved,
        experts,
        top_k,
        hidden,
        inter,
        height,
        tiling.block_n,
        tiling.block_k // FP8_BLOCK,
        num_warps=tiling.warps,
        **WITH_ASSERTS,
    )
    return act


def matvec_sum(
    tiling: Tiling, act: Tensor, ids: Tensor, weights: Tensor, w2: Matrices, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    tokens, top_k = ids.shape
    experts, hidden, inter = w2.shape
    out = act.new_empty(tokens, hidden, dtype=dtype)
    grid = (tokens * hidden // tiling.block_n,)
    launch(
        _fp8_matvec_sum,
        act.device,
        grid,
        act,
        ids,
        weights,
        *_operands(w2),
        bias,
        out,
        experts,
        top_k,
        hidden,
        inter,
        tiling.block_n,
        tiling.block_k // FP8_BLOCK,
        num_warps=tiling.warps,
    )
    return out


def _operands(w: Matrices) -> tuple[Tensor, Tensor]:
    assert isinstance(w, Fp8Weight)
    return fp8.as_loaded(w.data), w.scale


@triton.jit
def _load_inputs(x: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    values, scale = fp8.split_scale(tl.load(x + columns, inside, 0.0).to(tl.float32))
    return fp8.as_values(fp8.rounded(values)).to(tl.float32) * scale


@triton.jit
def _load_scales(
    scales: tl.tensor, at: tl.tuple, present: tl.tensor, HEIGHT: tl.constexpr, BLOCKS: tl.constexpr
) -> tl.tensor:
    expert, row, block = at
    return tl.load(scales + (expert * tl.cdiv(HEIGHT, fp8.BLOCK) + row // fp8.BLOCK) * BLOCKS + block, present, 0.0).to(
        tl.float32
    )


@triton.jit
def _products(
    inputs: tl.tensor, w: tl.tensor, inside: tl.tensor, ROWS: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    """`inputs` times the row at `w` and the next ones, summed for each run: `[runs, ROWS]`.

    Each row is loaded in the inputs' shape, so that both get one layout and nothing passes through shared memory.
    """
    RUNS: tl.constexpr = inputs.numel // _RUN
    if ROWS == 1:
        products = inputs * fp8.as_values(tl.load(w, inside, 0.0, eviction_policy="evict_first")).to(tl.float32)
        sums = tl.sum(products.reshape(RUNS, _RUN), 1)
    else:
        even = _products(inputs, w, inside, ROWS // 2, 2 * STRIDE)
        sums = tl.join(even, _products(inputs, w + STRIDE, inside, ROWS // 2, 2 * STRIDE))
    return sums.reshape(RUNS, ROWS)


@triton.jit
def _swiglu_fp8_matvec(
    x: tl.tensor,
    ids: tl.tensor,
    gate_w: tl.tensor,
    gate_scales: tl.tensor,
    up_w: tl.tensor,
    up_scales: tl.tensor,
    bias: tl.tensor,
    act: tl.tensor,
    ACTIVATION: tl.constexpr,
    PARTS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    H: tl.constexpr,
    I: tl.constexpr,
    HEIGHT: tl.constexpr,
    ROWS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (H + fp8.BLOCK - 1) // fp8.BLOCK
    STEP: tl.constexpr = 2 if INTERLEAVED else 1
    follow_previous_kernel()
    assignment, first = tl.program_id(0) // (I // ROWS), tl.program_id(0) % (I // ROWS) * ROWS
    expert = tl.load(ids + assignment).to(tl.int64)
    tl.device_assert((expert >= -1) & (expert < EXPERTS), "ep_moe: an expert id is outside [-1, number of experts)")
    if (expert >= 0) & (expert < EXPERTS):
        gate_row, up_row = STEP * first, STEP * first + (1 if INTERLEAVED else HEIGHT - I)
        gate_w += (expert * HEIGHT + gate_row) * H
        up_w += (expert * HEIGHT + up_row) * H
        gates = tl.zeros((AT_ONCE * fp8.BLOCK // _RUN, ROWS), tl.float32)
        ups = gates
        for done in range(0, BLOCKS, AT_ONCE):
            block = done + tl.arange(0, AT_ONCE)[:, None]
            k = block * fp8.BLOCK + tl.arange(0, fp8.BLOCK)[None, :]
            inputs = _load_inputs(x + assignment // TOP_K * H, k, k < H)
            of_gate = _load_scales(gate_scales, (expert, gate_row, block), block < BLOCKS, HEIGHT, BLOCKS)
            of_up = _load_scales(up_scales, (expert, up_row, block), block < BLOCKS, HEIGHT, BLOCKS)
            gates += _products(inputs * of_gate, gate_w + k, k < H, ROWS, STEP * H)
            ups += _products(inputs * of_up, up_w + k, k < H, ROWS, STEP * H)
        gate, up, n = tl.sum(gates, 0), tl.sum(ups, 0), first + tl.arange(0, ROWS)
        if bias is not None:
            gate += tl.load(bias + expert * PARTS * I + STEP * n).to(tl.float32)
            up += tl.load(bias + expert * PARTS * I + STEP * n + (1 if INTERLEAVED else (PARTS - 1) * I)).to(tl.float32)
        tl.store(act + assignment * I + n, activate(gate, up, ACTIVATION))


@triton.jit
def _fp8_matvec_sum(
    act: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    w: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    H: tl.constexpr,
    I: tl.constexpr,
    ROWS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """One sum over the blocks of all of a token's assignments."""
    BLOCKS: tl.constexpr = (I + fp8.BLOCK - 1) // fp8.BLOCK
    follow_previous_kernel()
    token, first = tl.program_id(0) // (H // ROWS), tl.program_id(0) % (H // ROWS) * ROWS
    total = tl.zeros((AT_ONCE * fp8.BLOCK // _RUN, ROWS), tl.float32)
    for done in range(0, TOP_K * BLOCKS, AT_ONCE):
        term = done + tl.arange(0, AT_ONCE)[:, None]
        assignment, block = token * TOP_K + term // BLOCKS, term % BLOCKS
        expert = tl.load(ids + assignment, term < TOP_K * BLOCKS, -1).to(tl.int64)
        present, k = (expert >= 0) & (expert < EXPERTS), block * fp8.BLOCK + tl.arange(0, fp8.BLOCK)[None, :]
        scale = _load_scales(scales, (expert, first, block), present, H, BLOCKS)
        scale *= tl.load(weights + assignment, present, 0.0).to(tl.float32)
        inputs = _load_inputs(act + assignment * I, k, present & (k < I)) * scale
        total += _products(inputs, w + (expert * H + first) * I + k, present & (k < I), ROWS, I)
    result, n = tl.sum(total, 0), first + tl.arange(0, ROWS)
    if bias is not None:
        for j in range(token * TOP_K, token * TOP_K + TOP_K):
            chosen = tl.load(ids + j).to(tl.int64)
            if (chosen >= 0) & (chosen < EXPERTS):
                result += tl.load(weights + j).to(tl.float32) * tl.load(bias + chosen * H + n).to(tl.float32)
    tl.store(out + token * H + n, result)
