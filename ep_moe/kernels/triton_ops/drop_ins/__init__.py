"""The kernels of the standalone operators."""

from ep_moe.kernels.triton_ops.drop_ins.flexpoint import swiglu, swiglu_backward
from ep_moe.kernels.triton_ops.drop_ins.indices import permute_indices

__all__ = ["permute_indices", "swiglu", "swiglu_backward"]
