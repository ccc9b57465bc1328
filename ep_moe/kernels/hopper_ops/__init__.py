"""`triton_ops`, with the four large GEMMs as warp-specialised Gluon kernels for Hopper.

`choice` hands a call to the plain Triton kernel when the groups are short, or an operand does not suit TMA.
`ring` explains the mainloop that they share, and `fp8_gemm` extends it. 4-bit weights have two kernels of their own.
"""

import functools

from ep_moe.kernels import fusions, triton_ops
from ep_moe.kernels.fallback import with_fallback
from ep_moe.kernels.hopper_ops.four_bit_mlp import four_bit_mlp as _four_bit_mlp
from ep_moe.kernels.hopper_ops.matmul import matmul as _matmul
from ep_moe.kernels.hopper_ops.swiglu_backward_matmul import swiglu_backward_matmul as _swiglu_backward_matmul
from ep_moe.kernels.hopper_ops.swiglu_matmul import swiglu_matmul as _swiglu_matmul
from ep_moe.kernels.hopper_ops.weight_gradient import weight_gradient as _weight_gradient
from ep_moe.kernels.triton_ops import *  # noqa: F403

NAME = "hopper"

matmul = with_fallback(_matmul, triton_ops.matmul)
swiglu_matmul = with_fallback(_swiglu_matmul, triton_ops.swiglu_matmul)
swiglu_backward_matmul = with_fallback(_swiglu_backward_matmul, triton_ops.swiglu_backward_matmul)
weight_gradient = with_fallback(_weight_gradient, triton_ops.weight_gradient)
four_bit_mlp = with_fallback(_four_bit_mlp, functools.partial(fusions.four_bit_mlp, triton_ops))
