"""Decoding MXFP4 inside kernels.

Moved into the fields of a wider format, a code is its value over a power of two. A scale's byte is the exponent of a
bf16 or an fp32 as it stands.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ep_moe.formats import MXFP4_BLOCK
from ep_moe.kernels.triton_ops.runtime import COMPILED

BLOCK = tl.constexpr(MXFP4_BLOCK)
# These are the fields of a pair of bf16 that a code fills: the sign, and three bits for the rest.
FIELDS = tl.constexpr(0x81C081C0 - 2**32)

# Adding -0 keeps a zero's sign. Before compute capability 9 there is no plain multiplication.
_SCALE = tl.constexpr("""{
    .reg .b32 up, zero;
    mov.b32 up, 0x7E807E80;
    mov.b32 zero, 0x80008000;
    fma.rn.bf16x2 up, $1, up, zero;
    fma.rn.bf16x2 $0, up, $2, zero;
}""")


@triton.jit
def decode(codes: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """The values of the bytes `codes [M, 16 * G]` under `exponents [M, G]`, exactly, as `[M, 32 * G]`."""
    ROWS: tl.constexpr = exponents.shape[0]
    GROUPS: tl.constexpr = exponents.shape[1]
    if COMPILED and cuda_capability_geq(8):
        scales = scale_pairs(exponents)[:, :, None].broadcast_to(ROWS, GROUPS, BLOCK // 2).reshape(codes.shape)
        # The first multiplication puts a code in each half of the word, and the second copies it onto both fields.
        values = as_halves(scaled((codes.to(tl.int32) * 0x1001 & 0x000F000F) * 0x1040 & FIELDS, scales))
    else:
        nibbles = tl.join(codes, codes >> 4).reshape(ROWS, GROUPS, BLOCK)
        values = values_of(nibbles) * powers_of(exponents)[:, :, None]
    return values.reshape(ROWS, GROUPS * BLOCK)


@triton.jit
def values_of(nibbles: tl.tensor) -> tl.tensor:
    """The e2m1 value in each byte's low four bits, in fp32."""
    nibbles = nibbles.to(tl.uint16)
    halves = ((nibbles & 7) << 9 | (nibbles & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True)
    return halves.to(tl.float32) * 2.0**14


@triton.jit
def powers_of(exponents: tl.tensor) -> tl.tensor:
    """The values of e8m0 bytes, in fp32."""
    return tl.maximum(exponents.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def pairs_of(words: tl.tensor) -> tl.tuple:
    """Each word's codes `j` and `j + 4` in their `FIELDS`. Two at a time get their signs and sizes moved apart."""
    MERGE: tl.constexpr = "lop3.b32 $0, $1, $2, 0x88008800, 0xE4;"  # the masked bits of one, and the rest of the other
    low = tl.inline_asm_elementwise(MERGE, "=r,r,r", [words << 8, words << 2], tl.int32, True, 1)
    high = tl.inline_asm_elementwise(MERGE, "=r,r,r", [words, words.to(tl.uint32) >> 6], tl.int32, True, 1)
    return low << 4 & FIELDS, low & FIELDS, high << 4 & FIELDS, high & FIELDS


@triton.jit
def scale_pairs(exponents: tl.tensor) -> tl.tensor:
    """Each scale twice, in the halves of a word."""
    return tl.maximum(exponents.to(tl.int32) * 0x00800080, 0x00400040)


@triton.jit
def scaled(fields: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Pairs of codes in their `FIELDS`, times 2**126, times their `scale_pairs`."""
    return tl.inline_asm_elementwise(_SCALE, "=r,r,r", [fields, scales], tl.int32, True, 1)


@triton.jit
def as_halves(words: tl.tensor) -> tl.tensor:
    """The two bf16 in each word, along a new last axis. They stay where they are."""
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def in_turn(pairs: tl.tuple) -> tl.tensor:
    """Four words of two bf16 each, along new last axes."""
    return as_halves(tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3])))
