"""Decoding MXFP4, NVFP4 and int4 in registers. A word of eight codes becomes four pairs of bf16.

Pair `j` has the word's codes `j` and `j + 4`, and all eight share a scale.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ep_moe.formats import PackedWeight
from ep_moe.formats.base import block_within
from ep_moe.formats.int4 import MIDDLE
from ep_moe.kernels.choice.forms import CODES_IN_A_WORD
from ep_moe.kernels.triton_ops.mxfp4 import pairs_of

# In its fields an e2m1 code is 2**126 too small, and a scale has the room to make up for only part of that. So
# `decode` leaves its values 2**64 too small, and MXFP4's scales must lie within 2**-61 and 2**65.
_SHRUNK_BY = gl.constexpr(64)
_TWICE = gl.constexpr(0x00010001)  # Multiplying by this copies a word's low half into its high half.
_128 = gl.constexpr(0x43004300)  # This is 128 in both halves. The last bit of such a bf16 counts 1.
_MIDDLE = gl.constexpr(MIDDLE)


class Coding(NamedTuple):
    """A weight's `Format` for its sizes, as a constant for a kernel."""

    element: str
    scale: str
    words_per_group: int
    groups: int  # in a row
    global_scales: int  # of an expert


def coding_of(weight: PackedWeight) -> Coding:
    packing = weight.format
    _, group_size = block_within(packing.block, weight.shape)
    groups = weight.tensors[1].shape[2]
    return Coding(packing.element, packing.scale, group_size // CODES_IN_A_WORD, groups, packing.global_scales)


def terms_of(weight: PackedWeight) -> tuple[Tensor, Tensor | None]:
    """Its scales, and its zero points or global scales."""
    _, scales, *others = weight.tensors
    if scales.dtype == torch.float8_e4m3fn:
        scales = scales.view(torch.uint8)
    return scales, others[0] if others else None


@gluon.jit
def locate_terms(scales: gl.tensor, extra: gl.tensor, first_group: gl.tensor, CODING: gl.constexpr) -> gl.tuple:
    """Pointers to some rows' scales, and to their zero points if they have any."""
    if CODING.element == "int4" and extra is not None:
        terms = [scales + first_group, extra + first_group]
    else:
        terms = [scales + first_group]
    return terms


@gluon.jit
def prepare(terms: gl.tuple, CODING: gl.constexpr) -> gl.tuple:
    """What `locate_terms` points to, as the pairs that `decode` takes: the scales, and any zero points plus 128."""
    if CODING.scale == "e8m0":
        prepared = [gl.minimum(terms[0].to(gl.int32) + (126 - _SHRUNK_BY), 255) * 0x00800080]
    elif CODING.element == "e2m1":
        prepared = [_twice(_from_e4m3(terms[0]) * 2.0 ** (126 - _SHRUNK_BY))]
    elif len(terms) == 1:
        prepared = [_twice(terms[0].to(gl.float32))]
    else:
        prepared = [_twice(terms[0].to(gl.float32)), terms[1].to(gl.int32) * _TWICE + _128]
    return prepared


@gluon.jit
def decode(words: gl.tensor, prepared: gl.tuple, CODING: gl.constexpr) -> gl.tuple:
    """The four pairs of each word. The sums of their products need `restore`."""
    if CODING.element == "int4":
        # A code and its zero point each go into the last bits of 128, so their difference is exact.
        if len(prepared) == 1:
            zero_points = gl.full(words.shape, _128 + _MIDDLE * _TWICE, gl.int32, words.type.layout)
        else:
            zero_points = prepared[1]
        pairs = [_minus(_low_codes_plus_128(words >> shift), zero_points) for shift in (0, 4, 8, 12)]
    else:
        pairs = pairs_of(words)
    return [_times(pair, prepared[0]) for pair in pairs]


@gluon.jit
def restore(
    sums: gl.tensor, extra: gl.tensor, expert: gl.tensor, line: gl.tensor, HEIGHT: gl.constexpr, CODING: gl.constexpr
) -> gl.tensor:
    """Undo the shrinking in the sums of these rows of an expert's weight, and apply any global scale."""
    if CODING.global_scales > 0:
        global_scale = gl.load(extra + expert * CODING.global_scales + line // (HEIGHT // CODING.global_scales))
        sums *= global_scale * 2.0**_SHRUNK_BY
    elif CODING.element == "e2m1":
        sums *= 2.0**_SHRUNK_BY
    return sums


@gluon.jit
def _from_e4m3(codes: gl.tensor) -> gl.tensor:
    """A plain cast converts them in pairs, and the compiler would then not see which words share a scale."""
    halves = gl.inline_asm_elementwise("cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", [codes.to(gl.int16)], gl.int32, True, 1)
    return halves.to(gl.int16).to(gl.float16, bitcast=True).to(gl.float32)


@gluon.jit
def _twice(scales: gl.tensor) -> gl.tensor:
    """Each scale in both halves of a word. A plain cast would take a conversion unit that is four times as slow."""
    return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [scales, scales], gl.int32, True, 1)


@gluon.jit
def _low_codes_plus_128(words: gl.tensor) -> gl.tensor:
    """The compiler would make two instructions of this mask and this or."""
    return gl.inline_asm_elementwise(
        "lop3.b32 $0, $1, 0x000F000F, 0x43004300, 0xEA;", "=r,r", [words], gl.int32, True, 1
    )


@gluon.jit
def _times(pairs: gl.tensor, others: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("mul.bf16x2 $0, $1, $2;", "=r,r,r", [pairs, others], gl.int32, True, 1)


@gluon.jit
def _minus(pairs: gl.tensor, others: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("sub.bf16x2 $0, $1, $2;", "=r,r,r", [pairs, others], gl.int32, True, 1)
