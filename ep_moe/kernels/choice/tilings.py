"""The tiles of each family of kernels. They follow from rules on sizes, and nothing is tuned at run time."""

import math
from typing import NamedTuple

from ep_moe.formats import FP8_BLOCK
from ep_moe.kernels.choice.forms import GemmForm
from ep_moe.kernels.integers import cdiv, power_of_two
from ep_moe.kernels.types import Hardware

TALL = 128  # The tallest tiles have this many rows, and the Hopper kernels have no others.
# A weight gradient with up to this many rows, such as an adapter's, is bound by reading its other operand.
NARROW = 64
# Groups of up to 24 rows are multiplied by 4-bit weights at most 32 rows at a time. This is the first size past them.
FOUR_BIT_LONGER_ROWS = math.nextafter(24, math.inf)
_SMALL_FOUR_BIT_MATRIX = 2**22  # This counts the weights of one expert's projection.
FP8_MATVEC_RUN = 16  # A thread of an fp8 matvec loads this many weights at once.
# An fp8 matvec's program has enough rows to share the cost of quantizing, and few enough for several on each SM.
_FP8_MATVEC_ROWS = 8
# Few rows per program make many programs. But transposed weights need this many, to read whole 32-byte sectors.
_WHOLE_SECTORS = 16


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    persistent: bool = False  # whether the programs are counted by the SMs, and not by the tiles

    def __str__(self) -> str:
        tiles = f"tiles of {self.block_m} x {self.block_n} x {self.block_k}, {self.warps} warps, {self.stages} stages"
        return f"{tiles}, persistent" if self.persistent else tiles


def tile_height(assignments: int, experts: int, itemsize: int, gpu: Hardware, ignore_batch: bool) -> int:
    """The rows per tile for all GEMMs of a plan. With only three heights, a new token count seldom compiles."""
    if not ignore_batch and assignments <= 56 * experts:
        return 16 if assignments <= 12 * experts else 64
    if itemsize > 2 or gpu.is_amd:  # A taller tile's epilogue alone would fill an MI300's 64 KiB of shared memory.
        return 64
    return TALL


def plain_tiling(form: GemmForm) -> Tiling:
    if form.operation == "weight_gradient":
        return _weight_gradient_tiling(form)
    block_m = form.block_m
    gpu = form.gpu
    w = form.weights[0]
    if form.fp8_rows:  # A step is one block of scales, and so is a tile of the activation.
        block_n = 2 * FP8_BLOCK if form.operation == "swiglu_matmul" else FP8_BLOCK
        return Tiling(block_m, block_n, FP8_BLOCK, 8 if block_m == TALL else 4, _fp8_stages(block_m, gpu))
    if form.dtype.itemsize > 2:
        return Tiling(block_m, 64, 32, 4, 3)
    if w.format == "mxfp4" and not w.transposed and block_m == TALL and gpu.uses_tma:
        return Tiling(TALL, 256, 64, 8, 4)
    if block_m == 16:
        return Tiling(16, 64, 128, 4, 4)
    if w.format != "plain":  # Decoding the weights needs registers.
        return Tiling(block_m, 128, 64, block_m // 16, 3)
    if block_m == 64:
        return Tiling(64, 128, 64, 4, 4)
    if gpu.uses_tma:
        return Tiling(TALL, 256 if form.width > 128 else 128, 64, 8, 4, persistent=True)
    return Tiling(TALL, 128, 64, 8, 3)  # This fits the 99 KiB of shared memory that the smaller GPUs have.


def _fp8_stages(block_m: int, gpu: Hardware) -> int:
    if gpu.uses_tma:
        return 3 if block_m == 16 else 4
    return 1 if gpu.is_amd else 2


def _weight_gradient_tiling(form: GemmForm) -> Tiling:
    (out,) = form.weights
    if form.fp8_rows:
        return Tiling(FP8_BLOCK, FP8_BLOCK, FP8_BLOCK, 8, 3)
    if out.itemsize > 2:
        return Tiling(64, 64, 32, 4, 3)
    experts, height, width = out.shape
    if height <= NARROW:
        return narrow_tiling(experts, height, width, out.itemsize, form.gpu)
    # Loading row numbers inside the loop halves the depth of the pipeline, hence the many stages.
    return Tiling(128, 256, 64, 8, 7) if form.gpu.uses_tma else Tiling(128, 128, 32, 8, 5)


def narrow_tiling(experts: int, rank: int, width: int, itemsize: int, gpu: Hardware) -> Tiling:
    """For a gradient `[experts, rank, width]`. Long runs of a row read fastest, as long as every SM has a program."""
    block_m = min(max(power_of_two(rank), 16), NARROW)
    if itemsize > 2 or not gpu.uses_tma:
        return Tiling(block_m, 64, 32, 4, 3)
    filling_the_sms = max(power_of_two(cdiv(experts * width, 2 * gpu.sms)), 64)
    block_n = min(filling_the_sms, power_of_two(width), 512, 16384 // block_m)
    return Tiling(block_m, max(block_n, 16), 32, 8 if block_n > 256 else 4, 5)


def hopper_tiling(form: GemmForm) -> Tiling:
    """Only the width is a choice. The rest is built into `hopper_ops.ring`."""
    may_be_narrow = form.operation in ("swiglu_backward_matmul", "weight_gradient") and not form.fp8_rows
    block_n = 128 if may_be_narrow and form.width <= 128 else 256
    return Tiling(TALL, block_n, FP8_BLOCK if form.fp8_rows else 64, 12, 4, persistent=True)


def four_bit_tiling(form: GemmForm) -> Tiling:
    """The warps are those that multiply. Each four of them take 128 rows of the weights."""
    block_m = form.block_m if form.rows_per_expert >= FOUR_BIT_LONGER_ROWS else min(form.block_m, 32)
    if block_m == TALL:
        return Tiling(TALL, 256, 128, 8, 4, persistent=True)
    if block_m == 64:
        return Tiling(block_m, 128, 128, 4, 4)
    # A small expert's tile ends soon after its first loads arrive. A persistent program starts those during the last.
    is_small = form.width * form.weights[0].shape[2] <= _SMALL_FOUR_BIT_MATRIX
    return Tiling(block_m, 128, 128, 4, 3, persistent=is_small)


def four_bit_matvec_tiling(form: GemmForm) -> Tiling:
    """More warps read longer runs, but their last step may overshoot the depth by more."""
    w = form.weights[0]
    depth = w.shape[2]
    # NVFP4 and int4 need more registers, so an SM would hold only two of their programs of eight warps.
    # Many short sums fill the GPU without being split so finely.
    warps = 8 if w.format == "mxfp4" and form.width <= 2 * depth else 4
    while warps > 2 and -depth % (128 * warps) > depth // 8:
        warps //= 2
    return Tiling(8, 32, 128 * warps, warps, 1)


def matvec_tiling(form: GemmForm) -> Tiling:
    w = form.weights[0]
    _, height, depth = w.shape
    is_up = form.operation == "swiglu_matvec"
    if w.format == "fp8":
        if is_up:
            return _fp8_matvec_tiling(form.intermediate, cdiv(depth, FP8_BLOCK), most_warps=4)
        return _fp8_matvec_tiling(height, form.top_k * cdiv(depth, FP8_BLOCK), most_warps=8)
    is_transposed = w.strides[2] != 1
    if is_up:
        block_n = _WHOLE_SECTORS if is_transposed else 2
        return Tiling(1, block_n, min(2048 // block_n, power_of_two(depth)), 4, 3)
    block_n = _WHOLE_SECTORS if is_transposed else 8
    block_k = max(8192 // block_n // power_of_two(form.top_k), 8)
    return Tiling(1, block_n, min(block_k, power_of_two(depth)), 8, 3)


def _fp8_matvec_tiling(outputs: int, blocks: int, most_warps: int) -> Tiling:
    """A sum has `blocks` blocks of scales. In a step, each thread loads one run of each row."""
    blocks_per_warp = 32 * FP8_MATVEC_RUN // FP8_BLOCK
    warps = min(power_of_two(cdiv(blocks, blocks_per_warp)), most_warps)
    return Tiling(1, math.gcd(_FP8_MATVEC_ROWS, outputs), warps * blocks_per_warp * FP8_BLOCK, warps, 3)
