"""The operations of `DropInKernels`."""

from ep_moe.kernels.torch_ops.indices import permute_indices
from ep_moe.kernels.torch_ops.swiglu import swiglu, swiglu_backward

__all__ = ["permute_indices", "swiglu", "swiglu_backward"]
