"""The Triton kernels. Each function has a twin in `torch_ops`, which documents it. None syncs with the host."""

from ep_moe.kernels.triton_ops.bias_gradient import bias_gradient
from ep_moe.kernels.triton_ops.group import group_by_key
from ep_moe.kernels.triton_ops.matmul import matmul
from ep_moe.kernels.triton_ops.matvec import matvec_sum, swiglu_matvec
from ep_moe.kernels.triton_ops.permute import permute_indices
from ep_moe.kernels.triton_ops.presorted import group_presorted
from ep_moe.kernels.triton_ops.records import read_records, write_records
from ep_moe.kernels.triton_ops.route import route, route_backward
from ep_moe.kernels.triton_ops.rows import spread_rows, sum_rows
from ep_moe.kernels.triton_ops.runtime import obstacle
from ep_moe.kernels.triton_ops.split import choose_slots, cut_groups
from ep_moe.kernels.triton_ops.swiglu import swiglu, swiglu_backward
from ep_moe.kernels.triton_ops.swiglu_backward_matmul import swiglu_backward_matmul
from ep_moe.kernels.triton_ops.swiglu_matmul import swiglu_matmul
from ep_moe.kernels.triton_ops.tiles import plan_tiles
from ep_moe.kernels.triton_ops.weight_gradient import weight_gradient
from ep_moe.kernels.triton_ops.wire import address_slots, dequantize_rows, quantize_rows

NAME = "triton"

__all__ = [
    "address_slots",
    "bias_gradient",
    "choose_slots",
    "cut_groups",
    "dequantize_rows",
    "group_by_key",
    "group_presorted",
    "matmul",
    "matvec_sum",
    "obstacle",
    "permute_indices",
    "plan_tiles",
    "quantize_rows",
    "read_records",
    "route",
    "route_backward",
    "spread_rows",
    "sum_rows",
    "swiglu",
    "swiglu_backward",
    "swiglu_backward_matmul",
    "swiglu_matmul",
    "swiglu_matvec",
    "weight_gradient",
    "write_records",
]
